"""Logistic regression with scikit-learn's objective, for many training sets in the same passes.

L-BFGS starts each step from the inverse Hessian of a sample of rows. Activations are strongly
correlated, so this takes a tenth of the passes that plain L-BFGS needs.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from actdb.probes.linalg import Scatter
from actdb.probes.problem import Linear, Problem, Training

_TOLERANCE = 1e-7  # the estimated distance to the optimum, as a share of the objective
_ROUNDING = 1e-7
_HISTORY = 20
_MOST_SQUARE_WIDTH = 6144


class Logistic:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def fit(self, trainings: list[Training], penalties: list[float]) -> list[list[Linear]]:
        models, point = [], None
        for C in penalties:
            objective = _Objective(self._problem, trainings, C)
            point, converged = _minimise(objective, objective.start() if point is None else point)
            models.append(
                [self._problem.linear(p[:, :-1], p[:, -1], bool(ok)) for p, ok in zip(point, converged, strict=True)]
            )
        return [list(by_penalty) for by_penalty in zip(*models, strict=True)]


class _Objective:
    """The weighted loss plus |standardised weights|^2 / 2C, at points [fits, outputs, width + 1]."""

    def __init__(self, problem: Problem, trainings: list[Training], C: float) -> None:
        self.problem, self._features = problem, problem.features
        n_classes = problem.targets.n_classes
        self._n_outputs = 1 if n_classes == 2 else n_classes
        weights = [np.outer([c in t for c in range(problem.n_cells)], problem.class_weights(t)) for t in trainings]
        self._class_totals = problem.tensor((np.stack(weights) * problem.counts).sum(axis=1))
        self._weights = problem.tensor(np.stack(weights).reshape(len(trainings), -1)).float()
        self._penalty = torch.stack([problem.variances(training) for training in trainings])[:, None] / C
        self._strata = torch.as_tensor(problem.strata, device=self._features.device)
        self._curvatures = torch.zeros(len(self._features), device=self._features.device)
        self._random = np.random.default_rng(problem.options.seed)

    def start(self) -> Tensor:
        point = self._penalty.new_zeros(len(self._weights), self._n_outputs, self._features.width + 1)
        priors = self._class_totals.log()
        point[:, :, -1] = priors.diff(dim=1) if self._n_outputs == 1 else priors - priors.mean(1, keepdim=True)
        return point

    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """One pass: each fit's value and gradient."""
        n_fits, n_classes = len(point), self.problem.targets.n_classes
        flat = point.float().flatten(0, 1)
        weights, bias = flat[:, :-1].contiguous(), flat[:, -1:]
        gradient = torch.zeros_like(point)
        gradient[:, :, :-1] = self._penalty * point[:, :, :-1]
        value = (gradient * point).sum((1, 2)) / 2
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
                losses, chances = -logs.gather(1, truth), logs.exp()
                residuals = chances.scatter(1, truth, (-losses).expm1())
                curvatures = (chances * (1 - chances)).sum(1, keepdim=True) / (n_classes - 1)
            # Subnormal numbers make a matrix product many times slower.
            residuals = torch.nn.functional.hardshrink(residuals * row_weights, 1e-20)
            value += (losses * row_weights).sum((1, 2), dtype=torch.float64)
            gradient[:, :, :-1] += (residuals.flatten(0, 1) @ tile).view(n_fits, self._n_outputs, -1)
            gradient[:, :, -1] += residuals.sum(2)
            self._curvatures[place] = (curvatures * row_weights).mean((0, 1))
        return value, gradient

    def total_curvature(self) -> float:
        return float(self._curvatures.sum())

    def inverse_hessian(self, rough: bool) -> Callable[[Tensor], Tensor]:
        """One approximation for all fits and classes, from rows sampled by their curvature at the last point."""
        width = self._features.width
        size = max(4096, 2 * width) if rough else max(8192, min(16 * width, 3 * width + 4096))
        size = size if width <= _MOST_SQUARE_WIDTH else 4096
        curvatures = self._curvatures.cpu().numpy().astype(np.float64) + 1e-30
        floor = curvatures.sum() / size
        for _ in range(4):  # rows above the floor are all taken, which leaves room for more of the others
            floor = max(np.minimum(curvatures, floor).sum() / size, 1e-3 * curvatures.mean())
        rows = np.flatnonzero(self._random.random(len(curvatures)) * floor < curvatures)
        weights = self.problem.tensor(np.maximum(curvatures[rows], floor))
        sample = self._features.take(rows)
        total = weights.sum()
        # About the weighted mean, the intercept and the weights do not interact.
        mean = (weights / total).float() @ sample
        sample.sub_(mean).mul_(weights.sqrt().float()[:, None])
        solve = Scatter.of_rows(sample, self._penalty.mean((0, 1))).solver(1)
        centre = mean.double()

        def apply(gradient: Tensor) -> Tensor:
            flat = gradient.flatten(0, 1)
            step = solve((flat[:, :-1] - flat[:, -1:] * centre).T).T
            return torch.cat([step, flat[:, -1:] / total - step @ centre[:, None]], 1).view_as(gradient)

        return apply


class _History:
    """L-BFGS's recent steps and changes of gradient, for every fit."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, step: Tensor, change: Tensor, accepted: Tensor) -> None:
        curvature = _inner(step, change)
        inverse = torch.where(accepted & (curvature > 0), 1 / curvature, 0)
        self.pairs = [*self.pairs[1 - _HISTORY :], (step, change, inverse)]

    def direction(self, gradient: Tensor, inverse_hessian: Callable[[Tensor], Tensor]) -> Tensor:
        direction, shares = -gradient, []
        for step, change, inverse in reversed(self.pairs):
            shares.append(inverse * _inner(step, direction))
            direction = torch.addcmul(direction, shares[-1], change, value=-1)
        if self.pairs:
            _, change, inverse = self.pairs[-1]
            direction, mapped = inverse_hessian(torch.cat([direction, change])).chunk(2)
            direction = direction * torch.where(inverse > 0, 1 / (inverse * _inner(change, mapped)), 1)
        else:
            direction = inverse_hessian(direction)
        for (step, change, inverse), share in zip(self.pairs, reversed(shares), strict=True):
            direction = torch.addcmul(direction, share - inverse * _inner(change, direction), step)
        return direction


def _inner(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((1, 2), keepdim=True)


def _minimise(objective: _Objective, point: Tensor) -> tuple[Tensor, Tensor]:
    """Every pass tries one step for each fit, so a fit that must shorten its step holds no other back."""
    value, gradient = objective(point)
    value = value[:, None, None]
    inverse_hessian, curvature, age = objective.inverse_hessian(rough=True), objective.total_curvature(), 0
    history, length = _History(), torch.ones_like(value)
    done = torch.zeros_like(value, dtype=torch.bool)
    refresh_after = 4
    for _ in range(objective.problem.options.max_passes):
        direction = history.direction(gradient, inverse_hessian)
        gain = -_inner(gradient, direction)
        done |= (gain <= _TOLERANCE * value) & (length == 1) | (gain <= 100 * _TOLERANCE * value) & (length < 1e-3)
        if done.all():
            break
        step = torch.where(done, 0, length * direction)
        new_value, new_gradient = objective(point + step)
        new_value = new_value[:, None, None]
        accepted = new_value <= value * (1 + _ROUNDING) - 1e-4 * length * gain
        # The minimum of the parabola through what is known.
        shorter = (length * gain / (2 * (new_value - value + length * gain))).nan_to_num(0.1).clamp(0.05, 0.5)
        length = torch.where(accepted, 1, length * shorter)
        if (accepted & ~done).any():
            history.add(step, new_gradient - gradient, accepted)
        point, value = torch.where(accepted, point + step, point), torch.where(accepted, new_value, value)
        gradient = torch.where(accepted, new_gradient, gradient)
        age += 1
        moved = not 0.8 < objective.total_curvature() / max(curvature, 1e-300) < 1.25
        if accepted.all() and age >= refresh_after * (1 if moved else 4):
            inverse_hessian, curvature, age = (
                objective.inverse_hessian(rough=False),
                objective.total_curvature(),
                0,
            )
            history, refresh_after = _History(), refresh_after + refresh_after // 2
    return point, done.flatten()
