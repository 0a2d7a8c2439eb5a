"""The inner loops of probes on a CPU, compiled by Numba. `rows` is a tile in float32."""

import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.compiling import compiled

NARROW = 32  # rows less wide than this are too short for the processor's vectors, which then run across rows
_LARGEST_MARGIN = 40.0  # past it, a residual adds nothing, and would soon be a slow subnormal number
_ROWS_IN_FLOAT32 = 256  # gradients add up in float32 for this many rows, and then in float64
_CACHED_ROWS = 32  # wide rows are used for the scores and again for the gradients, this many at a time
_SEARCHED_ROWS = 256
_EXP_TERMS = tuple(1 / float(np.prod(range(1, k + 1))) for k in range(7, -1, -1))
_ATANH_TERMS = tuple(1 / k for k in range(19, 0, -2))


@compiled
def subtract_row(rows: NDArray, shift: NDArray) -> None:
    """rows -= shift. NumPy's is slow on narrow rows."""
    for i in range(len(rows)):
        for j in range(len(shift)):
            rows[i, j] -= shift[j]


@compiled
def add_with_squares(rows: NDArray, strata: NDArray, sums: NDArray, squares: NDArray) -> None:
    """Add each row, and its square, to its stratum's line."""
    for i in range(len(rows)):
        stratum = strata[i]
        for j in range(rows.shape[1]):
            value = np.float64(rows[i, j])
            sums[stratum, j] += value
            squares[stratum, j] += value * value


@compiled
def own_scores(rows: NDArray, owners: NDArray, weights: NDArray, biases: NDArray, out: NDArray) -> None:
    """Each row's score under its own line of `weights`."""
    for i in range(len(rows)):
        owner, total = owners[i], np.float32(0)
        for j in range(rows.shape[1]):
            total += rows[i, j] * weights[owner, j]
        out[i] = total + biases[owner]


@compiled
def find_levels(levels: NDArray, starts: NDArray, n_folds: int, scores: NDArray, folds: NDArray, out: NDArray) -> None:
    """For each score, the place of the first level that is not below it, among those of its column and fold.

    Many rows take each step of the binary search together, so none waits for a branch, as it would in NumPy's.
    """
    low, high = np.empty(_SEARCHED_ROWS, np.uint32), np.empty(_SEARCHED_ROWS, np.uint32)
    n_steps = int(np.log2(np.diff(starts).max())) + 1
    for first in range(0, len(scores), _SEARCHED_ROWS):
        own_folds = folds[first : first + _SEARCHED_ROWS]
        for column in range(scores.shape[1]):
            values = scores[first : first + _SEARCHED_ROWS, column].copy()
            for i in range(len(values)):
                own = column * n_folds + own_folds[i]
                low[i], high[i] = starts[own], starts[own + 1] - 1
            for step in range(n_steps - 1, -1, -1):
                for i in range(len(values)):
                    low[i] += np.uint32(levels[min(np.uint32(low[i] + (1 << step) - 1), high[i])] < values[i]) << step
            for i in range(len(values)):
                out[first + i, column] = low[i]


@compiled
def _to_residuals(scores: NDArray, signs: NDArray, weights: NDArray, curvatures: NDArray, n_rows: int) -> float:
    """Turn one fit's scores into residuals, add to the curvatures, and return the loss.

    exp and log are series, good to 1e-9, since the library's functions would take the rows one at a time.
    `np.divide` is for the same reason: `/` checks for zero.
    """
    loss = 0.0
    for i in range(n_rows):
        margin = signs[i] * np.float64(scores[i])  # above 0 on the wrong side
        weight = np.float64(weights[i]) if margin > -_LARGEST_MARGIN else 0.0
        small, odds = -min(abs(margin), _LARGEST_MARGIN) / 256, 0.0
        for term in _EXP_TERMS:
            odds = odds * small + term
        for _ in range(8):  # to the power of 256
            odds *= odds
        both = np.divide(1.0, (1 + odds) * (2 + odds))
        ratio, chance, series = odds * (1 + odds) * both, (2 + odds) * both, 0.0
        for term in _ATANH_TERMS:
            series = series * ratio * ratio + term
        loss += weight * (max(margin, 0.0) + 2 * ratio * series)  # log(1 + odds) is 2 atanh(odds / (2 + odds))
        curvatures[i] += weight * odds * chance * chance
        scores[i] = signs[i] * weight * (1.0 if margin > 0 else odds) * chance
    return loss


@compiled
def logistic_sums(
    rows: NDArray, strata: NDArray, weights: NDArray, points: NDArray, curvatures: NDArray
) -> tuple[NDArray, NDArray]:
    """Each fit's loss and gradient, for two classes. It also adds each fit's curvature of a row to `curvatures`.

    A row's class is its stratum's last bit. `weights` is [fits, strata], and `points` is [fits, width + 1].
    """
    n_fits, width, last = len(points), rows.shape[1], len(rows) - 1
    losses, gradients = np.zeros(n_fits), np.zeros(points.shape)
    partial = np.zeros(points.shape, np.float32)
    scores = np.zeros(_CACHED_ROWS, np.float32)
    signs, own_weights = np.empty_like(scores), np.empty_like(scores)
    # Rows are indexed in place. A view of one would update a reference count, which threads contend for.
    for first in range(0, len(rows), _CACHED_ROWS):
        n_rows, own_curvatures = min(_CACHED_ROWS, len(rows) - first), curvatures[first:]
        for fit in range(n_fits):
            for i in range(n_rows):
                signs[i], own_weights[i] = 1 - 2 * (strata[first + i] & 1), weights[fit, strata[first + i]]
            for i in range(0, n_rows, 4):  # the last row pads the last four
                a, b, c, d = first + i, min(first + i + 1, last), min(first + i + 2, last), min(first + i + 3, last)
                w = x = y = z = points[fit, width]
                for j in range(width):
                    p = points[fit, j]
                    w, x, y, z = w + rows[a, j] * p, x + rows[b, j] * p, y + rows[c, j] * p, z + rows[d, j] * p
                scores[i], scores[i + 1], scores[i + 2], scores[i + 3] = w, x, y, z
            losses[fit] += _to_residuals(scores, signs, own_weights, own_curvatures, n_rows)
            scores[n_rows:] = 0
            for i in range(0, n_rows, 4):
                a, b, c, d = first + i, min(first + i + 1, last), min(first + i + 2, last), min(first + i + 3, last)
                w, x, y, z = scores[i], scores[i + 1], scores[i + 2], scores[i + 3]
                for j in range(width):
                    partial[fit, j] += w * rows[a, j] + x * rows[b, j] + y * rows[c, j] + z * rows[d, j]
                partial[fit, width] += w + x + y + z
        if (first + n_rows) % _ROWS_IN_FLOAT32 == 0 or first + n_rows > last:
            gradients += partial
            partial[:] = 0
    return losses, gradients


@compiled
def narrow_logistic_sums(
    rows: NDArray, strata: NDArray, weights: NDArray, points: NDArray, curvatures: NDArray
) -> tuple[NDArray, NDArray]:
    """The same for narrow rows, which are first turned into columns."""
    n_fits, width = len(points), rows.shape[1]
    losses, gradients = np.zeros(n_fits), np.zeros(points.shape)
    columns = np.ones((width + 1, _ROWS_IN_FLOAT32), np.float32)  # the last is the intercept's
    scores = np.zeros(_ROWS_IN_FLOAT32, np.float32)
    signs, own_weights = np.empty_like(scores), np.empty_like(scores)
    for first in range(0, len(rows), _ROWS_IN_FLOAT32):
        n_rows = min(_ROWS_IN_FLOAT32, len(rows) - first)
        own_rows, own_strata, own_curvatures = rows[first:], strata[first:], curvatures[first:]
        for j in range(width):
            for i in range(n_rows):
                columns[j, i] = own_rows[i, j]
        for i in range(n_rows):
            signs[i] = 1 - 2 * (own_strata[i] & 1)
        for fit in range(n_fits):
            for i in range(n_rows):
                scores[i], own_weights[i] = 0, weights[fit, np.uint64(own_strata[i])]
            for j in range(width + 1):
                p = points[fit, j]
                for i in range(n_rows):
                    scores[i] += p * columns[j, i]
            losses[fit] += _to_residuals(scores, signs, own_weights, own_curvatures, n_rows)
            for j in range(width + 1):
                total = np.float32(0)
                for i in range(n_rows):
                    total += scores[i] * columns[j, i]
                gradients[fit, j] += total
    return losses, gradients


@compiled
def recursion_loop(
    direction: NDArray, along: NDArray, against: NDArray, scales: NDArray, shares: NDArray, slots: NDArray
) -> None:
    """One of L-BFGS's two loops: direction += (share - scale * <against, direction>) * along, for each slot.

    The coefficient's negative is left in `shares`, which is what the second loop needs from the first.
    """
    for fit in range(len(direction)):
        vector = direction[fit]
        for slot in slots:
            a, b, inner = along[slot, fit], against[slot, fit], 0.0
            for j in range(len(vector)):
                inner += b[j] * vector[j]
            coefficient = shares[slot, fit] - scales[slot, fit] * inner
            for j in range(len(vector)):
                vector[j] += coefficient * a[j]
            shares[slot, fit] = -coefficient
