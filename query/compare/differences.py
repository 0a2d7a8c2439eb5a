"""The vectors by which another run's rows differ from the base run's: their means, and their principal components."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb.query.compare.movement import Movement, partner_arrays
from actdb.query.reduce.moments import Moments
from actdb.query.scan.handles import HANDLE_TYPE, Handles
from actdb.query.scan.tiles import gather
from actdb.query.select.groups import Groups
from actdb.query.select.rowset import RowSet
from actdb.store.format.records import Run

_TILE_ROWS = 4096
_BYTES_PER_DIMENSION = 16  # of one group: its float64 sum, and room for a copy
_BUDGET_PARTS = 4  # the groups being measured may take one part in this many of the memory budget
_ALIKE = 1e-4  # relative
_LEAST_SHARE = 1e-9  # a component that holds less of the change is rounding


@dataclass(frozen=True)
class Direction:
    vector: NDArray
    share: float  # of the sum of the squared differences
    ends: tuple[pa.Table, pa.Table]  # the `act` of the rows whose differences go farthest with it, and against it


def mean_differences(rows: RowSet, base: Run, other: Run, by: list[str]) -> Iterator[Moments]:
    """The mean of other less base, for each site, layer and `by` group. Both runs have all the arrays of `rows`."""
    keys = ["site", "layer", *by]
    groups = Groups(rows, keys)
    widths = groups.widths()
    budget = rows.session.memory // _BUDGET_PARTS
    for wanted in groups.split_by_budget(widths, lambda width: _BYTES_PER_DIMENSION * width, budget):
        movement = Movement(partner_arrays(base, other), len(wanted), widths[wanted.start])
        for handles, batch in rows.stream(groups.numbered(rows.select(keys), wanted)):
            movement.add(handles, batch["_group"].to_numpy() - wanted.start)
        for group, total in zip(wanted, movement.shifts, strict=True):
            n_rows = int(groups.counts[group])
            yield Moments(groups.key(group), n_rows, total / n_rows)


def main_directions(rows: RowSet, base: Run, other: Run, n_components: int, n_ends: int) -> list[Direction]:
    """For the rows of one array: the mean difference, then the principal components of what that leaves."""
    partners = partner_arrays(base, other)
    moments = reduce(Moments.merge, (_moments_of(tile) for _, tile in _differences(rows, partners)))
    n = moments.n_rows
    of_mean = n * float(moments.mean @ moments.mean)
    of_rest = (n - 1) * float(moments.variance.sum()) if n > 1 else 0
    vectors, sums = [moments.mean], [of_mean]
    if of_rest > 0:
        pca = moments.pca(min(n_components, n - 1, rows.width))
        vectors += list(pca.components)
        sums += list(pca.explained_variance * (n - 1))
    shares = np.array(sums) / (of_mean + of_rest or 1)
    ends = _extreme_rows(rows, partners, np.stack(vectors), n_ends)
    found = [Direction(vector, float(share), both) for vector, share, both in zip(vectors, shares, ends, strict=True)]
    return [found[0], *(direction for direction in found[1:] if direction.share > _LEAST_SHARE)]


def _differences(rows: RowSet, partners: dict[int, int]) -> Iterator[tuple[Handles, NDArray]]:
    """Subtracted row by row. From the two runs' own covariances, a small change would be lost in rounding."""
    for piece, _ in rows.in_order([]):
        for start in range(0, len(piece), _TILE_ROWS):
            ours = piece[start : start + _TILE_ROWS]
            theirs = Handles(ours.stored_arrays, np.full(len(ours), partners[int(ours.arrays[0])]), ours.rows)
            yield ours, gather(theirs, rows.width) - gather(ours, rows.width)


def _moments_of(tile: NDArray) -> Moments:
    mean = tile.mean(axis=0, dtype=np.float64)
    centred = tile - mean
    return Moments({}, len(tile), mean, None, centred.T @ centred)


def _extreme_rows(rows: RowSet, partners: dict[int, int], vectors: NDArray, n: int) -> list[tuple[pa.Table, pa.Table]]:
    """Of rows with one value, as those of a shared prefix have, only one is kept."""
    signed = np.vstack([vectors, -vectors])
    best = [(np.empty(0, np.float32), np.empty(0, np.int64)) for _ in signed]  # negated values, and their rows
    for handles, tile in _differences(rows, partners):
        for i, products in enumerate(signed @ tile.T):
            values, firsts = np.unique(np.append(best[i][0], -products.astype(np.float32)), return_index=True)
            is_new = np.append(True, ~np.isclose(values[1:], values[:-1], _ALIKE, 0))
            best[i] = values[is_new][:n], np.append(best[i][1], handles.rows)[firsts][is_new][:n]
    array = handles.arrays[0]
    acts = [pa.StructArray.from_arrays([np.full(len(own), array), own], fields=list(HANDLE_TYPE)) for _, own in best]
    tables = [pa.table({"act": column}) for column in acts]
    return list(zip(tables[: len(vectors)], tables[len(vectors) :], strict=True))
