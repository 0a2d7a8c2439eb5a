"""The logistic loss of several fits on one piece of the rows.

`weights` is [fits, strata], and `points` is [fits, outputs * (width + 1)], both in float32.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.functional import hardshrink, softplus

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb.probes.solvers.examples import Piece
from actdb.probes.solvers.native import NARROW, logistic_sums, narrow_logistic_sums

_NEGLIGIBLE_RESIDUAL = 1e-20


@dataclass(frozen=True)
class Sums:
    losses: NDArray  # of each fit
    gradients: NDArray
    curvatures: NDArray  # of each row, as the mean over the fits


def native_pass(weights: NDArray, points: NDArray, piece: Piece) -> Sums:
    """For two classes on a CPU."""
    kernel = narrow_logistic_sums if piece.features.width < NARROW else logistic_sums
    losses, gradients = np.zeros(len(points)), np.zeros(points.shape)
    curvatures = np.zeros(len(piece.features), np.float32)
    for place, tile in piece.features.host_tiles():
        found = kernel(tile, piece.strata[place], weights, points, curvatures[place])
        losses, gradients = losses + found[0], gradients + found[1]
    return Sums(losses, gradients, curvatures / len(points))


def torch_pass(weights: NDArray, points: NDArray, piece: Piece) -> Sums:
    features, n_fits, n_classes = piece.features, len(points), piece.n_classes
    # Arrays that came through Ray or Arrow cannot be written to, which torch would warn of.
    point, stratum_weights, all_strata = (send(a.copy(), features.device) for a in (points, weights, piece.strata))
    point = point.view(n_fits, -1, features.width + 1)
    n_outputs = point.shape[1]
    slopes, bias = point.flatten(0, 1)[:, :-1].contiguous(), point.flatten(0, 1)[:, -1:]
    gradient = torch.zeros_like(point, dtype=torch.float64)
    value, all_curvatures = gradient.new_zeros(n_fits), point.new_empty(len(features))
    for place, tile in features.tiles():
        strata = all_strata[place]
        row_weights, classes = stratum_weights[:, None, strata], strata % n_classes
        scores = torch.addmm(bias, slopes, tile.T).view(n_fits, n_outputs, -1)
        if n_outputs == 1:
            signs = 1 - 2 * classes
            losses, wrong = softplus(scores * signs), (scores * signs).sigmoid_()
            residuals, curvatures = wrong * signs, wrong * (1 - wrong)
        else:
            logs, truth = scores.log_softmax(1), classes.expand(n_fits, 1, -1)
            losses, probabilities = -logs.gather(1, truth), logs.exp()
            residuals = probabilities.scatter(1, truth, (-losses).expm1())
            curvatures = (probabilities * (1 - probabilities)).sum(1, keepdim=True) / (n_classes - 1)
        # Subnormal numbers make a matrix product many times slower.
        residuals = hardshrink(residuals * row_weights, _NEGLIGIBLE_RESIDUAL)
        value += (losses * row_weights).sum((1, 2), dtype=torch.float64)
        gradient[:, :, :-1] += (residuals.flatten(0, 1) @ tile).view(n_fits, n_outputs, -1)
        gradient[:, :, -1] += residuals.sum(2)
        all_curvatures[place] = (curvatures * row_weights).mean((0, 1))
    return Sums(value.cpu().numpy(), gradient.flatten(1).cpu().numpy(), all_curvatures.cpu().numpy())


def summing_curvatures(work: Callable[[Piece], Sums], piece: Piece) -> Sums:
    sums = work(piece)
    return replace(sums, curvatures=sums.curvatures.sum(keepdims=True))
