"""What every solver is given, and what it gives back.

Rows are dealt into a few cells. A training set is a set of cells, so that one pass over the rows, or one
table of sums, serves every fold at once.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb._util.errors import Error, listing
from actdb.probes.options import FitOptions
from actdb.probes.solvers.examples import DealtRows, Piece
from actdb.probes.solvers.features import Features
from actdb.probes.solvers.native import add_with_squares, own_scores

CellSet = frozenset[int]  # the cells of a training set
_GROUPS_AT_ONCE = 256
_MOST_SUMS_FOR_THREADS = 1 << 17  # with more, making and merging each piece's sums would cost more than the piece
_CONSTANT_BELOW = 1e-5  # a variance under this share of the mean square is float32's rounding


class TooFewRows(Error):
    """These rows cannot support a probe, though other rows of the same call may."""


class Predictor(Protocol):
    """A fitted model: one of ours, or a user's estimator."""

    @property
    def converged(self) -> bool: ...

    def predict(self, piece: Piece, rows: NDArray) -> tuple[NDArray, NDArray]:
        """Predicted classes or numbers, and scores [rows, 1 or classes] that rank the rows."""


@dataclass(frozen=True)
class LinearPredictor:
    """`raw rows @ weights.T + bias`, in float64, with one output for two classes or for regression."""

    weights: NDArray
    bias: NDArray
    is_classifier: bool
    converged: bool = True

    def predict(self, piece: Piece, rows: NDArray) -> tuple[NDArray, NDArray]:
        return self.decide(linear_scores([self], piece.features, rows)[:, 0])

    def decide(self, scores: NDArray) -> tuple[NDArray, NDArray]:
        return decide(scores) if self.is_classifier else (scores[:, 0], scores)


def decide(scores: NDArray) -> tuple[NDArray, NDArray]:
    """The predicted classes, and scores that rank the rows."""
    if scores.shape[1] == 1:
        return (scores[:, 0] > 0).astype(np.int16), scores
    return scores.argmax(axis=1), torch.from_numpy(scores).log_softmax(1).numpy()


def linear_scores(models: list[LinearPredictor], features: Features, rows: NDArray) -> NDArray:
    """[rows, models, outputs], in one pass."""
    weights, bias = _for_shifted_rows(models, features)
    on_device = torch.as_tensor(weights.T, dtype=torch.float32, device=features.device)
    products = on_device.new_empty(len(rows), len(weights), dtype=torch.float64)
    for place, tile in features.tiles(rows):
        products[place] = tile @ on_device
    scores = products.cpu().numpy()
    scores += bias
    return scores.reshape(len(rows), len(models), -1)


def single_scores(models: list[LinearPredictor], features: Features, owners: NDArray) -> NDArray:
    """Each row's score under the one model that `owners` names, for models with one output, on a CPU."""
    weights, bias = _for_shifted_rows(models, features)
    scores = np.empty(len(features))
    for place, tile in features.host_tiles():
        own_scores(tile, owners[place], weights.astype(np.float32), bias, scores[place])
    return scores


def _for_shifted_rows(models: list[LinearPredictor], features: Features) -> tuple[NDArray, NDArray]:
    weights = np.concatenate([model.weights for model in models])
    return weights, np.concatenate([model.bias for model in models]) + weights @ features.shift.double().cpu().numpy()


@dataclass(frozen=True)
class Problem(DealtRows):
    options: FitOptions

    @cached_property
    def _sums(self) -> tuple[Tensor, Tensor]:
        """The sums of the rows and of their squares, each [cells, classes, width]."""
        is_small = self.counts.size * self.examples.width <= _MOST_SUMS_FOR_THREADS
        sums, squares = self.total(partial(_sums_by_stratum, self.counts.size), threads=is_small)
        return sums.view(*self.counts.shape, -1), squares.view(*self.counts.shape, -1)

    def class_counts(self, training: CellSet) -> NDArray:
        return np.asarray(self.counts[sorted(training)].sum(axis=0))

    def class_means(self, training: CellSet) -> Tensor:
        return self._sums[0][sorted(training)].sum(0) / self.tensor(self.class_counts(training))[:, None]

    def variances(self, training: CellSet) -> Tensor:
        """What standardising divides each dimension's square by; 1 for a constant one, as in scikit-learn."""
        if not self.options.standardize:
            return self.tensor(np.ones(self.examples.width))
        mean, square = (sums[sorted(training)].sum((0, 1)) / self.class_counts(training).sum() for sums in self._sums)
        return usable_variances(square - mean**2, square)

    def class_weights(self, training: CellSet) -> NDArray:
        weights, counts = self.options.class_weight, self.class_counts(training)
        if not weights:
            return np.ones(len(counts))
        if self.examples.classes is None:
            raise Error("class_weight means nothing to a regression. Leave it out.")
        if not isinstance(weights, dict):
            return np.asarray(counts.sum() / (len(counts) * counts))
        classes = self.examples.classes.tolist()
        if unknown := [name for name in weights if name not in classes]:
            raise Error(f"class_weight names {listing(unknown)}, and the classes are {listing(classes)}.")
        return np.array([weights.get(name, 1) for name in classes], float)

    def tensor(self, values: Any) -> Tensor:
        return send(np.asarray(values, np.float64), self.examples.device)

    def linear(self, weights: Tensor, bias: Tensor, converged: bool = True) -> LinearPredictor:
        """A model for raw rows, from weights [outputs, width] and a bias for shifted ones."""
        raw_bias = bias - weights @ self.examples.source.shift.double()
        return LinearPredictor(
            weights.cpu().numpy(), raw_bias.cpu().numpy(), self.examples.classes is not None, converged
        )


def _sums_by_stratum(n_strata: int, pieces: Iterable[Piece]) -> Tensor:
    """The sums of the rows, and of their squares: [2, strata, width]."""
    totals = None
    for piece in pieces:
        features = piece.features
        if totals is None:
            totals = torch.zeros(2, n_strata, features.width, dtype=torch.float64, device=features.device)
        if totals.is_cuda:
            for place, tile in features.tiles():
                _add_by_product(totals[0], tile, piece.strata[place])
                _add_by_product(totals[1], tile.square(), piece.strata[place])
        else:
            for place, rows in features.host_tiles():
                add_with_squares(rows, piece.strata[place], *totals.numpy())
    assert totals is not None
    return totals


def _add_by_product(totals: Tensor, tile: Tensor, groups: NDArray) -> None:
    """Add each row to its group's total. To add a group's rows one after another would leave most of a GPU idle."""
    owners = send(groups, tile.device)
    for first in range(0, len(totals), _GROUPS_AT_ONCE):
        block = totals[first : first + _GROUPS_AT_ONCE]
        is_member = owners == torch.arange(first, first + len(block), device=tile.device)[:, None]
        block += is_member.float() @ tile


def usable_variances(variances: Tensor, mean_squares: Tensor) -> Tensor:
    """The variances to scale by, with 1 for a constant dimension, whose rounding would otherwise be blown up."""
    return torch.where(variances > _CONSTANT_BELOW * mean_squares, variances, 1.0)
