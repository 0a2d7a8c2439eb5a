"""Finding the few values of each row that count: those above a threshold, or the k largest."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_GROUPS_PER_VALUE = 8


@dataclass(frozen=True)
class Active:
    """Some values of a matrix, in the order of its rows. On a GPU, some may be 0."""

    rows: Tensor
    features: Tensor
    values: Tensor

    @classmethod
    def at(cls, matrix: Tensor, places: Tensor) -> "Active":
        """`places` count through the whole matrix."""
        return cls(places // matrix.shape[1], places % matrix.shape[1], matrix.flatten()[places])


def above(matrix: Tensor, thresholds: Tensor) -> Active:
    if matrix.is_cpu:  # where NumPy finds a few among many several times as fast
        return Active.at(matrix, torch.from_numpy(np.flatnonzero(matrix.numpy() > thresholds.numpy())))
    return Active.at(matrix, (matrix > thresholds).flatten().nonzero()[:, 0])


def largest(matrix: Tensor, k: int, *, positive: bool) -> Active:
    """With `positive`, only those of the k that are above 0."""
    k = min(k, matrix.shape[1])
    if matrix.is_cpu:
        return _largest_on_cpu(matrix, k, positive)
    values, features = matrix.topk(k, sorted=False)
    rows = torch.arange(len(matrix), device=matrix.device)[:, None].expand(-1, k)
    return Active(rows.flatten(), features.flatten(), (values.relu() if positive else values).flatten())


def _largest_on_cpu(matrix: Tensor, k: int, positive: bool) -> Active:
    """Torch's `topk` would take half as long as the product that made the matrix. Of equal values, the first is kept.

    Cut a row into groups. Its k-th largest value is no smaller than the k-th largest of their maxima, which leaves
    little more than k values to sort.
    """
    width = matrix.shape[1]
    n_groups = min(width, _GROUPS_PER_VALUE * k)
    maxima = matrix[:, : width - width % n_groups].unflatten(1, (-1, n_groups)).amax(1).numpy()
    bounds = np.partition(maxima, -k)[:, -k, None]
    floors = np.where(bounds <= 0 if positive else bounds == 0, np.float32(0), np.nextafter(bounds, -np.inf))
    found = above(matrix, torch.from_numpy(floors))
    rows, values = found.rows.numpy(), found.values.numpy()
    order = np.lexsort((-values, rows))
    ranks = np.arange(len(rows)) - rows.searchsorted(rows)
    kept = torch.from_numpy(np.sort(order[(ranks < k) & (values[order] != 0)]))
    return Active(found.rows[kept], found.features[kept], found.values[kept])
