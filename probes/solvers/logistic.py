"""Logistic regression with scikit-learn's objective, for many training sets in the same passes.

L-BFGS starts each step from the inverse Hessian of a sample of rows. Activations are strongly
correlated, so this takes a tenth of the passes that plain L-BFGS needs.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import hardshrink, softplus

from actdb._util.arrays import NDArray
from actdb.probes.solvers.lbfgs import Preconditioner, minimise
from actdb.probes.solvers.linalg import ScatterMatrix
from actdb.probes.solvers.native import logistic_sums
from actdb.probes.solvers.problem import CellSet, LinearPredictor, Problem
from actdb.query.scan.tiles import run_on_threads

_NATIVE_DEVICES = ("cpu",)
_VALUES_PER_THREAD = 1 << 23
_NEGLIGIBLE_RESIDUAL = 1e-20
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

    def fit(self, trainings: list[CellSet], penalties: list[float]) -> list[list[LinearPredictor]]:
        """For each training set, a model for each penalty. Each penalty starts from the optimum of the one before."""
        problem = self._problem
        models = []
        point = None
        for C in penalties:
            objective = _Objective(problem, trainings, C)
            point, done = minimise(objective, objective.start() if point is None else point, problem.options.max_passes)
            fits = zip(objective.shaped(point), done.tolist(), strict=True)
            models.append([problem.linear(fit[:, :-1], fit[:, -1], converged) for fit, converged in fits])
        return [list(by_penalty) for by_penalty in zip(*models, strict=True)]


class _Objective:
    """The weighted loss plus |standardised weights|^2 / 2C. A fit has [outputs, width + 1] parameters."""

    def __init__(self, problem: Problem, trainings: list[CellSet], C: float) -> None:
        self.problem, self._features = problem, problem.features
        n_classes = problem.targets.n_classes
        self._n_outputs = 1 if n_classes == 2 else n_classes
        # A row's weight in a fit depends only on its cell and class, and is 0 if the fit holds that cell out.
        weights = [np.outer([c in t for c in range(problem.n_cells)], problem.class_weights(t)) for t in trainings]
        self._class_totals = problem.tensor((np.stack(weights) * problem.counts).sum(axis=1))
        self._weights = problem.tensor(np.stack(weights).reshape(len(trainings), -1)).float()
        self._penalty = torch.stack([problem.variances(training) for training in trainings])[:, None] / C
        padded = torch.nn.functional.pad(self._penalty, (0, 1))  # the intercept has no penalty
        self._flat_penalty = padded.expand(-1, self._n_outputs, -1).flatten(1).cpu().numpy()
        self._strata = torch.as_tensor(problem.strata, device=self._features.device)
        self._curvatures = torch.zeros(len(self._features), device=self._features.device)
        self._random = np.random.default_rng(problem.options.seed)
        n_rows, width = len(self._features), self._features.width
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
        point = self._penalty.new_zeros(len(self._weights), self._n_outputs, self._features.width + 1)
        priors = self._class_totals.log()
        point[:, :, -1] = priors.diff(dim=1) if self._n_outputs == 1 else priors - priors.mean(1, keepdim=True)
        return point.flatten(1).cpu().numpy()

    def __call__(self, point: NDArray) -> tuple[NDArray, NDArray]:
        is_native = self._n_outputs == 1 and self._features.device.type in _NATIVE_DEVICES
        value, gradient = self._native_pass(point) if is_native else self._torch_pass(self.shaped(point).float())
        penalty_gradient = self._flat_penalty * point
        return value + np.vecdot(penalty_gradient, point) / 2, gradient + penalty_gradient

    def _native_pass(self, point: NDArray) -> tuple[NDArray, NDArray]:
        features = self._features
        arguments = self._weights.numpy(), point.astype(np.float32)

        def add_up(span: tuple[int, int]) -> tuple[NDArray, NDArray]:
            value, gradient = np.zeros(len(point)), np.zeros_like(point)
            for place, tile in features.host_tiles(*span):
                found = logistic_sums(tile, self.problem.strata[place], *arguments, self._curvatures.numpy()[place])
                value, gradient = value + found[0], gradient + found[1]
            return value, gradient

        n_threads = min(torch.get_num_threads(), len(features) * point.size // _VALUES_PER_THREAD)
        if n_threads < 2:
            return add_up((0, len(features)))
        spans = list(pairwise(np.linspace(0, len(features), n_threads + 1).astype(int).tolist()))
        sums: dict[tuple[int, int], tuple[NDArray, NDArray]] = {}
        run_on_threads(spans, n_threads, lambda thread, span: sums.update({span: add_up(span)}))
        # Adding in the spans' order, and not as threads finish, keeps the result the same from run to run.
        values, gradients = zip(*(sums[span] for span in spans), strict=True)
        return np.sum(values, axis=0), np.sum(gradients, axis=0)

    def _torch_pass(self, point: Tensor) -> tuple[NDArray, NDArray]:
        n_fits, n_classes = len(point), self.problem.targets.n_classes
        weights, bias = point.flatten(0, 1)[:, :-1].contiguous(), point.flatten(0, 1)[:, -1:]
        gradient = torch.zeros_like(point, dtype=torch.float64)
        value = gradient.new_zeros(n_fits)
        for place, tile in self._features.tiles():
            strata = self._strata[place]
            row_weights, classes = self._weights[:, None, strata], strata % n_classes
            scores = torch.addmm(bias, weights, tile.T).view(n_fits, self._n_outputs, -1)
            if self._n_outputs == 1:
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
            gradient[:, :, :-1] += (residuals.flatten(0, 1) @ tile).view(n_fits, self._n_outputs, -1)
            gradient[:, :, -1] += residuals.sum(2)
            self._curvatures[place] = (curvatures * row_weights).mean((0, 1))
        return value.cpu().numpy(), gradient.flatten(1).cpu().numpy()

    def total_curvature(self) -> float:
        return float(self._curvatures.sum())

    def inverse_hessian(self, rough: bool) -> Preconditioner:
        """One approximation for all fits and classes, from rows sampled by their curvature at the last point."""
        size = self._sample_size // 2 if rough and self._features.width <= _MOST_ROUGH_WIDTH else self._sample_size
        curvatures = self._curvatures.cpu().numpy().astype(np.float64) + 1e-30
        # A row is taken with the chance curvature / floor, and then stands for `floor` of curvature. Rows above
        # the floor are all taken, which leaves room for more of the others: a few rounds lower it to fill the sample.
        floor = curvatures.sum() / size
        for _ in range(4):
            floor = max(np.minimum(curvatures, floor).sum() / size, 1e-3 * curvatures.mean())
        rows = np.flatnonzero(self._random.random(len(curvatures)) * floor < curvatures)
        weights = self.problem.tensor(np.maximum(curvatures[rows], floor))
        sample = self._features.take(rows)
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
