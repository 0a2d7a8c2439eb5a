"""Preconditioned L-BFGS for many fits at once. Points are [fits, parameters].

Every pass tries one step for each fit, so a fit that must shorten its step holds no other back.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from actdb._util.arrays import NDArray
from actdb.probes.solvers.native import recursion_loop

_TOLERANCE = 1e-7  # twice the estimated distance to the optimum, as a share of the objective
_ROUNDING = 1e-7  # of the objective, whose terms are float32
_HISTORY = 20
_ARMIJO = 1e-4  # a step must give this share of the fall that its slope promises
_SHRINK_RANGE = (0.05, 0.5)  # a refused step is shortened by a factor between these
# Near the optimum, rounding can defeat every step. A fit whose steps have shrunk this far is held to less.
_STALLED_LENGTH = 1e-3
_STALLED_TOLERANCE = 100 * _TOLERANCE
# While the total curvature stays within these factors, a preconditioner is kept several times as long.
_STEADY_CURVATURE = (0.7, 1.4)
_STEADY_PATIENCE = 4
_TINY = 1e-300
Preconditioner = Callable[[NDArray], NDArray]


class Objective(Protocol):
    passes_per_hessian: int  # how many passes a new preconditioner is worth

    def __call__(self, point: NDArray) -> tuple[NDArray, NDArray]:
        """Each fit's value and gradient."""

    def total_curvature(self) -> float:
        """The sum of the rows' curvatures at the last point. While it holds still, the preconditioner stays good."""

    def inverse_hessian(self, rough: bool) -> Preconditioner:
        """An approximation at the last point. A `rough` one may be cheaper, since it will soon be replaced."""


def minimise(objective: Objective, point: NDArray, max_passes: int) -> tuple[NDArray, NDArray]:
    """The last point, and which fits reached their optimum."""
    value, gradient = objective(point)
    history = _History(point, objective.inverse_hessian(rough=True))
    curvature = objective.total_curvature()
    length = np.ones_like(value)  # of each fit's next step, as a share of a full one
    done = np.zeros(len(value), bool)
    age, refresh_after = 0, objective.passes_per_hessian  # of the preconditioner, in passes
    for _ in range(max_passes):
        direction = history.direction(gradient)
        gain = -np.vecdot(gradient, direction)  # the fall that the slope promises for a full step
        converged = (gain <= _TOLERANCE * value) & (length == 1)
        done |= np.where(length < _STALLED_LENGTH, gain <= _STALLED_TOLERANCE * value, converged)
        if done.all():
            break
        step = np.where(done, 0, length)[:, None] * direction
        new_value, new_gradient = objective(point + step)
        accepted = ~done & (new_value <= value * (1 + _ROUNDING) - _ARMIJO * length * gain)
        # A refused step is cut to the minimum of the parabola through the two values and the slope.
        with np.errstate(all="ignore"):
            shorter = np.nan_to_num(length * gain / (2 * (new_value - value + length * gain))).clip(*_SHRINK_RANGE)
        length = np.where(accepted, 1, length * shorter)
        if accepted.any():
            history.add(step, new_gradient - gradient, accepted)
        point = np.where(accepted[:, None], point + step, point)
        gradient = np.where(accepted[:, None], new_gradient, gradient)
        value = np.where(accepted, new_value, value)
        age += 1
        is_steady = _STEADY_CURVATURE[0] < objective.total_curvature() / max(curvature, _TINY) < _STEADY_CURVATURE[1]
        lifetime = refresh_after * _STEADY_PATIENCE if is_steady else refresh_after
        # The objective knows only its last point, so that must be where every fit now is.
        if (accepted | done).all() and age >= lifetime:
            history = _History(point, objective.inverse_hessian(rough=False))
            curvature = objective.total_curvature()
            age = 0
            refresh_after += refresh_after // 2
    return point, done


class _History:
    """Recent steps and changes of gradient, in a ring. A fit that did not move has a scale of 0 in that slot."""

    def __init__(self, like: NDArray, preconditioner: Preconditioner) -> None:
        self._preconditioner, self._n_added = preconditioner, 0
        self._steps, self._changes = np.empty((2, _HISTORY, *like.shape))
        self._scales = np.zeros((_HISTORY, len(like)))

    def add(self, step: NDArray, change: NDArray, accepted: NDArray) -> None:
        slot, curvature = self._n_added % _HISTORY, np.vecdot(step, change)
        usable = accepted & (curvature > _TINY)
        self._steps[slot], self._changes[slot] = step, np.where(usable[:, None], change, 0)
        self._scales[slot] = np.divide(1, curvature, out=np.zeros_like(curvature), where=usable)
        self._n_added += 1

    def direction(self, gradient: NDArray) -> NDArray:
        """The two-loop recursion, with the preconditioner between the loops."""
        direction, shares = -gradient, np.zeros_like(self._scales)
        slots = np.arange(max(0, self._n_added - _HISTORY), self._n_added) % _HISTORY
        if not len(slots):
            return self._preconditioner(direction)
        recursion_loop(direction, self._changes, self._steps, self._scales, shares, slots[::-1].copy())
        # The preconditioner is rescaled to agree with the curvature along the last step. One call maps both vectors.
        change = self._changes[slots[-1]]
        direction, mapped = np.split(self._preconditioner(np.vstack([direction, change])), 2)
        stretch = self._scales[slots[-1]] * np.vecdot(change, mapped)
        direction = direction / np.where(stretch > 0, stretch, 1)[:, None]
        recursion_loop(direction, self._steps, self._changes, self._scales, shares, slots)
        return direction
