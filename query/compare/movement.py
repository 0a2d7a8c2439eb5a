"""How far one run's rows lie from another's, summed by group in one scan of both."""

from collections.abc import Iterator

import numpy as np

from actdb._util.arrays import NDArray
from actdb.query.scan.handles import Handles, Indexer, StoredArray, array_id, sub_index
from actdb.query.scan.native import compare_rows
from actdb.query.scan.tiles import gather, n_threads_for, run_on_threads
from actdb.query.scan.widening import for_numba
from actdb.store.format.arrays import Array
from actdb.store.format.records import Run

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # its fractional part, times 2**64
_FLOAT64_BITS = 53
_ChunkRows = tuple[Array, int, NDArray]  # an array, one of its chunks, and offsets in that chunk


def partner_arrays(base: Run, other: Run) -> dict[int, int]:
    """For the id of each array of the base run, that of the other run's array at the same site and layer."""
    theirs = {(spec.site, spec.layer): array_id(other, spec) for spec in other.arrays}
    return {array_id(base, s): theirs[s.site, s.layer] for s in base.arrays if (s.site, s.layer) in theirs}


class Movement:
    """Sums for some groups of one width. `partners` gives the other run's array for each of the first's."""

    def __init__(self, partners: dict[int, int], n_groups: int, width: int) -> None:
        self._partners = partners
        self.shifts = np.zeros((n_groups, width))  # the sum of each group's differences
        # The first line of each is for cosines, and the second for relative distances.
        self._totals = np.zeros((2, n_groups))
        self._counts = np.zeros((2, n_groups))

    def add(self, handles: Handles, groups: NDArray) -> NDArray:
        """Returns each row's relative distance: NaN where the first run's row is zero, or the other has none."""
        found = np.full((2, len(handles)), np.nan)
        pieces = list(self._pieces(handles))
        n_threads = n_threads_for(2 * len(handles) * self.shifts.shape[1], self.shifts.nbytes)
        shifts = [self.shifts, *(np.zeros_like(self.shifts) for _ in range(n_threads - 1))]

        def work(thread: int, i: int) -> None:
            place, (a, a_chunk, a_offsets), (b, b_chunk, b_offsets) = pieces[i]
            x, y = for_numba(a.fetch(a_chunk, a_offsets)), for_numba(b.fetch(b_chunk, b_offsets))
            found[:, place] = compare_rows(x, a_offsets, y, b_offsets, groups[place], shifts[thread])

        run_on_threads(range(len(pieces)), n_threads, work)
        self.shifts += sum(shifts[1:])
        for totals, counts, values in zip(self._totals, self._counts, found, strict=True):
            known = ~np.isnan(values)
            totals += np.bincount(groups, np.where(known, values, 0), len(totals))
            counts += np.bincount(groups, known, len(counts))
        return np.asarray(found[1])

    def _pieces(self, handles: Handles) -> Iterator[tuple[Indexer, _ChunkRows, _ChunkRows]]:
        """Yield (places, ours, theirs), cut at the chunks of both runs, whose sizes may differ."""
        for ours, places, rows in handles.by_array():
            theirs = self._partner(handles, places)
            if theirs is None:
                continue
            for chunk, part, offsets in ours.values.by_chunk(rows):
                for their_chunk, inner, their_offsets in theirs.values.by_chunk(rows[part]):
                    place = sub_index(sub_index(places, part), inner)
                    yield place, (ours.values, chunk, offsets[inner]), (theirs.values, their_chunk, their_offsets)

    def _partner(self, handles: Handles, places: Indexer) -> StoredArray | None:
        key = self._partners.get(int(handles.arrays[places][0]))
        return None if key is None else handles.stored_arrays[key]

    def results(self, counts: NDArray) -> dict[str, NDArray]:
        with np.errstate(invalid="ignore"):
            cosine, distance = self._totals / self._counts
        shift = np.linalg.norm(self.shifts, axis=1) / counts
        return {"cosine": cosine, "relative_distance": distance, "centroid_shift": shift}


def sampled(rows: NDArray, shares: NDArray) -> NDArray:
    """A mask that keeps about the given share of rows. It is the same in every layer, whatever order they come in."""
    # The multiples of the golden ratio have fractional parts that spread evenly. Overflow drops the whole parts.
    fractions = (rows.astype(np.uint64) * _GOLDEN_RATIO) >> np.uint64(64 - _FLOAT64_BITS)
    return np.asarray(fractions < shares * 2.0**_FLOAT64_BITS)


def linear_ckas(ours: Handles, others: list[Handles], width: int) -> list[float]:
    """Centred kernel alignment: |X'Y|² / (|X'X| |Y'Y|), or the same from the Gram matrices if those are smaller."""

    def centred(handles: Handles) -> tuple[NDArray, NDArray]:
        rows = gather(handles, width)
        rows -= rows.mean(axis=0, dtype=np.float64).astype(np.float32)
        rows /= max(rows.max(), -rows.min()) or 1  # otherwise fourth powers would overflow float32
        return rows, rows @ rows.T if len(rows) < width else rows.T @ rows

    def inner(a: NDArray, b: NDArray) -> float:
        return float(np.einsum("ij,ij", a, b, dtype=np.float64))

    x, xx = centred(ours)
    found = []
    for y, yy in map(centred, others):
        if len(x) < width:
            shared = inner(xx, yy)
        else:
            cross = x.T @ y
            shared = inner(cross, cross)
        scale = np.sqrt(inner(xx, xx) * inner(yy, yy))
        found.append(min(shared / scale, 1) if scale else np.nan)
    return found
