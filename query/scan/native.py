"""The inner loops that decide a scan's speed, compiled by Numba and cached on disk.

Each gathers, widens and copies, multiplies or adds in one pass, without the GIL. Doing that in torch takes several
passes and dozens of calls for each batch that DuckDB hands over, which is over twice as slow.
None checks its indices: the callers do. A `chunk` is rows as stored, and `offsets` picks rows of it.
"""

from typing import Any

import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.compiling import compiled
from actdb.query.scan.widening import as_float64, eight_of, eights, put_eight, rest, sum_of, value_of, zeros

BIN_SHIFT = 22  # drops all but the first of a float32's 23 mantissa bits


@compiled
def copy_rows(chunk: NDArray, offsets: NDArray, places: NDArray, out: NDArray) -> None:
    """out[places] = chunk[offsets]"""
    width = out.shape[1]
    for i in range(len(offsets)):
        row, place = offsets[i], places[i]
        for j in eights(width):
            put_eight(out, place, j, eight_of(chunk, row, j))
        for j in rest(width):
            out[place, j] = value_of(chunk, row, j)


@compiled
def pick_values(chunk: NDArray, offsets: NDArray, dimensions: NDArray) -> NDArray:
    """chunk[offsets, dimensions]"""
    out = np.empty(len(offsets))
    for i in range(len(offsets)):
        out[i] = value_of(chunk, offsets[i], dimensions[i])
    return out


@compiled
def dot_rows(chunk: NDArray, offsets: NDArray, vector: NDArray) -> NDArray:
    """chunk[offsets] @ vector[0], for a vector of shape [1, width]."""
    out, width = np.empty(len(offsets)), vector.shape[1]
    # Four sums at once, since each addition must wait for the one before it. Each goes through a quarter of the rows.
    quarter, last = (len(offsets) + 3) // 4, len(offsets) - 1
    for i in range(quarter):
        places = i, min(i + quarter, last), min(i + 2 * quarter, last), min(i + 3 * quarter, last)
        a, b, c, d = offsets[places[0]], offsets[places[1]], offsets[places[2]], offsets[places[3]]
        ws = xs = ys = zs = zeros()
        for j in eights(width):
            weights = eight_of(vector, 0, j)
            ws, xs = ws + eight_of(chunk, a, j) * weights, xs + eight_of(chunk, b, j) * weights
            ys, zs = ys + eight_of(chunk, c, j) * weights, zs + eight_of(chunk, d, j) * weights
        w, x, y, z = sum_of(ws), sum_of(xs), sum_of(ys), sum_of(zs)
        for j in rest(width):
            weight = vector[0, j]
            w, x = w + value_of(chunk, a, j) * weight, x + value_of(chunk, b, j) * weight
            y, z = y + value_of(chunk, c, j) * weight, z + value_of(chunk, d, j) * weight
        out[places[0]], out[places[1]], out[places[2]], out[places[3]] = w, x, y, z
    return out


@compiled
def add_rows(chunk: NDArray, offsets: NDArray, groups: NDArray, totals: NDArray) -> None:
    """Add each row to its group's line of `totals`, which is float64 [groups, width]."""
    width = totals.shape[1]
    # One row after another, since the memory then delivers them fastest. Four at once measured a third slower.
    for i in range(len(offsets)):
        row, group = offsets[i], groups[i]
        for j in eights(width):
            put_eight(totals, group, j, eight_of(totals, group, j) + as_float64(eight_of(chunk, row, j)))
        for j in rest(width):
            totals[group, j] += value_of(chunk, row, j)


@compiled
def keep_top(chunk: NDArray, offsets: NDArray, first_row: int, prompts: NDArray, per_prompt: int, top: Any) -> None:
    """Offer each row's value in every dimension to `top`, as `offer` takes it. `first_row` is the chunk's."""
    floors = top[0]
    width, values = len(floors), np.empty((1, len(floors)), np.float32)
    for i in range(len(offsets)):
        for j in eights(width):
            put_eight(values, 0, j, eight_of(chunk, offsets[i], j))
        for j in rest(width):
            values[0, j] = value_of(chunk, offsets[i], j)
        # Soon nearly no row has a value to keep, and counting those takes no branch.
        n_above = 0
        for j in range(width):
            n_above += values[0, j] > floors[j]
        if n_above:
            for j in range(width):
                if values[0, j] > floors[j]:
                    offer(top, j, values[0, j], first_row + offsets[i], prompts[i], per_prompt)


@compiled
def offer(top: Any, dimension: int, value: float, row: int, prompt: int, per_prompt: int) -> None:
    """`top` is each dimension's floor, and its best values, rows and prompts, [width, k].

    Those descend, and of equal values the earlier row is first. A prompt has at most `per_prompt` of them.
    """
    floors, values, rows, prompts = top
    leaving, n_of_prompt = values.shape[1] - 1, 0
    for place in range(values.shape[1]):
        if rows[dimension, place] == row:  # a relation may name a row twice
            return
        n_of_prompt += rows[dimension, place] >= 0 and prompts[dimension, place] == prompt
        if n_of_prompt == per_prompt:
            leaving = place
            break
    if not _goes_before(value, row, values[dimension, leaving], rows[dimension, leaving]):
        return
    while leaving and _goes_before(value, row, values[dimension, leaving - 1], rows[dimension, leaving - 1]):
        values[dimension, leaving] = values[dimension, leaving - 1]
        rows[dimension, leaving] = rows[dimension, leaving - 1]
        prompts[dimension, leaving] = prompts[dimension, leaving - 1]
        leaving -= 1
    values[dimension, leaving], rows[dimension, leaving], prompts[dimension, leaving] = value, row, prompt
    floors[dimension] = max(floors[dimension], values[dimension, -1])


@compiled
def _goes_before(value: float, row: int, other_value: float, other_row: int) -> bool:
    return value > other_value or (value == other_value and row < other_row)


@compiled
def keep_top_features(
    top: Any, features: NDArray, values: NDArray, rows: NDArray, prompts: NDArray, per_prompt: int
) -> None:
    """Offer non-zeros to `top`, in any order."""
    floors = top[0]
    for i in range(len(features)):
        if values[i] >= floors[features[i]]:
            offer(top, features[i], values[i], rows[i], prompts[i], per_prompt)


@compiled
def merge_top(top: Any, later: Any, per_prompt: int) -> None:
    """Offer all that `later` holds to `top`."""
    _, values, rows, prompts = later
    for j in range(len(values)):
        for place in range(values.shape[1]):
            if values[j, place] > top[0][j]:
                offer(top, j, values[j, place], rows[j, place], prompts[j, place], per_prompt)


@compiled
def count_bins(bits: NDArray, first: int, groups: NDArray, histogram: NDArray) -> None:
    """Count positive float32 values, given as their bits, into `histogram`, which is [groups, bins].

    A value's exponent and leading mantissa bit are its bin, less `first`. So each power of two has two bins.
    """
    for i in range(len(bits)):
        histogram[groups[i], min(max((bits[i] >> BIN_SHIFT) - first, 0), histogram.shape[1] - 1)] += 1


@compiled
def compare_rows(
    a: NDArray, a_offsets: NDArray, b: NDArray, b_offsets: NDArray, groups: NDArray, shifts: NDArray
) -> NDArray:
    """Each pair's cosine and |b - a| / |a|, or NaN where a zero row has none. Adds b - a to its group's shift."""
    out = np.full((2, len(groups)), np.nan)
    width = shifts.shape[1]
    for i in range(len(groups)):
        first, second, group = a_offsets[i], b_offsets[i], groups[i]
        xxs = yys = xys = dds = zeros()  # sums of products, where d is y - x
        for j in eights(width):
            xs, ys = eight_of(a, first, j), eight_of(b, second, j)
            ds = ys - xs
            xxs, yys, xys, dds = xxs + xs * xs, yys + ys * ys, xys + xs * ys, dds + ds * ds
            put_eight(shifts, group, j, eight_of(shifts, group, j) + as_float64(ds))
        xx, yy, xy, dd = sum_of(xxs), sum_of(yys), sum_of(xys), sum_of(dds)
        for j in rest(width):
            x, y = value_of(a, first, j), value_of(b, second, j)
            xx, yy, xy, dd = xx + x * x, yy + y * y, xy + x * y, dd + (y - x) * (y - x)
            shifts[group, j] += y - x
        if xx > 0 and yy > 0:
            out[0, i] = min(max(xy / np.sqrt(np.float64(xx) * yy), -1.0), 1.0)
        if xx > 0 or dd == 0:
            out[1, i] = np.sqrt(np.float64(dd) / xx) if dd else 0.0
    return out
