"""One call: a probe for every group of a selection, scored on held-out rows or on another selection."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.cluster import connected
from actdb._util.devices import choose_device
from actdb._util.errors import Error, notify
from actdb._util.spelling import option
from actdb.probes.controls import run_controls
from actdb.probes.estimators import as_estimator, not_converged, settings_of
from actdb.probes.folds import TooFewRows, UserEstimator
from actdb.probes.labels import LabelledGroups, LabelledRows, training_classes
from actdb.probes.options import ProbeOptions, as_names
from actdb.probes.solvers.examples import Examples
from actdb.probes.solvers.problem import LinearPredictor
from actdb.probes.solvers.sources import Source, Streamed
from actdb.probes.tables import Line
from actdb.probes.validation import FoldModels, make_problem
from actdb.query.select.rowset import RowSet


@dataclass(frozen=True)
class ProbeResults:
    table: pa.Table
    probes: list[Any]
    by: list[str]
    tested_by: list[str]  # the columns of `by` whose value may differ on the test side


def probe(rows: RowSet, test: RowSet | None, options: ProbeOptions) -> ProbeResults:
    with connected(options.ray) if options.ray else nullcontext() as ray:
        return _ProbeJob(rows, test, options, ray).run()


class _ProbeJob:
    """Fits each `by` group in turn, and then scores each group of test rows with the probes that match it."""

    def __init__(self, rows: RowSet, test: RowSet | None, options: ProbeOptions, ray: Any) -> None:
        self._rows, self._options, self._ray = rows, options, ray
        self._device = choose_device("cpu" if ray else options.device)
        self._by = list(as_names([*as_names(options.by), *as_names(options.across)]))
        self._train = LabelledGroups(rows, self._by, options)
        self._test: LabelledGroups | None = None
        if test:
            self._test = LabelledGroups(test, self._by, options)
        elif options.across:
            self._test = self._train
        if self._test and (options.permutations or options.statistics or options.balance):
            raise Error(
                f"Controls go with cross-validation, not with {option('test')} or {option('across')}. "
                "Run them in a call of their own."
            )
        runs_differ = test is not None or options.across in ("dataset", "checkpoint")
        # A probe and its test rows must agree on every `by` column but these.
        self._may_differ = [name for name in self._by if name == options.across or (name == "run" and runs_differ)]
        self._fitted: dict[int, FoldModels] = {}
        self._lines: dict[tuple[int, int], Line] = {}  # by training group and test group
        self._skipped: list[str] = []

    def run(self) -> ProbeResults:
        for labelled in self._train:
            with self._skipping(self._train.keys[labelled.group]):
                self._fit(labelled)
        for labelled in self._test or ():
            self._transfer(labelled)
        if not self._lines:
            raise Error(self._skipped[0] if self._skipped else self._nothing_matched())
        if self._skipped:
            notify(f"{len(self._skipped):,} groups were left out. {self._skipped[0]}")
        pairs = sorted(self._lines)
        unconverged = [train for train, _ in pairs if not self._converged(train)]
        if unconverged:
            notify(f"The probe at {self._train.keys[unconverged[0]]} {not_converged(self._options.max_passes)}")
        probes = [self._estimator(train) for train, _ in pairs]
        return ProbeResults(self._table(pairs), probes, self._by, self._may_differ if self._test else [])

    def _table(self, pairs: list[tuple[int, int]]) -> pa.Table:
        trained, tested = (list(side) for side in zip(*pairs, strict=True))
        columns = dict(zip(self._by, (c.take(trained) for c in self._train.groups.keys.columns), strict=True))
        if self._test:
            for name in self._may_differ:
                columns[f"test_{name}"] = self._test.groups.keys[name].take(tested)
        lines = [self._describe(train) | self._lines[train, test] for train, test in pairs]
        for name in dict.fromkeys(name for line in lines for name in line):
            if name in columns:
                raise Error(f"by column {name!r} has the name of a result. Write it as an expression: ({name})")
            values = pa.array([line.get(name) for line in lines])
            columns[name] = values.cast(pa.float64()) if pa.types.is_null(values.type) else values
        return pa.table(columns)

    @contextmanager
    def _skipping(self, key: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except TooFewRows as error:
            self._skipped.append(f"At {key}: {error}" if key else str(error))

    def _examples(self, labelled: LabelledRows, classes: NDArray | None, source: Source | None = None) -> Examples:
        """`source` is that of earlier examples of the same rows."""
        rows = labelled.with_targets(classes, self._options.label)
        source = source or Streamed.of(labelled.stored_arrays, rows, self._device)
        examples = Examples(rows, source, classes, len(labelled.units), self._rows.session.memory, self._ray)
        return examples if self._ray else examples.held_if_small()

    def _fit(self, labelled: LabelledRows) -> None:
        options = self._options
        examples = self._examples(labelled, training_classes(labelled, options))
        if self._test and not self._test.holds_any(labelled.units):
            options = replace(options, folds=0, across=None)  # no test row can leak, so one fit on all rows will do
        elif self._test and not options.folds:
            raise Error(
                "The test rows share prompts with the training rows. Give 2 or more folds, so that each is "
                "scored by a probe that never saw it."
            )
        problem, split = make_problem(examples, labelled.units, options.folds, options)
        fitted = self._fitted[labelled.group] = FoldModels.on(problem, split)
        if self._test:
            return
        line: Line = {}
        if options.folds:
            line = fitted.predict(examples, labelled.units).report(options.fpr)
            line |= run_controls(problem, fitted, options)
        self._lines[labelled.group, 0] = line

    def _transfer(self, labelled: LabelledRows) -> None:
        assert self._test
        key = self._test.keys[labelled.group]
        examples = None  # read only if some probe matches
        for group, fitted in self._fitted.items():
            trained_at = self._train.keys[group]
            if any(trained_at[name] != key[name] for name in self._by if name not in self._may_differ):
                continue
            with self._skipping(key):
                if not labelled.readers:
                    raise TooFewRows(f"{self._options.label!r} is NULL in every test row. Label some.")
                if not examples or not np.array_equal(examples.classes, fitted.classes):  # type: ignore[arg-type]
                    examples = self._examples(labelled, fitted.classes, examples.source if examples else None)
                width = self._train.groups.stored_arrays[group][0].values.spec.width
                if examples.width != width:
                    raise TooFewRows(
                        f"The test rows are {examples.width} wide, and the probe from {trained_at} takes {width}."
                    )
                report = fitted.predict(examples, labelled.units).report(self._options.fpr)
                self._lines[group, labelled.group] = {"n_test": len(examples), **report}

    def _nothing_matched(self) -> str:
        shared = [name for name in self._by if name not in self._may_differ]
        return (
            f"No test rows have the same {', '.join(shared)} as any training rows. "
            f"Leave what differs out of {option('by')}."
        )

    def _converged(self, group: int) -> bool:
        return all(model.converged for model in self._fitted[group].models)

    def _describe(self, group: int) -> Line:
        fitted = self._fitted[group]
        line: Line = {"n_rows": fitted.n_rows, "n_groups": len(fitted.split.units)}
        if self._options.penalty_name:
            line[self._options.penalty_name] = fitted.penalty
        return line | {"converged": self._converged(group)}

    def _estimator(self, group: int) -> Any:
        fitted, options = self._fitted[group], self._options
        model = fitted.models[-1]
        if isinstance(model, UserEstimator):
            return model.estimator
        assert isinstance(model, LinearPredictor)
        key = {k: v if isinstance(v, str | int | float | None) else str(v) for k, v in self._train.keys[group].items()}
        origin = {
            "selection": self._rows.description,
            "by": key,
            "label": options.label,
            "n_rows": fitted.n_rows,
        }
        return as_estimator(model, fitted.classes, settings_of(options, fitted.penalty), origin)
