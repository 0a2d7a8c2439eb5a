"""What every solver is given, and what it gives back.

Rows are dealt into a few cells. A training set is a set of cells, so that one pass over the rows, or one
table of sums, serves every fold at once.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb._util.errors import Error, listing
from actdb.probes.options import FitOptions
from actdb.probes.solvers.features import Features

CellSet = frozenset[int]  # the cells of a training set
_GROUPS_AT_ONCE = 256
_CONSTANT_BELOW = 1e-5  # a variance under this share of the mean square is float32's rounding


@dataclass(frozen=True)
class Targets:
    values: NDArray  # places in `classes`, or numbers to regress on
    classes: NDArray | None

    @property
    def n_classes(self) -> int:
        return 1 if self.classes is None else len(self.classes)

    @property
    def codes(self) -> NDArray:
        return np.zeros(len(self.values), np.int64) if self.classes is None else self.values

    def __getitem__(self, rows: NDArray) -> "Targets":
        return Targets(self.values[rows], self.classes)


class Predictor(Protocol):
    """A fitted model: one of ours, or a user's estimator."""

    @property
    def converged(self) -> bool: ...

    def predict(self, features: Features, rows: NDArray) -> tuple[NDArray, NDArray]:
        """Predicted classes or numbers, and scores [rows, 1 or classes] that rank the rows."""


@dataclass(frozen=True)
class LinearPredictor:
    """`raw rows @ weights.T + bias`, in float64, with one output for two classes or for regression."""

    weights: NDArray
    bias: NDArray
    is_classifier: bool
    converged: bool = True

    def predict(self, features: Features, rows: NDArray) -> tuple[NDArray, NDArray]:
        return self.decide(linear_scores([self], features, rows)[:, 0])

    def decide(self, scores: NDArray) -> tuple[NDArray, NDArray]:
        if not self.is_classifier:
            return scores[:, 0], scores
        if scores.shape[1] == 1:
            return (scores[:, 0] > 0).astype(np.int64), scores
        return scores.argmax(axis=1), torch.from_numpy(scores).log_softmax(1).numpy()


def linear_scores(models: list[LinearPredictor], features: Features, rows: NDArray) -> NDArray:
    """[rows, models, outputs], in one pass."""
    weights = np.concatenate([model.weights for model in models])
    bias = np.concatenate([model.bias for model in models]) + weights @ features.shift.double().cpu().numpy()
    on_device = torch.as_tensor(weights.T, dtype=torch.float32, device=features.device)
    products = on_device.new_empty(len(rows), len(weights), dtype=torch.float64)
    for place, tile in features.tiles(rows):
        products[place] = tile @ on_device
    scores = products.cpu().numpy()
    scores += bias
    return scores.reshape(len(rows), len(models), -1)


@dataclass(frozen=True)
class Problem:
    """Rows, their targets, and the cell of each row."""

    features: Features
    targets: Targets
    cells: NDArray
    n_cells: int
    options: FitOptions

    @cached_property
    def strata(self) -> NDArray:
        """Each row's cell and class, as one number."""
        return np.asarray(self.cells.astype(np.int64) * self.targets.n_classes + self.targets.codes)

    @cached_property
    def counts(self) -> NDArray:
        """The number of rows, [cells, classes]."""
        n_classes = self.targets.n_classes
        return np.bincount(self.strata, minlength=self.n_cells * n_classes).reshape(-1, n_classes)

    @cached_property
    def _sums(self) -> tuple[Tensor, Tensor]:
        """The sums of the rows and of their squares, each [cells, classes, width]."""
        shape = (2, self.counts.size, self.features.width)
        sums, squares = torch.zeros(shape, dtype=torch.float64, device=self.features.device)
        add = _add_by_product if sums.is_cuda else _add_by_bags
        for place, tile in self.features.tiles():
            add(sums, tile, self.strata[place])
            add(squares, tile.square(), self.strata[place])
        return sums.view(*self.counts.shape, -1), squares.view(*self.counts.shape, -1)

    def rows(self, training: CellSet) -> NDArray:
        return np.flatnonzero(np.isin(self.cells, list(training)))

    def class_counts(self, training: CellSet) -> NDArray:
        return np.asarray(self.counts[sorted(training)].sum(axis=0))

    def class_means(self, training: CellSet) -> Tensor:
        return self._sums[0][sorted(training)].sum(0) / self.tensor(self.class_counts(training))[:, None]

    def variances(self, training: CellSet) -> Tensor:
        """What standardising divides each dimension's square by; 1 for a constant one, as in scikit-learn."""
        if not self.options.standardize:
            return self.tensor(np.ones(self.features.width))
        mean, square = (sums[sorted(training)].sum((0, 1)) / self.class_counts(training).sum() for sums in self._sums)
        return usable_variances(square - mean**2, square)

    def class_weights(self, training: CellSet) -> NDArray:
        weights, counts = self.options.class_weight, self.class_counts(training)
        if not weights:
            return np.ones(len(counts))
        if self.targets.classes is None:
            raise Error("class_weight means nothing to a regression. Leave it out.")
        if not isinstance(weights, dict):
            return np.asarray(counts.sum() / (len(counts) * counts))
        classes = self.targets.classes.tolist()
        if unknown := [name for name in weights if name not in classes]:
            raise Error(f"class_weight names {listing(unknown)}, and the classes are {listing(classes)}.")
        return np.array([weights.get(name, 1) for name in classes], float)

    def tensor(self, values: Any) -> Tensor:
        return send(np.asarray(values, np.float64), self.features.device)

    def linear(self, weights: Tensor, bias: Tensor, converged: bool = True) -> LinearPredictor:
        """A model for raw rows, from weights [outputs, width] and a bias for shifted ones."""
        raw_bias = bias - weights @ self.features.shift.double()
        return LinearPredictor(
            weights.cpu().numpy(), raw_bias.cpu().numpy(), self.targets.classes is not None, converged
        )


def _add_by_bags(totals: Tensor, tile: Tensor, groups: NDArray) -> None:
    """Add each row of a float32 tile to its group's float64 total, on a CPU."""
    keys = groups.astype(np.uint16) if groups.max() < 1 << 16 else groups  # NumPy sorts 16 bits by radix, far faster
    order = keys.argsort(kind="stable")
    ordered = groups[order]
    starts = np.concatenate([[0], np.flatnonzero(ordered[1:] != ordered[:-1]) + 1])
    indices, offsets, owners = (torch.from_numpy(a) for a in (order, starts, ordered[starts]))
    totals.index_add_(0, owners, embedding_bag(indices, tile, offsets, mode="sum").double())


def _add_by_product(totals: Tensor, tile: Tensor, groups: NDArray) -> None:
    """The same on a GPU, where embedding_bag would add a group's rows one after another, leaving most cores idle."""
    owners = send(groups, tile.device)
    for first in range(0, len(totals), _GROUPS_AT_ONCE):
        block = totals[first : first + _GROUPS_AT_ONCE]
        is_member = owners == torch.arange(first, first + len(block), device=tile.device)[:, None]
        block += is_member.float() @ tile


def usable_variances(variances: Tensor, mean_squares: Tensor) -> Tensor:
    """The variances to scale by, with 1 for a constant dimension, whose rounding would otherwise be blown up."""
    return torch.where(variances > _CONSTANT_BELOW * mean_squares, variances, 1.0)
