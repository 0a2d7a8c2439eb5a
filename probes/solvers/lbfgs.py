"""Preconditioned L-BFGS for many fits at once. Points are [fits, parameters].

Every pass tries one step for each fit, so a fit that must shorten its step holds no other back.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from actdb._util.arrays import NDArray
from actdb.probes.solvers.native import sweep

_TOLERANCE = 1e-7  # twice the estimated distance to the optimum, as a share of the objective
_ROUNDING = 1e-7
_HISTORY = 20
Preconditioner = Callable[[NDArray], NDArray]


class Objective(Protocol):
    passes_per_hessian: int  # how many passes a new preconditioner is worth

    def __call__(self, point: NDArray) -> tuple[NDArray, NDArray]:
        """Each fit's value and gradient."""

    def total_curvature(self) -> float:
        """At the last point. While it holds still, the preconditioner stays good."""

    def inverse_hessian(self, rough: bool) -> Preconditioner:
        """An approximation at the last point."""


def minimise(objective: Objective, point: NDArray, max_passes: int) -> tuple[NDArray, NDArray]:
    """The last point, and which fits reached their optimum."""
    value, gradient = objective(point)
    history, curvature = _History(point, objective.inverse_hessian(rough=True)), objective.total_curvature()
    length, done = np.ones_like(value), np.zeros(len(value), bool)
    age, refresh_after = 0, objective.passes_per_hessian
    for _ in range(max_passes):
        direction = history.direction(gradient)
        gain = -np.vecdot(gradient, direction)
        # Near the optimum, rounding can defeat every step.
        done |= np.where(length < 1e-3, gain <= 100 * _TOLERANCE * value, (gain <= _TOLERANCE * value) & (length == 1))
        if done.all():
            break
        step = np.where(done, 0, length)[:, None] * direction
        new_value, new_gradient = objective(point + step)
        accepted = ~done & (new_value <= value * (1 + _ROUNDING) - 1e-4 * length * gain)
        with np.errstate(all="ignore"):  # the minimum of the parabola through what is known
            shorter = np.nan_to_num(length * gain / (2 * (new_value - value + length * gain))).clip(0.05, 0.5)
        length = np.where(accepted, 1, length * shorter)
        if accepted.any():
            history.add(step, new_gradient - gradient, accepted)
        point, gradient = (
            np.where(accepted[:, None], *pair) for pair in ((point + step, point), (new_gradient, gradient))
        )
        value, age = np.where(accepted, new_value, value), age + 1
        moved = not 0.7 < objective.total_curvature() / max(curvature, 1e-300) < 1.4
        if (accepted | done).all() and age >= refresh_after * (1 if moved else 4):
            history, curvature = _History(point, objective.inverse_hessian(rough=False)), objective.total_curvature()
            age, refresh_after = 0, refresh_after + refresh_after // 2
    return point, done


class _History:
    """Recent steps and changes of gradient, in a ring. A fit that did not move has a scale of 0 in that slot."""

    def __init__(self, like: NDArray, preconditioner: Preconditioner) -> None:
        self._preconditioner, self._n_added = preconditioner, 0
        self._steps, self._changes = np.empty((2, _HISTORY, *like.shape))
        self._scales = np.zeros((_HISTORY, len(like)))

    def add(self, step: NDArray, change: NDArray, accepted: NDArray) -> None:
        slot, curvature = self._n_added % _HISTORY, np.vecdot(step, change)
        usable = accepted & (curvature > 1e-300)
        self._steps[slot], self._changes[slot] = step, np.where(usable[:, None], change, 0)
        self._scales[slot] = usable / np.where(usable, curvature, 1)
        self._n_added += 1

    def direction(self, gradient: NDArray) -> NDArray:
        direction, shares = -gradient, np.zeros_like(self._scales)
        slots = np.arange(max(0, self._n_added - _HISTORY), self._n_added) % _HISTORY
        if not len(slots):
            return self._preconditioner(direction)
        sweep(direction, self._changes, self._steps, self._scales, shares, slots[::-1].copy())
        change = self._changes[slots[-1]]
        direction, mapped = np.split(self._preconditioner(np.vstack([direction, change])), 2)
        stretch = self._scales[slots[-1]] * np.vecdot(change, mapped)
        direction = direction / np.where(stretch > 0, stretch, 1)[:, None]
        sweep(direction, self._steps, self._changes, self._scales, shares, slots)
        return direction
