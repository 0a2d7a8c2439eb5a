"""Picking each row's few values on a CPU. Torch's own `topk` would take half as long as the product before it."""

import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.compiling import compiled

_GROUPS_PER_VALUE = 8
_N_HALVINGS = 10
_BLOCK = 64


@compiled
def places_above(matrix: NDArray, thresholds: NDArray, out: NDArray) -> int:
    """Write where values exceed their column's threshold, counting through the whole matrix. Returns how many do."""
    width, n_found = matrix.shape[1], 0
    for row in range(len(matrix)):
        for start in range(0, width, _BLOCK):
            values, floors = matrix[row, start : start + _BLOCK], thresholds[start : start + _BLOCK]
            # Most blocks have none, and counting takes no branch.
            n_above = 0
            for j in range(len(values)):
                n_above += values[j] > floors[j]
            if n_above:
                for j in range(len(values)):
                    if values[j] > floors[j]:
                        out[n_found] = row * width + start + j
                        n_found += 1
    return n_found


@compiled
def places_of_largest(matrix: NDArray, k: int, floor: float, out: NDArray) -> int:
    """The same for each row's k largest, as far as they exceed `floor` and are not 0. The first of equal values wins.

    A row is dealt into groups. Its k largest values are no smaller than a bound that k groups' maxima reach.
    """
    width, n_found = matrix.shape[1], 0
    n_groups = min(width, _GROUPS_PER_VALUE * k)
    maxima, best, columns = np.empty(n_groups, np.float32), np.empty(k, np.float32), np.empty(k, np.int64)
    for row in range(len(matrix)):
        maxima[:] = floor
        for start in range(0, width, n_groups):
            values = matrix[row, start : start + n_groups]
            for j in range(len(values)):
                maxima[j] = values[j] if values[j] > maxima[j] else maxima[j]
        bound = _reached_by(maxima, k)
        best[:], columns[:] = floor, -1
        for group in range(n_groups):
            if maxima[group] >= bound and maxima[group] > floor:
                for j in range(group, width, n_groups):
                    if matrix[row, j] >= bound:
                        _insert(best, columns, matrix[row, j], j)
        for place in range(k):
            if columns[place] >= 0 and best[place] != 0:
                out[n_found] = row * width + columns[place]
                n_found += 1
    return n_found


@compiled
def _reached_by(values: NDArray, k: int) -> float:
    """A bound that at least k values reach, and not many more. Halving a range is far quicker than sorting."""
    low = high = values[0]
    for value in values:
        low, high = min(low, value), max(high, value)
    for _ in range(_N_HALVINGS):
        middle, n_reaching = np.float32((low + high) / 2), 0
        for j in range(len(values)):
            n_reaching += values[j] >= middle
        low, high = (middle, high) if n_reaching >= k else (low, middle)
    return float(low)


@compiled
def _insert(best: NDArray, columns: NDArray, value: float, column: int) -> None:
    """Into a descending list, whose last entry leaves."""
    place = len(best)
    while place and (value > best[place - 1] or (value == best[place - 1] and column < columns[place - 1])):
        place -= 1
        if place + 1 < len(best):
            best[place + 1], columns[place + 1] = best[place], columns[place]
    if place < len(best):
        best[place], columns[place] = value, column
