"""Logistic regression with scikit-learn's objective, for many training sets in the same passes.

L-BFGS starts each step from the inverse Hessian of a sample of rows. Activations are strongly
correlated, so this takes a tenth of the passes that plain L-BFGS needs. With many rows, the fit starts from
the optimum of a sample, which leaves only a few passes over all of them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb.probes.solvers.examples import FEW_ROWS, Piece
from actdb.probes.solvers.lbfgs import Preconditioner, minimise
from actdb.probes.solvers.linalg import ScatterMatrix
from actdb.probes.solvers.losses import Sums, native_pass, summing_curvatures, torch_pass
from actdb.probes.solvers.problem import CellSet, LinearPredictor, Problem

_NATIVE_DEVICES = ("cpu",)
_MOST_SAMPLED = 1_000_000
_ROWS_PER_SAMPLED = 8  # a sample has at most one row in this many
_LEAST_ROWS_PER_PARAMETER = 50  # with fewer, a sample's optimum is too far from the true one to be a good start
_HESSIAN_VALUES = 1 << 21  # beside a pass over many rows, a Hessian from this many values costs nothing
# The Hessian is estimated from a sample of rows. Past _MOST_SQUARE_WIDTH, a [width, width] matrix costs too much to
# factor, so the sample is smaller than the width and the matrix is [rows, rows].
_SAMPLE_ROWS = 8192
_MOST_SQUARE_WIDTH = 6144
_WIDE_SAMPLE_ROWS = 4096
_MOST_ROUGH_WIDTH = 1024  # up to this width, half the sample will do for the first Hessian
# A pass waits for memory and a Hessian does not, so one multiplication of a pass costs about this many of a Hessian.
_PASS_SLOWNESS = 25
_OUTPUTS_FOR_FREE = 3  # a pass with fewer outputs is no quicker
_LEAST_PASSES_PER_HESSIAN = 4


class Logistic:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._sample: Problem | None = None
        n_rows = len(problem.examples)
        if n_rows > FEW_ROWS:
            sample = problem.sample(min(_MOST_SAMPLED, n_rows // _ROWS_PER_SAMPLED))
            self._sample = replace(sample, examples=sample.examples.held_if_small())

    def fit(self, trainings: list[CellSet], penalties: list[float]) -> list[list[LinearPredictor]]:
        """For each training set, a model for each penalty. Each penalty starts from the optimum of the one before."""
        problem, max_passes = self._problem, self._problem.options.max_passes
        models = []
        point = None
        for C in penalties:
            objective = sampled = _Objective(problem, self._sample or problem, trainings, C)
            point = objective.start() if point is None else point
            if self._sample:
                objective = _WholeObjective(problem, trainings, C, sampled)
                if len(self._sample.examples) >= _LEAST_ROWS_PER_PARAMETER * point.shape[1]:
                    point, _ = minimise(sampled, point, max_passes)
            point, done = minimise(objective, point, max_passes)
            fits = zip(objective.shaped(point), done.tolist(), strict=True)
            models.append([problem.linear(fit[:, :-1], fit[:, -1], converged) for fit, converged in fits])
        return [list(by_penalty) for by_penalty in zip(*models, strict=True)]


class _Objective:
    """The weighted loss plus |standardised weights|^2 / 2C. A fit has [outputs, width + 1] parameters.

    The loss is taken over `rows`: those of the problem, or a sample that stands for them.
    """

    _keeps_curvatures = True

    def __init__(self, problem: Problem, rows: Problem, trainings: list[CellSet], C: float) -> None:
        self.problem, self._rows = problem, rows
        n_classes, n_rows, width = problem.examples.n_classes, len(rows.examples), problem.examples.width
        self._n_outputs = 1 if n_classes == 2 else n_classes
        # A row's weight in a fit depends only on its cell and class, and is 0 if the fit holds that cell out.
        weights = np.stack(
            [np.outer([c in t for c in range(problem.n_cells)], problem.class_weights(t)) for t in trainings]
        )
        self._class_totals = (weights * problem.counts).sum(axis=1)
        self._weights = (weights * problem.counts / rows.counts.clip(1)).reshape(len(trainings), -1).astype(np.float32)
        self._penalty = torch.stack([problem.variances(training) for training in trainings])[:, None] / C
        padded = torch.nn.functional.pad(self._penalty, (0, 1))  # the intercept has no penalty
        self._flat_penalty = padded.expand(-1, self._n_outputs, -1).flatten(1).cpu().numpy()
        self._point, self._total_curvature = self.start(), 0.0  # of the last pass
        self._curvatures: list[NDArray] = []  # of each row in the last pass, by piece
        self._random = np.random.default_rng(problem.options.seed)
        self._sample_size = max(_SAMPLE_ROWS, 2 * width) if width <= _MOST_SQUARE_WIDTH else _WIDE_SAMPLE_ROWS
        # Both costs are in multiplications for each dimension.
        pass_cost = _PASS_SLOWNESS * n_rows * max(_OUTPUTS_FOR_FREE, len(trainings) * self._n_outputs)
        rank = min(n_rows, self._sample_size, width)
        hessian_cost = rank * (min(n_rows, self._sample_size) + rank)
        self.passes_per_hessian = max(_LEAST_PASSES_PER_HESSIAN, hessian_cost // pass_cost)

    def shaped(self, point: NDArray) -> Tensor:
        """A flat point as [fits, outputs, width + 1]."""
        return self.problem.tensor(point).view(len(point), self._n_outputs, -1)

    def start(self) -> NDArray:
        """The best fit that has intercepts alone."""
        point = np.zeros((len(self._weights), self._n_outputs, self.problem.examples.width + 1))
        priors = np.log(self._class_totals)
        point[:, :, -1] = np.diff(priors) if self._n_outputs == 1 else priors - priors.mean(axis=1, keepdims=True)
        return point.reshape(len(point), -1)

    def __call__(self, point: NDArray) -> tuple[NDArray, NDArray]:
        is_native = self._n_outputs == 1 and self.problem.examples.device.type in _NATIVE_DEVICES
        work: Callable[[Piece], Sums]
        work = partial(native_pass if is_native else torch_pass, self._weights, point.astype(np.float32))
        gradient = self._flat_penalty * point
        value = np.vecdot(gradient, point) / 2
        self._point, self._total_curvature, self._curvatures = point, 0.0, []
        if not self._keeps_curvatures:
            work = partial(summing_curvatures, work)
        for sums in self._rows.each(work, threads=is_native):
            value, gradient = value + sums.losses, gradient + sums.gradients
            self._total_curvature += float(sums.curvatures.sum())
            if self._keeps_curvatures:
                self._curvatures.append(sums.curvatures)
        return value, gradient

    def total_curvature(self) -> float:
        return self._total_curvature

    def inverse_hessian(self, rough: bool) -> Preconditioner:
        is_rough = rough and self.problem.examples.width <= _MOST_ROUGH_WIDTH
        return self.inverse_hessian_from(self._sample_size // 2 if is_rough else self._sample_size)

    def inverse_hessian_from(self, size: int) -> Preconditioner:
        """One approximation for all fits and classes, from `size` rows sampled by their curvature at the last point."""
        curvatures = np.concatenate(self._curvatures).astype(np.float64) + 1e-30
        # A row is taken with the chance curvature / floor, and then stands for `floor` of curvature. Rows above
        # the floor are all taken, which leaves room for more of the others: a few rounds lower it to fill the sample.
        floor = curvatures.sum() / size
        for _ in range(4):
            floor = max(np.minimum(curvatures, floor).sum() / size, 1e-3 * curvatures.mean())
        rows = np.flatnonzero(self._random.random(len(curvatures)) * floor < curvatures)
        weights = self.problem.tensor(np.maximum(curvatures[rows], floor))
        sample = self._rows.whole().features.take(rows)
        total = weights.sum()
        # About the weighted mean, the intercept and the weights do not interact.
        mean = (weights / total).float() @ sample
        sample.sub_(mean).mul_(weights.sqrt().float()[:, None])
        solve = ScatterMatrix.of_rows(sample, self._penalty.mean((0, 1))).solver(1, often=True)
        centre = mean.double()

        def apply(gradient: NDArray) -> NDArray:
            flat = self.shaped(gradient).flatten(0, 1)
            step = solve((flat[:, :-1] - flat[:, -1:] * centre).T).T
            bias_step = flat[:, -1:] / total - step @ centre[:, None]
            return torch.cat([step, bias_step], 1).view(gradient.shape).cpu().numpy()

        return apply


class _WholeObjective(_Objective):
    """Over many rows. It keeps nothing for each, and takes its Hessians from a sample."""

    _keeps_curvatures = False

    def __init__(self, problem: Problem, trainings: list[CellSet], C: float, sampled: _Objective) -> None:
        super().__init__(problem, problem, trainings, C)
        self._sampled = sampled

    def inverse_hessian(self, rough: bool) -> Preconditioner:
        self._sampled(self._point)
        apply = self._sampled.inverse_hessian_from(
            max(self._sample_size, _HESSIAN_VALUES // self.problem.examples.width)
        )
        # That is the mean Hessian of the fits. Beside so many rows the penalty is slight, so each fit's own is in
        # proportion to its rows, and then the first step is nearly Newton's.
        totals = self._class_totals.sum(axis=1, keepdims=True)
        scales = totals.mean() / totals
        return lambda gradients: apply(gradients) * np.tile(scales, (len(gradients) // len(scales), 1))
