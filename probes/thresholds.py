"""Setting a probe's threshold on control examples: harmless ones, of which at most `fpr` may score above it."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, format_bytes, notify
from actdb._util.spelling import option
from actdb.probes.labels import LabelledGroups
from actdb.probes.metrics import wilson
from actdb.probes.origin import notice_other_roles, roles_of
from actdb.probes.ranks import n_alarms
from actdb.probes.reading import Reader
from actdb.probes.solvers.examples import DealtRows, Examples, Piece
from actdb.probes.solvers.problem import Predictor
from actdb.probes.units import n_shared_prompts
from actdb.query.scan.handles import StoredArray
from actdb.query.select.rowset import RowSet

_OF_RUNS = ("run", "dataset")  # a control may come from others of these than the probe's rows


@dataclass(frozen=True)
class Thresholds:
    """For each model: its threshold, and the two ends of that one's 95% interval."""

    values: NDArray  # [models, 3]: the threshold, a stricter one, and a more lenient one
    control_scores: NDArray  # [models, examples], ascending

    @classmethod
    def of(cls, scores: NDArray, n_units: int, fpr: float) -> Self:
        scores.sort(axis=1)
        n = scores.shape[1]
        places = [max(n - 1 - n_alarms(rate, n), 0) for rate in (fpr, *wilson(fpr, n_units))]
        return cls(scores[:, places].astype(np.float64), scores)

    @classmethod
    def given(cls, value: float) -> Self:
        return cls(np.full((1, 3), value), np.empty((1, 0)))


class Control:
    """The control rows, in the same `by` groups as the probes."""

    def __init__(self, control: RowSet, rows: RowSet, by: list[str], reader: Reader) -> None:
        control.require_rows()
        self._reader = reader.without_controls(label="0", group=None)
        self._by, self._groups = by, LabelledGroups(control, by, self._reader.options)
        self._labelled = list(self._groups)
        self._labelled_runs = {one.values.run.id for one in rows.stored_arrays}
        _notice_overlap(control, rows)
        if reader.options.pooling and (roles := roles_of(rows)):
            notice_other_roles(roles, control, "The probe's examples")

    def examples(self, key: dict[str, Any], arrays: list[StoredArray]) -> list[Examples]:
        """Those for the probe of a group. This refuses too few, so it comes before the probe is trained."""
        groups, width = self._matching(key, arrays), arrays[0].values.spec.width
        found = [self._reader.examples(self._labelled[group], np.arange(2)) for group in groups]
        fpr, n_examples = self._reader.options.fpr, sum(map(len, found))
        if not found:
            raise Error(
                f"No control rows go with the probe at {key}. Select them at the same site and layer, or leave what "
                f"differs out of {option('by')}."
            )
        if other := next((examples.width for examples in found if examples.width != width), None):
            raise Error(f"The control rows are {other} wide, and the probe at {key} takes {width}. Select others.")
        if not n_alarms(fpr, n_examples):
            raise Error(
                f"A threshold at {option('fpr', fpr)} cannot be set on {n_examples:,} control examples. Give at least "
                f"{math.ceil(1 / fpr):,}, or raise {option('fpr')}."
            )
        return found

    def _matching(self, key: dict[str, Any], arrays: list[StoredArray]) -> list[int]:
        """A column that the control rows lack does not count. Rows of the probe's own model, site and layer do."""
        theirs, own_sources = self._groups.groups.stored_arrays, set(map(_source, arrays))
        groups = [
            group
            for group, own in enumerate(self._groups.keys)
            if all(name in _OF_RUNS or own[name] is None or own[name] == key[name] for name in self._by)
        ]
        alike = [group for group in groups if not own_sources.isdisjoint(map(_source, theirs[group]))]
        groups = alike or groups
        # Where runs have both labelled and control rows, each keeps to its own.
        own_runs = {one.values.run.id for one in arrays}
        runs = {group: {one.values.run.id for one in theirs[group]} for group in groups}
        if any(ids & own_runs for ids in runs.values()):
            groups = [group for group, ids in runs.items() if ids & own_runs or not ids & self._labelled_runs]
        sources = {_source(one): str(one) for group in groups for one in theirs[group]}
        if len(sources) > 1 and (others := [name for source, name in sources.items() if source not in own_sources]):
            raise Error(
                f"The control rows for the probe at {key} mix models or layers: it was not trained on rows like "
                f"{min(others)}. Select those of one model, site and layer."
            )
        return groups

    def thresholds(self, examples: list[Examples], models: list[Predictor]) -> Thresholds:
        """Each fold's model has an offset of its own, and so a threshold of its own."""
        n_bytes = np.float32().itemsize * len(models) * sum(map(len, examples))
        if n_bytes > self._reader.memory // 4:
            raise Error(f"The control's scores need {format_bytes(n_bytes)}. Raise the memory budget, or select fewer.")
        dealt = (DealtRows(own, np.zeros(own.n_units, np.int32), 1) for own in examples)
        scores = np.hstack([found for rows in dealt for found in rows.each(partial(_scores, models), threads=False)])
        return Thresholds.of(scores, sum(own.n_units for own in examples), self._reader.options.fpr)


def _source(stored_array: StoredArray) -> tuple[object, ...]:
    """What rows must share for their scores to be on one scale."""
    run, spec = stored_array.values.run, stored_array.values.spec
    return run.recipe.get("weights", run.checkpoint), repr(run.recipe.get("edits")), spec.site, spec.layer


def _scores(models: list[Predictor], piece: Piece) -> NDArray:
    rows = np.arange(piece.stretches.n_rows)
    return np.array([model.predict(piece, rows)[1][:, 0] for model in models], np.float32)


def _notice_overlap(control: RowSet, rows: RowSet) -> None:
    n_shared, noun = 0, "rows"
    if control.session is rows.session and not control.snapshot.arrays.keys().isdisjoint(rows.snapshot.arrays):
        query = f"SELECT count(*) FROM ({control.select([])}) SEMI JOIN ({rows.select([])}) USING (_array, _row)"
        n_shared = rows.session.fetch(query)[0][0].as_py()
    if not n_shared:
        n_shared, noun = n_shared_prompts(control, rows), "prompts"
    if n_shared:
        notify(
            f"{n_shared:,} control {noun} are among the labelled {noun} too. A threshold that is set on what the "
            "probe learned from, or is scored on, flatters it. Select other rows."
        )
