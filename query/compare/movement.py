"""How far one run's rows lie from another's, summed by group in one scan of both."""

import numpy as np

from actdb._util.arrays import NDArray
from actdb.query.scan.handles import Handles, StoredArray, within
from actdb.query.scan.native import compare_rows, loadable
from actdb.query.scan.tiles import gather, n_threads_for, share_out


class Movement:
    """Sums for some groups of one width. `partners` gives the other run's array for each of the first's."""

    def __init__(self, partners: dict[int, int], n_groups: int, width: int) -> None:
        self._partners = partners
        self._shifts = np.zeros((n_groups, width))
        self._sums = np.zeros((2, 2, n_groups))  # of cosine and relative distance: totals, and counts

    def add(self, handles: Handles, groups: NDArray) -> NDArray:
        """Returns each row's relative distance: NaN where the first run's row is zero, or the other has none."""
        found = np.full((2, len(handles)), np.nan)
        pieces = [
            (
                ours.values,
                chunk,
                offsets[inner],
                theirs.values,
                their_chunk,
                their_offsets,
                within(within(places, part), inner),
            )
            for ours, places, rows in handles.by_array()
            if (theirs := self._partner(handles, places))
            for chunk, part, offsets in ours.values.by_chunk(rows)
            for their_chunk, inner, their_offsets in theirs.values.by_chunk(rows[part])
        ]
        n_threads = n_threads_for(2 * len(handles) * self._shifts.shape[1], self._shifts.nbytes)
        shifts = [self._shifts, *(np.zeros_like(self._shifts) for _ in range(n_threads - 1))]

        def work(thread: int, i: int) -> None:
            a, a_chunk, a_offsets, b, b_chunk, b_offsets, place = pieces[i]
            x, y = loadable(a.fetch(a_chunk, a_offsets)), loadable(b.fetch(b_chunk, b_offsets))
            found[:, place] = compare_rows(x, a_offsets, y, b_offsets, groups[place], shifts[thread])

        share_out(range(len(pieces)), n_threads, work)
        self._shifts += sum(shifts[1:])
        for (totals, counts), values in zip(self._sums, found, strict=True):
            known = ~np.isnan(values)
            totals += np.bincount(groups, np.where(known, values, 0), len(totals))
            counts += np.bincount(groups, known, len(counts))
        return np.asarray(found[1])

    def _partner(self, handles: Handles, places: slice | NDArray) -> StoredArray | None:
        key = self._partners.get(int(handles.arrays[places][0]))
        return None if key is None else handles.sources[key]

    def results(self, counts: NDArray) -> dict[str, NDArray]:
        with np.errstate(invalid="ignore"):
            cosine, distance = self._sums[:, 0] / self._sums[:, 1]
        shift = np.linalg.norm(self._shifts, axis=1) / counts
        return {"cosine": cosine, "relative_distance": distance, "centroid_shift": shift}


def sampled(rows: NDArray, shares: NDArray) -> NDArray:
    """Which rows are in an evenly spread sample. It is the same in every layer, whatever order they come in."""
    return np.asarray((rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(11)) < shares * 2.0**53)


def linear_ckas(ours: Handles, others: list[Handles], width: int) -> list[float]:
    """|X'Y|² / (|X'X| |Y'Y|) on centred rows, or the same from the Gram matrices when those are smaller."""

    def centred(handles: Handles) -> tuple[NDArray, NDArray]:
        rows = gather(handles, width)
        rows -= rows.mean(axis=0, dtype=np.float64).astype(np.float32)
        rows /= max(rows.max(), -rows.min()) or 1  # fourth powers would overflow
        return rows, rows @ rows.T if len(rows) < width else rows.T @ rows

    def inner(a: NDArray, b: NDArray) -> float:
        return float(np.einsum("ij,ij", a, b, dtype=np.float64))

    (x, xx), found = centred(ours), []
    for y, yy in map(centred, others):
        shared = inner(xx, yy) if len(x) < width else inner(cross := x.T @ y, cross)
        scale = np.sqrt(inner(xx, xx) * inner(yy, yy))
        found.append(min(shared / scale, 1) if scale else np.nan)
    return found
