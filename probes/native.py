"""The inner loops of two-class logistic regression on a CPU, compiled by Numba."""

import math

import numpy as np

from actdb.query.native import compiled
from actdb.store.encodings import NDArray


@compiled
def logistic_sums(
    rows: NDArray, strata: NDArray, weights: NDArray, points: NDArray, curvatures: NDArray
) -> tuple[NDArray, NDArray]:
    """Each fit's loss and gradient, using a row twice while it is in the fastest cache.

    A row's class is its stratum's last bit, and `weights` is [fits, strata]. Also fills in the rows' curvatures.
    """
    n_fits, width = len(points), rows.shape[1]
    losses, gradients = np.zeros(n_fits), np.zeros(points.shape)
    partial = np.zeros(points.shape, np.float32)
    for i in range(len(rows)):
        row, sign, curvature = rows[i], 1 - 2 * (strata[i] & 1), 0.0
        for fit in range(n_fits):
            weight, point, gradient = weights[fit, strata[i]], points[fit], partial[fit]
            if weight == 0:
                continue
            score = np.float32(0)
            for j in range(width):
                score += row[j] * point[j]
            margin = sign * (np.float64(score) + point[width])
            odds = math.exp(-abs(margin))
            losses[fit] += weight * (max(margin, 0) + math.log1p(odds))
            curvature += weight * odds / (1 + odds) ** 2
            if margin > -40:  # below, the residual is nothing, and soon a slow subnormal number
                residual = np.float32(sign * weight * (1 if margin > 0 else odds) / (1 + odds))
                for j in range(width):
                    gradient[j] += residual * row[j]
                gradient[width] += residual
        curvatures[i] = curvature / n_fits
        if i % 256 == 255 or i == len(rows) - 1:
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
