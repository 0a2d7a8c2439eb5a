"""The inner loops of two-class logistic regression on a CPU, compiled by Numba."""

import math

import numpy as np

from actdb._util.arrays import NDArray
from actdb.query.scan.native import compiled


@compiled
def logistic_sums(
    rows: NDArray, strata: NDArray, weights: NDArray, points: NDArray, curvatures: NDArray
) -> tuple[NDArray, NDArray]:
    """Each fit's loss and gradient, using four rows at a time, twice, while they are in the fastest cache.

    A row's class is its stratum's last bit, and `weights` is [fits, strata]. Also fills in the rows' curvatures.
    """
    n_fits, width, last = len(points), rows.shape[1], len(rows) - 1
    losses, gradients = np.zeros(n_fits), np.zeros(points.shape)
    partial, four = np.zeros(points.shape, np.float32), np.empty(4, np.float32)
    curvatures[:] = 0
    # Rows go by index: a view of one would count references, which threads contend for.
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
                weight, sign = weights[fit, strata[i]] * (first + k <= last), 1 - 2 * (strata[i] & 1)
                margin, four[k] = sign * (np.float64(four[k]) + points[fit, width]), 0
                if weight > 0 and margin > -40:  # below, the residual is nothing, and soon a slow subnormal number
                    odds = math.exp(-abs(margin))
                    losses[fit] += weight * (max(margin, 0) + (math.log(1 + odds) if odds > 1e-7 else odds))
                    curvatures[i] += weight * odds / (1 + odds) ** 2 / n_fits
                    four[k] = sign * weight * (1 if margin > 0 else odds) / (1 + odds)
            w, x, y, z = four[0], four[1], four[2], four[3]
            for j in range(width):
                partial[fit, j] += w * rows[a, j] + x * rows[b, j] + y * rows[c, j] + z * rows[d, j]
            partial[fit, width] += w + x + y + z
        if first % 256 == 252 or first + 4 > last:
            gradients += partial
            partial[:] = 0
    return losses, gradients


@compiled
def sweep(
    direction: NDArray, along: NDArray, against: NDArray, scales: NDArray, shares: NDArray, slots: NDArray
) -> None:
    """One of L-BFGS's two loops: direction += (share - scale * <against, direction>) * along, for each slot.

    The coefficient's negative is left in `shares`, which is what the second loop needs from the first.
    """
    for fit in range(len(direction)):
        own = direction[fit]
        for slot in slots:
            a, b, inner = along[slot, fit], against[slot, fit], 0.0
            for j in range(len(own)):
                inner += b[j] * own[j]
            coefficient = shares[slot, fit] - scales[slot, fit] * inner
            for j in range(len(own)):
                own[j] += coefficient * a[j]
            shares[slot, fit] = -coefficient
