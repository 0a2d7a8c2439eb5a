"""Ridge, shrinkage LDA and the difference of means: one pass for all folds and penalties together."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, format_bytes
from actdb.probes.solvers.linalg import Scatter
from actdb.probes.solvers.problem import FoldSet, Linear, Problem, standardising
from actdb.query.reduce.products import add_upper_product, mirror_upper

_MANY_ROWS = 50_000
_GPU_ROWS = 8192  # in one product. More would be no faster, and lose more to rounding in float32


@dataclass(frozen=True)
class _Sums:
    """Weighted sums over a training set, of rows x and targets y (one-hot for classes)."""

    weight: Tensor
    x: Tensor
    y: Tensor
    xy: Tensor
    variances: Tensor
    xx: Tensor | None  # with fewer rows than dimensions, the rows themselves serve instead:
    rows: tuple[Tensor, Tensor, Tensor] | None = None  # x, y and the roots of their weights

    def scatter(self, *, within_classes: bool) -> tuple[Scatter, Tensor]:
        """The scatter about the mean, or about each class's, and its diagonal."""
        totals, weights = (self.xy, self.y) if within_classes else (self.x[:, None], self.weight[None])
        if self.xx is not None:
            matrix = torch.addmm(self.xx, totals / weights, totals.T, alpha=-1)
            return Scatter(matrix, self.variances), matrix.diagonal()
        assert self.rows is not None
        x, y, roots = self.rows
        centred = (x - (y @ (totals / weights).T if within_classes else self.x / self.weight)) * roots
        return Scatter.of_rows(centred, self.variances), centred.square().sum(0)


class ClosedForm:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._is_weighted = problem.options.kind == "ridge" and bool(problem.options.class_weight)
        self._offset = float(problem.targets.values.mean()) if problem.targets.classes is None else 0.0

    def fit(self, trainings: list[FoldSet], penalties: list[float]) -> list[list[Linear]]:
        kind = {"ridge": self._ridge, "lda": self._lda, "mean_difference": self._mean_difference}
        return [kind[self._problem.options.kind](training, penalties) for training in trainings]

    def _ridge(self, training: FoldSet, alphas: list[float]) -> list[Linear]:
        sums = self._sums(training)
        scatter, _ = sums.scatter(within_classes=False)
        mean, y_mean = sums.x / sums.weight, sums.y / sums.weight
        products = sums.xy - torch.outer(sums.x, y_mean)
        if self._problem.targets.classes is not None:  # targets of -1 and 1, as in RidgeClassifier
            outputs = slice(1 if len(y_mean) == 2 else 0, None)
            products, y_mean = 2 * products[:, outputs], 2 * y_mean[outputs] - 1
        solutions = (scatter.solver(alpha)(products).T for alpha in alphas)
        return [self._problem.linear(weights, y_mean + self._offset - weights @ mean) for weights in solutions]

    def _lda(self, training: FoldSet, shrinkages: list[float]) -> list[Linear]:
        sums = self._sums(training)
        scatter, diagonal = sums.scatter(within_classes=True)
        typical = float((diagonal / sums.variances).mean().clamp(min=0)) or 1.0
        mean = sums.x / sums.weight
        offsets = sums.xy / sums.y - mean[:, None]
        priors = (sums.y * self._problem.tensor(self._problem.class_weights(training))).log()
        solutions = (scatter.solver(typical * s / (1 - s))(offsets) * sums.weight / (1 - s) for s in shrinkages)
        return [self._nearest(weights.T, offsets.T, mean, priors - priors.logsumexp(0)) for weights in solutions]

    def _mean_difference(self, training: FoldSet, penalties: list[float]) -> list[Linear]:
        means = self._problem.class_means(training)
        offsets = means - means.mean(0)
        return [self._nearest(offsets / self._problem.variances(training), offsets, means.mean(0), 0)]

    def _nearest(self, weights: Tensor, offsets: Tensor, centre: Tensor, priors: Tensor | float) -> Linear:
        """Score each class by the nearness of its mean, `centre + offsets`."""
        bias = priors - (weights * offsets).sum(1) / 2 - weights @ centre
        return self._problem.linear(*((weights.diff(dim=0), bias.diff()) if len(bias) == 2 else (weights, bias)))

    def _sums(self, training: FoldSet) -> _Sums:
        problem, width = self._problem, self._problem.features.width
        weights = problem.tensor(problem.class_weights(training) if self._is_weighted else [1])
        if len(problem.features) <= width:
            rows = problem.rows(training)
            x, y = problem.features.take(rows).double(), self._targets(rows)
            w = y @ weights[:, None] if self._is_weighted else y.new_ones(len(y), 1)
            variances = self._variances(x.mean(0), x.square().mean(0))
            return _Sums(w.sum(), (w * x).sum(0), (w * y).sum(0), x.T @ (w * y), variances, None, (x, y, w.sqrt()))
        chosen = [self._products[cell] for cell in training]
        plain = torch.stack([torch.stack([p[:, width].sum(0), p.diagonal(dim1=1, dim2=2).sum(0)]) for p in chosen]).sum(
            0
        )
        total = torch.zeros_like(chosen[0][0])
        for products in chosen:
            for product, weight in zip(products, weights.tolist(), strict=True):
                total.add_(product, alpha=weight)
        variances = self._variances(*(plain[:, :width] / plain[0, width]))
        ones = total[width]
        return _Sums(
            ones[width],
            ones[:width],
            ones[width + 1 :],
            total[:width, width + 1 :],
            variances,
            total[:width, :width],
        )

    def _variances(self, mean: Tensor, square: Tensor) -> Tensor:
        return standardising(square - mean**2, square) if self._problem.options.standardize else torch.ones_like(mean)

    def _targets(self, rows: NDArray) -> Tensor:
        targets = self._problem.targets
        values = targets.values[rows, None]
        return self._problem.tensor(
            values - self._offset if targets.classes is None else values == np.arange(targets.n_classes)
        )

    @cached_property
    def _products(self) -> Tensor:
        """Z'Z for Z = [x, 1, y], in each cell, and in each class if classes are weighted."""
        problem, features = self._problem, self._problem.features
        n_classes = problem.targets.n_classes if self._is_weighted else 1
        size = features.width + 1 + problem.targets.n_classes
        if (n_bytes := 8 * size**2 * (problem.n_cells * n_classes + 4)) > features.memory:
            raise Error(
                f"{problem.options.kind} on rows {features.width:,} wide needs {format_bytes(n_bytes)}, more than "
                "the memory budget. Raise --memory, or use fewer folds or kind 'logistic'."
            )
        products = problem.tensor(0).new_zeros(problem.n_cells * n_classes, size, size)
        owners = problem.strata if self._is_weighted else problem.cells
        # A large job multiplies each tile in float32, at twice the rate; the tiles still add up in float64.
        dtype = torch.float32 if len(features) > max(_MANY_ROWS, 16 * features.width) else torch.float64
        buffer, partial = products.new_ones(0, size, dtype=dtype), torch.empty_like(products[0], dtype=dtype)
        for owner, product in enumerate(products):
            rows = np.flatnonzero(owners == owner)
            for place, tile in features.tiles(rows, _GPU_ROWS):
                buffer = buffer if len(buffer) >= len(tile) else buffer.new_ones(len(tile), size)
                joined = buffer[: len(tile)]
                joined[:, : features.width], joined[:, features.width + 1 :] = tile, self._targets(rows[place])
                add_upper_product(partial.zero_(), joined)
                product += partial
            mirror_upper(product)
        return products.view(problem.n_cells, n_classes, size, size)
