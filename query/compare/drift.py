"""The vectors' side of a comparison: a line for each run and group, and the rows that moved most."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb.query.compare.movement import Movement, linear_ckas, sampled
from actdb.query.compare.options import CompareOptions
from actdb.query.scan.handles import HANDLE_TYPE, Handles, array_id
from actdb.query.select.groups import Groups
from actdb.query.select.rowset import RowSet
from actdb.store.format.records import Run

_TOKEN_COLUMNS = ["site", "layer", "prompt_id", "pos", "token", "text"]


class Drift:
    """All that is found about one other run."""

    def __init__(self, base: Run, other: Run, n_prompts: int, limit: int) -> None:
        theirs = {(spec.site, spec.layer): array_id(other, spec) for spec in other.arrays}
        self.partners = {array_id(base, s): theirs[s.site, s.layer] for s in base.arrays if (s.site, s.layer) in theirs}
        self.lines: list[pa.Table] = []
        self._by_prompt = np.zeros((2, n_prompts))
        self._limit = limit
        self._top = [np.empty(0), np.empty(0, np.int64), np.empty(0, np.int64)]  # distances, arrays, rows

    def note(self, handles: Handles, prompts: NDArray, distances: NDArray) -> None:
        known = ~np.isnan(distances)
        distances = np.where(known, distances, 0)
        for sums, values in zip(self._by_prompt, (distances, known), strict=True):
            found = np.bincount(prompts - (first := prompts.min()), values)
            sums[first : first + len(found)] += found
        floor = np.partition(distances, -min(self._limit, len(distances)))[-min(self._limit, len(distances))]
        best = (distances >= floor) & (distances > 0)
        joined = [
            np.append(old, new[best])
            for old, new in zip(self._top, (distances, handles.arrays, handles.rows), strict=True)
        ]
        order = np.lexsort((joined[1], joined[2], -joined[0]))[: self._limit]
        self._top = [values[order] for values in joined]

    def prompt_distances(self) -> NDArray:
        with np.errstate(invalid="ignore"):
            return np.asarray(self._by_prompt[0] / self._by_prompt[1])

    def top_tokens(self, rows: RowSet) -> pa.Table:
        distances, arrays, places = self._top
        handles = pa.StructArray.from_arrays([arrays, places], fields=list(HANDLE_TYPE))
        chosen = RowSet.of(rows.session, pa.table({"act": handles, "_distance": distances}), quiet=True)
        table = chosen.metadata([*_TOKEN_COLUMNS, "_distance"]).rename_columns([*_TOKEN_COLUMNS, "relative_distance"])
        return table.sort_by([("relative_distance", "descending")])


def measure_drift(rows: RowSet, by: list[str], drifts: list[Drift], options: CompareOptions) -> None:
    keys = ["site", "layer", *by]
    groups = Groups(rows, keys)
    query, widths = rows.select([*keys, "prompt_id"]), groups.widths()
    for wanted in groups.waves(widths, lambda width: 16 * width * len(drifts), rows.session.memory // 4):
        counts, width = groups.counts[wanted.start : wanted.stop], widths[wanted.start]
        movements = [Movement(drift.partners, len(wanted), width) for drift in drifts]
        seen, samples = np.zeros(len(wanted), np.int64), []
        for handles, batch in rows.stream(groups.numbered(query, wanted)):
            owners, prompts = batch["_group"].to_numpy() - wanted.start, batch[f"c{len(keys)}"].to_numpy()
            seen += np.bincount(owners, minlength=len(wanted))
            chosen = sampled(handles.rows, (options.cka_rows / counts)[owners])
            samples.append(np.stack([owners[chosen], handles.rows[chosen]]))
            for drift, movement in zip(drifts, movements, strict=True):
                drift.note(handles, prompts, movement.add(handles, owners))
        groups.check_counts(wanted, seen)
        arrays = [array_id(s.values.run, s.values.spec) for s, *_ in groups.sources[wanted.start : wanted.stop]]
        ckas: dict[Drift, NDArray] = defaultdict(lambda: np.full(len(arrays), np.nan))  # noqa: B023
        for group, members in _by_group(np.hstack(samples)):
            present = [drift for drift in drifts if arrays[group] in drift.partners]
            ids = [arrays[group], *(drift.partners[arrays[group]] for drift in present)]
            ours, *others = (Handles(rows.session.scope.sources, np.full(len(members), i), members) for i in ids)
            for drift, cka in zip(present, linear_ckas(ours, others, width), strict=True):
                ckas[drift][group] = cka
        for drift, movement in zip(drifts, movements, strict=True):
            table = groups.keys[wanted.start : wanted.stop].append_column("n_rows", pa.array(counts))
            for name, values in (movement.results(counts) | {"cka": ckas[drift]}).items():
                table = table.append_column(name, pa.array(values, from_pandas=True))
            drift.lines.append(table.filter([array in drift.partners for array in arrays]))


def _by_group(sample: NDArray) -> Iterator[tuple[int, NDArray]]:
    """Two rows always have a CKA of 1, which says nothing."""
    owners, rows = sample[:, np.lexsort(sample[::-1])]
    groups, firsts, counts = np.unique(owners, return_index=True, return_counts=True)
    return ((g, rows[first : first + n]) for g, first, n in zip(groups, firsts, counts, strict=True) if n > 2)
