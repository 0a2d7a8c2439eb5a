"""Stratified, grouped folds, and choosing a penalty without the held-out rows.

A unit is what a split may not part: a prompt, or a value of `group`. Messages call it a group, after that option.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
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
from actdb.probes.solvers.descent import Descent
from actdb.probes.solvers.examples import Examples, Piece, codes_of
from actdb.probes.solvers.logistic import Logistic
from actdb.probes.solvers.problem import CellSet, LinearPredictor, Predictor, Problem, TooFewRows, linear_scores

_SCORES_AT_ONCE = 1 << 23
# Choosing a penalty needs two or more cells inside every training set, which 0 or 2 folds would not give.
_TUNING_CELLS = {0: 5, 2: 4}
_SKLEARN_SEEDS = 1 << 32
_COPIES_IN_SKLEARN = 4  # room to leave for copies of the rows, which the scaler and the estimator both make


@dataclass(frozen=True)
class Split:
    """Units (prompts, or the user's groups) dealt into cells. Fold f holds out the cells c with c % folds == f."""

    units: NDArray  # sorted
    cell_of_unit: NDArray
    n_cells: int
    folds: int

    @classmethod
    def deal(cls, units: NDArray, strata: NDArray, folds: int, seed: int, tuning: bool) -> Self:
        """`strata` has one for each unit. `tuning` says that a penalty is to be chosen inside each training set."""
        n_cells = _TUNING_CELLS.get(folds, folds) if tuning else max(folds, 1)
        if len(units) < n_cells:
            raise TooFewRows(
                f"There are {len(units)} groups (distinct prompts, by default) for {n_cells} folds. Use fewer folds or "
                "more rows."
            )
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


def rarest_classes(examples: Examples) -> NDArray:
    """What units are stratified by: the rarest class among each one's rows, as its place in order of size."""
    sizes = np.zeros(examples.n_classes, np.int64)
    for stretches in examples.rows:
        np.add.at(sizes, codes_of(stretches, len(sizes)), stretches.lengths)
    rarity = np.argsort(np.argsort(sizes, kind="stable")).astype(np.int16)
    strata = np.full(examples.n_units, len(sizes), np.int16)
    for stretches in examples.rows:
        np.minimum.at(strata, stretches["unit"], rarity[codes_of(stretches, len(sizes))])
    return strata


@dataclass(frozen=True)
class UserEstimator:
    """A user's own scikit-learn estimator, fitted."""

    estimator: Any
    classes: NDArray | None
    converged: bool = True

    def predict(self, piece: Piece, rows: NDArray) -> tuple[NDArray, NDArray]:
        x = piece.features.raw(rows)
        with _reporting_refusals(self.estimator):
            predicted = self.estimator.predict(x)
        if self.classes is None:
            return predicted, predicted[:, None]
        # The estimator sorts the classes. Ours are in another order if the positive one sorts first.
        order = self.classes.argsort()
        places = self.classes[order].searchsorted(predicted)
        if hasattr(self.estimator, "predict_proba"):
            scores = self.estimator.predict_proba(x)
        elif hasattr(self.estimator, "decision_function"):
            scores = self.estimator.decision_function(x).reshape(len(x), -1)
            scores = np.hstack([-scores, scores]) if scores.shape[1] == 1 else scores
        else:
            scores = np.eye(len(self.classes))[places]
        return order[places], scores[:, order[1:]] if len(self.classes) == 2 else scores


def fit(problem: Problem, trainings: list[CellSet]) -> list[tuple[Predictor, float]]:
    """A model for each training set, with the penalty that those rows alone chose."""
    options = problem.options
    # To choose a penalty, each training set leaves out each of its cells in turn.
    is_tuned = len(options.penalties) > 1 and not options.descends
    inner = sorted({t - {cell} for t in trainings for cell in t}, key=sorted) if is_tuned else []
    for training in (*trainings, *inner):
        _check_classes(problem, training)
    if not isinstance(options.kind, str):
        return [(_fit_user_estimator(problem, training), 0.0) for training in trainings]
    if options.descends:
        return list(Descent(problem, trainings).fit())
    solver = Logistic(problem) if options.kind == "logistic" else ClosedForm(problem)
    chosen: dict[float, list[CellSet]] = defaultdict(list)
    best = [0] * len(trainings)
    if inner:  # a tie goes to the first penalty, which is the strongest
        candidates = dict(zip(inner, solver.fit(inner, options.penalties), strict=True))
        best = _inner_scores(problem, candidates, trainings).argmax(axis=1).tolist()
    for training, place in zip(trainings, best, strict=True):
        chosen[options.penalties[place]].append(training)
    models: dict[CellSet, tuple[Predictor, float]] = {}
    for penalty, sets in chosen.items():
        models |= {t: (fitted, penalty) for t, (fitted,) in zip(sets, solver.fit(sets, [penalty]), strict=True)}
    return [models[training] for training in trainings]


def _check_classes(problem: Problem, training: CellSet) -> None:
    counts, classes = problem.class_counts(training), problem.examples.classes
    if not counts.all():
        lacking = "rows" if classes is None else f"row of class {classes.tolist()[counts.argmin()]!r}"
        raise TooFewRows(
            f"A training fold has no {lacking}: too few groups (distinct prompts, by default) hold it. The "
            f"classes: {listing(() if classes is None else classes.tolist(), 8)}. Mend or leave out that one, or add "
            f"rows. For numbers, use {option('kind', 'ridge')} with {option('task', 'regression')}."
        )


def _inner_scores(
    problem: Problem, candidates: dict[CellSet, list[LinearPredictor]], trainings: list[CellSet]
) -> NDArray:
    """[trainings, penalties]: the sum of the scores on each cell, of the models that were fitted without it.

    A score is accuracy, weighted like the training, or the negated mean squared error.
    """
    by_cell = [[i for i, training in enumerate(trainings) if cell in training] for cell in range(problem.n_cells)]
    models = [[model for i in own for model in candidates[trainings[i] - {cell}]] for cell, own in enumerate(by_cell)]
    weights = problem.class_weights(frozenset(range(problem.n_cells))) if problem.options.class_weight else None
    gains = [np.zeros(len(own)) for own in models]
    for found in problem.each(partial(_gains, models, weights), threads=False):
        gains = [total + more for total, more in zip(gains, found, strict=True)]
    scores = np.zeros((len(trainings), len(problem.options.penalties)))
    for own, total, n_rows in zip(by_cell, gains, problem.counts.sum(axis=1), strict=True):
        scores[own] += total.reshape(len(own), scores.shape[1]) / max(n_rows, 1)
    return scores


def _gains(models_by_cell: list[list[LinearPredictor]], weights: NDArray | None, piece: Piece) -> list[NDArray]:
    """For each cell's models, their right predictions on its rows, or their negated squared errors."""
    totals = [np.zeros(len(models)) for models in models_by_cell]
    for cell, models in enumerate(models_by_cell):
        if not models:
            continue
        held_out = np.flatnonzero(piece.cells == cell)
        step = max(1, _SCORES_AT_ONCE // (len(models) * len(models[0].bias)))
        for start in range(0, len(held_out), step):
            rows = held_out[start : start + step]
            truth, scores = piece.targets[rows], linear_scores(models, piece.features, rows)
            for i, model in enumerate(models):
                predicted, _ = model.decide(scores[:, i])
                gains = predicted == truth if model.is_classifier else -((predicted - truth) ** 2)
                totals[cell][i] += (gains if weights is None else weights[truth] * gains).sum()
    return totals


def _fit_user_estimator(problem: Problem, training: CellSet) -> UserEstimator:
    examples, classes, kind = problem.examples, problem.examples.classes, problem.options.kind
    n_bytes = torch.float32.itemsize * len(examples) * examples.width
    if n_bytes > examples.memory // _COPIES_IN_SKLEARN:
        raise Error(
            f"{type(kind).__name__} needs its {format_bytes(n_bytes)} of rows in memory, a few times over. "
            "Raise the memory budget, select fewer rows, or use a built-in kind, which streams."
        )
    if is_classifier(kind) != (classes is not None):
        raise Error(f"{type(kind).__name__} does not suit this task. Leave {option('task')} at 'auto'.")
    whole = problem.whole()
    rows = np.flatnonzero(np.isin(whole.cells, list(training)))
    estimator = make_pipeline(StandardScaler(), clone(kind)) if problem.options.standardize else clone(kind)
    unseeded = [
        name for name, value in estimator.get_params().items() if name.endswith("random_state") and value is None
    ]
    estimator.set_params(**dict.fromkeys(unseeded, problem.options.seed % _SKLEARN_SEEDS))
    y = whole.targets[rows] if classes is None else classes[whole.targets[rows]]
    with _reporting_refusals(kind):
        return UserEstimator(estimator.fit(whole.features.raw(rows), y), classes)


@contextmanager
def _reporting_refusals(estimator: Any) -> Iterator[None]:
    """Report a ValueError as the estimator's refusal, and not as a fault of ours."""
    try:
        yield
    except ValueError as error:
        raise Error(f"{type(estimator).__name__} refused these rows: {first_line(error)}") from error
