"""Ridge, shrinkage LDA and the difference of means: one pass for all folds and penalties together."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb._util.errors import Error, format_bytes
from actdb._util.spelling import option
from actdb.probes.solvers.examples import Piece
from actdb.probes.solvers.linalg import ScatterMatrix
from actdb.probes.solvers.problem import CellSet, LinearPredictor, Problem, usable_variances
from actdb.query.reduce.products import add_upper_product, mirror_upper

# Products are taken in float32 only with more rows than both of these, where its rounding is lost in sampling noise.
_MANY_ROWS = 50_000
_MANY_ROWS_PER_DIMENSION = 16
_WORKING_MATRICES = 4  # held while solving, beside one for each cell
_GPU_ROWS = 8192  # in one product. More would be no faster, and lose more to rounding in float32


@dataclass(frozen=True)
class _TrainingSums:
    """Weighted sums over a training set, of rows x and targets y (one-hot for classes)."""

    weight: Tensor
    x: Tensor
    y: Tensor
    xy: Tensor
    variances: Tensor
    # One of the next two is set. With fewer rows than dimensions, the rows are smaller than x'x.
    xx: Tensor | None
    rows: tuple[Tensor, Tensor, Tensor] | None = None  # x, y and the roots of their weights

    def scatter(self, *, within_classes: bool) -> tuple[ScatterMatrix, Tensor]:
        """The scatter about the mean, or about each class's, and its diagonal."""
        totals, weights = (self.xy, self.y) if within_classes else (self.x[:, None], self.weight[None])
        if self.xx is not None:
            matrix = torch.addmm(self.xx, totals / weights, totals.T, alpha=-1)
            return ScatterMatrix(matrix, self.variances), matrix.diagonal()
        assert self.rows is not None
        x, y, roots = self.rows
        centred = (x - (y @ (totals / weights).T if within_classes else self.x / self.weight)) * roots
        return ScatterMatrix.of_rows(centred, self.variances), centred.square().sum(0)


class ClosedForm:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._is_weighted = problem.options.kind == "ridge" and bool(problem.options.class_weight)
        # Targets of a regression are centred, so that a large mean does not swamp their sums.
        self._offset = problem.examples.mean_target if problem.examples.classes is None else 0.0

    def fit(self, trainings: list[CellSet], penalties: list[float]) -> list[list[LinearPredictor]]:
        kind = {"ridge": self._ridge, "lda": self._lda, "mean_difference": self._mean_difference}
        return [kind[self._problem.options.kind](training, penalties) for training in trainings]

    def _ridge(self, training: CellSet, alphas: list[float]) -> list[LinearPredictor]:
        sums = self._sums(training)
        scatter, _ = sums.scatter(within_classes=False)
        mean, y_mean = sums.x / sums.weight, sums.y / sums.weight
        products = sums.xy - torch.outer(sums.x, y_mean)
        if self._problem.examples.classes is not None:  # targets of -1 and 1, as in RidgeClassifier
            outputs = slice(1 if len(y_mean) == 2 else 0, None)
            products, y_mean = 2 * products[:, outputs], 2 * y_mean[outputs] - 1
        solutions = (scatter.solver(alpha)(products).T for alpha in alphas)
        return [self._problem.linear(weights, y_mean + self._offset - weights @ mean) for weights in solutions]

    def _lda(self, training: CellSet, shrinkages: list[float]) -> list[LinearPredictor]:
        sums = self._sums(training)
        scatter, diagonal = sums.scatter(within_classes=True)
        # Shrinkage pulls the scatter toward its mean diagonal entry, as in scikit-learn.
        typical = float((diagonal / sums.variances).mean().clamp(min=0)) or 1.0
        mean = sums.x / sums.weight
        offsets = sums.xy / sums.y - mean[:, None]
        priors = (sums.y * self._problem.tensor(self._problem.class_weights(training))).log()
        solutions = (scatter.solver(typical * s / (1 - s))(offsets) * sums.weight / (1 - s) for s in shrinkages)
        return [self._nearest(weights.T, offsets.T, mean, priors - priors.logsumexp(0)) for weights in solutions]

    def _mean_difference(self, training: CellSet, penalties: list[float]) -> list[LinearPredictor]:
        means = self._problem.class_means(training)
        offsets = means - means.mean(0)
        return [self._nearest(offsets / self._problem.variances(training), offsets, means.mean(0), 0)]

    def _nearest(self, weights: Tensor, offsets: Tensor, centre: Tensor, priors: Tensor | float) -> LinearPredictor:
        """Score each class by the nearness of its mean, `centre + offsets`."""
        bias = priors - (weights * offsets).sum(1) / 2 - weights @ centre
        if len(bias) == 2:  # two classes have one output: the second's score less the first's
            weights, bias = weights.diff(dim=0), bias.diff()
        return self._problem.linear(weights, bias)

    def _sums(self, training: CellSet) -> _TrainingSums:
        problem, width = self._problem, self._problem.examples.width
        weights = problem.tensor(problem.class_weights(training) if self._is_weighted else [1])
        if len(problem.examples) <= width:
            whole = problem.whole()
            rows = np.flatnonzero(np.isin(whole.cells, list(training)))
            x, y = whole.features.take(rows).double(), _targets(whole, rows, self._offset)
            w = y @ weights[:, None] if self._is_weighted else y.new_ones(len(y), 1)
            variances = self._variances(x.mean(0), x.square().mean(0))
            return _TrainingSums(
                w.sum(), (w * x).sum(0), (w * y).sum(0), x.T @ (w * y), variances, None, (x, y, w.sqrt())
            )
        chosen = [self._products[cell] for cell in training]
        # Standardising ignores class weights. Line `width` of Z'Z has the sums, and its diagonal the sums of squares.
        by_cell = [torch.stack([p[:, width].sum(0), p.diagonal(dim1=1, dim2=2).sum(0)]) for p in chosen]
        sums, squares = torch.stack(by_cell).sum(0)
        total = torch.zeros_like(chosen[0][0])
        for products in chosen:
            for product, weight in zip(products, weights.tolist(), strict=True):
                total.add_(product, alpha=weight)
        n_rows = sums[width]
        return _TrainingSums(
            weight=total[width, width],
            x=total[width, :width],
            y=total[width, width + 1 :],
            xy=total[:width, width + 1 :],
            variances=self._variances(sums[:width] / n_rows, squares[:width] / n_rows),
            xx=total[:width, :width],
        )

    def _variances(self, mean: Tensor, square: Tensor) -> Tensor:
        return (
            usable_variances(square - mean**2, square) if self._problem.options.standardize else torch.ones_like(mean)
        )

    @cached_property
    def _products(self) -> Tensor:
        """Z'Z for Z = [x, 1, y], in each cell, and in each class if classes are weighted."""
        problem, examples = self._problem, self._problem.examples
        n_classes = examples.n_classes if self._is_weighted else 1
        size = examples.width + 1 + examples.n_classes
        n_bytes = torch.float64.itemsize * size**2 * (problem.n_cells * n_classes + _WORKING_MATRICES)
        if n_bytes > examples.memory:
            raise Error(
                f"{problem.options.kind} on rows {examples.width:,} wide needs {format_bytes(n_bytes)}, more than "
                f"the memory budget. Raise {option('memory')}, or use fewer folds or {option('kind', 'logistic')}."
            )
        # A large job multiplies each tile in float32, at twice the rate; the tiles still add up in float64.
        is_large = len(examples) > max(_MANY_ROWS, _MANY_ROWS_PER_DIMENSION * examples.width)
        shape = (problem.n_cells, n_classes, size, size)
        dtype = torch.float32 if is_large else torch.float64
        products = problem.total(partial(_upper_products, shape, dtype, examples.device, self._offset))
        for product in products.flatten(0, 1):
            mirror_upper(product)
        return products


def _upper_products(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, offset: float, pieces: Iterable[Piece]
) -> Tensor:
    """`shape` is [cells, 1 or classes, size, size], and `dtype` that of each tile's product."""
    products = torch.zeros(shape, dtype=torch.float64, device=device)
    buffer = products.new_ones(0, shape[-1], dtype=dtype)  # the column between x and y keeps its ones
    of_tile = products.new_empty(shape[2:], dtype=dtype)
    for piece in pieces:
        owners, width = piece.strata if shape[1] > 1 else piece.cells, piece.features.width
        for owner, product in enumerate(products.flatten(0, 1)):
            rows = np.flatnonzero(owners == owner)
            for place, tile in piece.features.tiles(rows, _GPU_ROWS):
                if len(buffer) < len(tile):
                    buffer = buffer.new_ones(len(tile), shape[-1])
                joined = buffer[: len(tile)]
                joined[:, :width] = tile
                joined[:, width + 1 :] = _targets(piece, rows[place], offset)
                add_upper_product(of_tile.zero_(), joined)
                product += of_tile
    return products


def _targets(piece: Piece, rows: NDArray, offset: float) -> Tensor:
    values = piece.targets[rows, None]
    targets = values - offset if piece.n_classes == 1 else values == np.arange(piece.n_classes)
    return send(targets.astype(np.float64), piece.features.device)
