"""Finding the few values of each row that count: those above a threshold, or the k largest."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_MOST_INSERTED = 256  # a larger k makes the compiled loop slower than torch


@dataclass(frozen=True)
class Active:
    """Some values of a matrix, in the order of its rows. Some may be 0."""

    rows: Tensor
    features: Tensor
    values: Tensor

    @classmethod
    def at(cls, matrix: Tensor, places: Tensor) -> "Active":
        """`places` count through the whole matrix."""
        return cls(places // matrix.shape[1], places % matrix.shape[1], matrix.flatten()[places])


def above(matrix: Tensor, thresholds: Tensor) -> Active:
    if matrix.is_cpu:
        from actdb.readouts.native import places_above  # Numba is slow to import, and most ingests do without

        places = np.empty(matrix.numel(), np.int64)  # of which only the pages that are written take memory
        return Active.at(matrix, torch.tensor(places[: places_above(matrix.numpy(), thresholds.numpy(), places)]))
    return Active.at(matrix, (matrix > thresholds).flatten().nonzero()[:, 0])


def largest(matrix: Tensor, k: int, *, positive: bool) -> Active:
    """With `positive`, only those of the k that are above 0."""
    k = min(k, matrix.shape[1])
    if matrix.is_cpu and k <= _MOST_INSERTED:
        from actdb.readouts.native import places_of_largest

        places, floor = np.empty(len(matrix) * k, np.int64), 0.0 if positive else -np.inf
        return Active.at(
            matrix, torch.tensor(places[: places_of_largest(matrix.contiguous().numpy(), k, floor, places)])
        )
    values, features = matrix.topk(k, sorted=False)
    rows = torch.arange(len(matrix), device=matrix.device)[:, None].expand(-1, k)
    return Active(rows.flatten(), features.flatten(), (values.relu() if positive else values).flatten())
