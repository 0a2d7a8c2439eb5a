"""Stratified, grouped folds, and choosing a penalty without the held-out rows.

A unit is what a split may not part: a prompt, or a value of `group`. Messages call it a group, after that option.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import clone, is_classifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, first_line, format_bytes, listing
from actdb._util.spelling import option
from actdb.probes.solvers.closed_form import ClosedForm
from actdb.probes.solvers.features import Features
from actdb.probes.solvers.logistic import Logistic
from actdb.probes.solvers.problem import CellSet, LinearPredictor, Predictor, Problem, Targets, linear_scores

_SCORES_AT_ONCE = 1 << 23
# Choosing a penalty needs two or more cells inside every training set, which 0 or 2 folds would not give.
_TUNING_CELLS = {0: 5, 2: 4}
_COPIES_IN_SKLEARN = 4  # room to leave for copies of the rows, which the scaler and the estimator both make


class TooFewRows(Error):
    """These rows cannot support a probe, though other rows of the same call may."""


@dataclass(frozen=True)
class Split:
    """Units (prompts, or the user's groups) dealt into cells. Fold f holds out the cells c with c % folds == f."""

    units: NDArray  # sorted
    cell_of_unit: NDArray
    n_cells: int
    folds: int

    @classmethod
    def deal(cls, units: NDArray, unit_of_row: NDArray, targets: Targets, folds: int, seed: int, tuning: bool) -> Self:
        """`tuning` says that a penalty is to be chosen, by cross-validation inside each training set."""
        n_cells = _TUNING_CELLS.get(folds, folds) if tuning else max(folds, 1)
        if len(units) < n_cells:
            raise TooFewRows(
                f"There are {len(units)} groups (distinct prompts, by default) for {n_cells} folds. Use fewer folds or "
                "more rows."
            )
        # A unit is stratified by the rarest class among its rows.
        rarity = np.argsort(np.argsort(np.bincount(targets.codes), kind="stable"))
        strata = np.full(len(units), len(rarity), np.int16)
        np.minimum.at(strata, unit_of_row, rarity.astype(np.int16)[targets.codes])
        shuffled = np.random.default_rng(seed).permutation(len(units))
        cell_of_unit = np.empty(len(units), np.int32)
        # Dealing in turn, a stratum after another, gives every cell its share of each.
        cell_of_unit[shuffled[np.argsort(strata[shuffled], kind="stable")]] = np.arange(len(units)) % n_cells
        return cls(units, cell_of_unit, n_cells, folds)

    @property
    def everything(self) -> CellSet:
        return frozenset(range(self.n_cells))

    @property
    def trainings(self) -> list[CellSet]:
        return [frozenset(c for c in range(self.n_cells) if c % self.folds != fold) for fold in range(self.folds)]

    def fold_of(self, units: NDArray) -> NDArray:
        """The fold that holds each unit out, or `folds` for a unit that no training set has."""
        places = self.units.searchsorted(units).clip(max=len(self.units) - 1)
        return np.where(self.units[places] == units, self.cell_of_unit[places] % max(self.folds, 1), self.folds)


@dataclass(frozen=True)
class UserEstimator:
    """A user's own scikit-learn estimator, fitted."""

    estimator: Any
    classes: NDArray | None
    converged: bool = True

    def predict(self, features: Features, rows: NDArray) -> tuple[NDArray, NDArray]:
        x = features.raw(rows)
        with _reporting_refusals(self.estimator):
            predicted = self.estimator.predict(x)
        if self.classes is None:
            return predicted, predicted[:, None]
        codes = self.classes.searchsorted(predicted)
        if hasattr(self.estimator, "predict_proba"):
            scores = self.estimator.predict_proba(x)
        elif hasattr(self.estimator, "decision_function"):
            scores = self.estimator.decision_function(x)
        else:
            scores = np.eye(len(self.classes))[codes]
        scores = scores.reshape(len(x), -1)
        return codes, scores[:, -1:] if len(self.classes) == 2 else scores


def fit(problem: Problem, trainings: list[CellSet]) -> list[tuple[Predictor, float]]:
    """A model for each training set, with the penalty that those rows alone chose."""
    options = problem.options
    # To choose a penalty, each training set leaves out each of its cells in turn.
    inner = sorted({t - {cell} for t in trainings for cell in t}, key=sorted) if len(options.penalties) > 1 else []
    for training in (*trainings, *inner):
        _check_classes(problem, training)
    if not isinstance(options.kind, str):
        return [(_fit_user_estimator(problem, training), 0.0) for training in trainings]
    solver = Logistic(problem) if options.kind == "logistic" else ClosedForm(problem)
    chosen: dict[float, list[CellSet]] = defaultdict(list)
    candidates = dict(zip(inner, solver.fit(inner, options.penalties), strict=True)) if inner else {}
    for training in trainings:
        best = 0
        if inner:  # a tie goes to the first penalty, which is the strongest
            best = int(np.argmax(sum(_scores(problem, candidates[training - {cell}], cell) for cell in training)))
        chosen[options.penalties[best]].append(training)
    models: dict[CellSet, tuple[Predictor, float]] = {}
    for penalty, sets in chosen.items():
        models |= {t: (fitted, penalty) for t, (fitted,) in zip(sets, solver.fit(sets, [penalty]), strict=True)}
    return [models[training] for training in trainings]


def _check_classes(problem: Problem, training: CellSet) -> None:
    counts, classes = problem.class_counts(training), problem.targets.classes
    if not counts.all():
        lacking = "rows" if classes is None else f"row of class {classes.tolist()[counts.argmin()]!r}"
        raise TooFewRows(
            f"A training fold has no {lacking}: too few groups (distinct prompts, by default) hold it. The "
            f"classes: {listing(() if classes is None else classes.tolist(), 8)}. Mend or leave out that one, or add "
            f"rows. For numbers, use {option('kind', 'ridge')} with {option('task', 'regression')}."
        )


def _scores(problem: Problem, models: list[LinearPredictor], cell: int) -> NDArray:
    """Each model's accuracy on a cell, weighted like its training, or its negated mean squared error."""
    held_out = np.flatnonzero(problem.cells == cell)
    weights = problem.class_weights(frozenset(range(problem.n_cells)))
    totals = np.zeros(len(models))
    step = max(1, _SCORES_AT_ONCE // (len(models) * len(models[0].bias)))
    for start in range(0, len(held_out), step):
        rows = held_out[start : start + step]
        truth, scores = problem.targets[rows], linear_scores(models, problem.features, rows)
        for i, model in enumerate(models):
            predicted, _ = model.decide(scores[:, i])
            gains = predicted == truth.values if model.is_classifier else -((predicted - truth.values) ** 2)
            totals[i] += (weights[truth.codes] * gains).sum() / len(held_out)
    return totals


def _fit_user_estimator(problem: Problem, training: CellSet) -> UserEstimator:
    features, targets, kind = problem.features, problem.targets, problem.options.kind
    n_bytes = torch.float32.itemsize * len(features) * features.width
    if n_bytes > features.memory // _COPIES_IN_SKLEARN:
        raise Error(
            f"{type(kind).__name__} needs its {format_bytes(n_bytes)} of rows in memory, a few times over. "
            "Raise the memory budget, select fewer rows, or use a built-in kind, which streams."
        )
    if is_classifier(kind) != (targets.classes is not None):
        raise Error(f"{type(kind).__name__} does not suit this task. Leave {option('task')} at 'auto'.")
    rows = problem.rows(training)
    estimator = make_pipeline(StandardScaler(), clone(kind)) if problem.options.standardize else clone(kind)
    y = targets.values[rows] if targets.classes is None else targets.classes[targets.values[rows]]
    with _reporting_refusals(kind):
        return UserEstimator(estimator.fit(features.raw(rows), y), targets.classes)


@contextmanager
def _reporting_refusals(estimator: Any) -> Iterator[None]:
    """Report a ValueError as the estimator's refusal, and not as a fault of ours."""
    try:
        yield
    except ValueError as error:
        raise Error(f"{type(estimator).__name__} refused these rows: {first_line(error)}") from error
