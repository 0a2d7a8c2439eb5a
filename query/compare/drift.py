"""The vectors' side of a comparison: a row for each run and group, and the tokens that moved most."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb.query.compare.movement import Movement, linear_ckas, partner_arrays, sampled
from actdb.query.compare.options import CompareOptions
from actdb.query.scan.handles import HANDLE_TYPE, Handles, array_id
from actdb.query.select.groups import Groups
from actdb.query.select.rowset import RowSet
from actdb.store.format.records import Run

_TOKEN_COLUMNS = ["site", "layer", "prompt_id", "pos", "token", "text"]
_MIN_CKA_ROWS = 3  # two rows always have a CKA of 1, which says nothing
_BYTES_PER_DIMENSION = 16  # of one group and run: its float64 shift, and room for a copy
_BUDGET_PARTS = 4  # the groups being measured may take one part in this many of the memory budget


class Drift:
    """How far one other run's rows lie from the base run's: by group, by prompt, and for the top `limit` rows."""

    def __init__(self, base: Run, other: Run, n_prompts: int, limit: int) -> None:
        self.partners = partner_arrays(base, other)
        self.group_tables: list[pa.Table] = []
        self._prompt_totals = np.zeros(n_prompts)
        self._prompt_counts = np.zeros(n_prompts)
        self._limit = limit
        self._top_distances: NDArray = np.empty(0)
        self._top_arrays: NDArray = np.empty(0, np.int64)
        self._top_rows: NDArray = np.empty(0, np.int64)

    def add(self, handles: Handles, prompts: NDArray, distances: NDArray) -> None:
        """Take in some rows of the base run, with each one's prompt and relative distance, which may be NaN."""
        known = ~np.isnan(distances)
        distances = np.where(known, distances, 0)
        first = prompts.min()
        span = slice(first, prompts.max() + 1)
        self._prompt_totals[span] += np.bincount(prompts - first, distances)
        self._prompt_counts[span] += np.bincount(prompts - first, known)
        self._update_top(handles, distances)

    def _update_top(self, handles: Handles, distances: NDArray) -> None:
        n_best = min(self._limit, len(distances))
        threshold = np.partition(distances, -n_best)[-n_best]
        best = (distances >= threshold) & (distances > 0)
        distances = np.append(self._top_distances, distances[best])
        arrays = np.append(self._top_arrays, handles.arrays[best])
        rows = np.append(self._top_rows, handles.rows[best])
        # Ties go by row and array, so that the result does not depend on the order in which rows arrive.
        order = np.lexsort((arrays, rows, -distances))[: self._limit]
        self._top_distances, self._top_arrays, self._top_rows = distances[order], arrays[order], rows[order]

    def prompt_distances(self) -> NDArray:
        """Each prompt's mean relative distance, or NaN if it has none."""
        with np.errstate(invalid="ignore"):
            return np.asarray(self._prompt_totals / self._prompt_counts)

    def top_tokens(self, rows: RowSet) -> pa.Table:
        handles = pa.StructArray.from_arrays([self._top_arrays, self._top_rows], fields=list(HANDLE_TYPE))
        chosen = RowSet.of(rows.session, pa.table({"act": handles, "_distance": self._top_distances}), quiet=True)
        table = chosen.metadata([*_TOKEN_COLUMNS, "_distance"]).rename_columns([*_TOKEN_COLUMNS, "relative_distance"])
        return table.sort_by([("relative_distance", "descending")])


def measure_drift(rows: RowSet, by: list[str], drifts: list[Drift], options: CompareOptions) -> None:
    """Fill in every `Drift`, from one scan of the base run's `rows`."""
    keys = ["site", "layer", *by]
    groups = Groups(rows, keys)
    query = rows.select([*keys, "prompt_id"])
    widths = groups.widths()
    budget = rows.session.memory // _BUDGET_PARTS
    for wanted in groups.split_by_budget(widths, lambda width: _BYTES_PER_DIMENSION * width * len(drifts), budget):
        counts = groups.counts[wanted.start : wanted.stop]
        width = widths[wanted.start]
        movements = [Movement(drift.partners, len(wanted), width) for drift in drifts]
        n_seen = np.zeros(len(wanted), np.int64)
        samples = []
        for handles, batch in rows.stream(groups.numbered(query, wanted)):
            row_groups = batch["_group"].to_numpy() - wanted.start
            prompts = batch[f"c{len(keys)}"].to_numpy()
            n_seen += np.bincount(row_groups, minlength=len(wanted))
            chosen = sampled(handles.rows, (options.cka_rows / counts)[row_groups])
            samples.append(np.stack([row_groups[chosen], handles.rows[chosen]]))
            for drift, movement in zip(drifts, movements, strict=True):
                drift.add(handles, prompts, movement.add(handles, row_groups))
        groups.check_counts(wanted, n_seen)
        # Site and layer are among the keys, so each group lies in one array.
        arrays = [array_id(s.values.run, s.values.spec) for s, *_ in groups.stored_arrays[wanted.start : wanted.stop]]
        ckas = _ckas(rows, drifts, arrays, np.hstack(samples), width)
        for drift, movement in zip(drifts, movements, strict=True):
            table = groups.keys[wanted.start : wanted.stop].append_column("n_rows", pa.array(counts))
            for name, values in (movement.results(counts) | {"cka": ckas[drift]}).items():
                table = table.append_column(name, pa.array(values, from_pandas=True))
            drift.group_tables.append(table.filter([array in drift.partners for array in arrays]))


def _ckas(rows: RowSet, drifts: list[Drift], arrays: list[int], sample: NDArray, width: int) -> dict[Drift, NDArray]:
    """For each other run, each group's CKA or NaN. `arrays` has each group's array in the base run."""
    ckas = {drift: np.full(len(arrays), np.nan) for drift in drifts}
    for group, members in _by_group(sample):
        present = [drift for drift in drifts if arrays[group] in drift.partners]
        ids = [arrays[group], *(drift.partners[arrays[group]] for drift in present)]
        base, *others = (Handles(rows.session.scope.stored_arrays, np.full(len(members), i), members) for i in ids)
        for drift, cka in zip(present, linear_ckas(base, others, width), strict=True):
            ckas[drift][group] = cka
    return ckas


def _by_group(sample: NDArray) -> Iterator[tuple[int, NDArray]]:
    """Yield (group, its rows ascending) from a sample [2, n] of groups and rows, leaving out the smallest groups."""
    row_groups, rows = sample[:, np.lexsort(sample[::-1])]
    for group, first, count in zip(*np.unique(row_groups, return_index=True, return_counts=True), strict=True):
        if count >= _MIN_CKA_ROWS:
            yield group, rows[first : first + count]
