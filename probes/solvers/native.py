"""The inner loops of two-class logistic regression on a CPU, compiled by Numba."""

import math

import numpy as np

from actdb._util.arrays import NDArray
from actdb.query.scan.native import compiled

_NEGLIGIBLE_MARGIN = -40  # below it, a residual adds nothing, and would soon be a slow subnormal number
_TINY_ODDS = 1e-7  # below it, log(1 + odds) is odds
_ROWS_IN_FLOAT32 = 256  # gradients add up in float32 for this many rows, and then in float64


@compiled
def logistic_sums(
    rows: NDArray, strata: NDArray, weights: NDArray, points: NDArray, curvatures: NDArray
) -> tuple[NDArray, NDArray]:
    """Each fit's loss and gradient. It also fills in `curvatures`, one for each row.

    Four rows at a time are used for the scores and again for the gradients, while they are in the fastest cache.
    A row's class is its stratum's last bit. `weights` is [fits, strata], and `points` is [fits, width + 1].
    """
    n_fits, width, last = len(points), rows.shape[1], len(rows) - 1
    losses, gradients = np.zeros(n_fits), np.zeros(points.shape)
    partial = np.zeros(points.shape, np.float32)
    four = np.empty(4, np.float32)  # the four rows' scores, and then their residuals
    curvatures[:] = 0
    # Rows are indexed in place. A view of one would update a reference count, which threads contend for.
    for first in range(0, len(rows), 4):
        a, b, c, d = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
        for fit in range(n_fits):
            w = x = y = z = np.float32(0)
            for j in range(width):
                p = points[fit, j]
                w, x, y, z = w + rows[a, j] * p, x + rows[b, j] * p, y + rows[c, j] * p, z + rows[d, j] * p
            four[0], four[1], four[2], four[3] = w, x, y, z
            for k in range(4):
                i = min(first + k, last)
                weight = weights[fit, strata[i]] if first + k <= last else np.float32(0)  # the last row pads the four
                sign = 1 - 2 * (strata[i] & 1)
                margin = sign * (np.float64(four[k]) + points[fit, width])  # above 0 on the wrong side
                four[k] = 0
                if weight > 0 and margin > _NEGLIGIBLE_MARGIN:
                    odds = math.exp(-abs(margin))
                    losses[fit] += weight * (max(margin, 0) + (math.log(1 + odds) if odds > _TINY_ODDS else odds))
                    curvatures[i] += weight * odds / (1 + odds) ** 2 / n_fits
                    four[k] = sign * weight * (1 if margin > 0 else odds) / (1 + odds)
            w, x, y, z = four[0], four[1], four[2], four[3]
            for j in range(width):
                partial[fit, j] += w * rows[a, j] + x * rows[b, j] + y * rows[c, j] + z * rows[d, j]
            partial[fit, width] += w + x + y + z
        if (first + 4) % _ROWS_IN_FLOAT32 == 0 or first + 4 > last:
            gradients += partial
            partial[:] = 0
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
