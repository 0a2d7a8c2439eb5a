"""Fitting one group's probe and its folds, and scoring each row with a model that never saw its unit."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from actdb._util.arrays import NDArray
from actdb.probes.folds import Split, fit
from actdb.probes.labels import LabelledRows
from actdb.probes.metrics import Predictions
from actdb.probes.options import ProbeOptions
from actdb.probes.solvers.features import Features
from actdb.probes.solvers.problem import Predictor, Problem, Targets


@dataclass(frozen=True)
class FoldModels:
    split: Split
    models: list[Predictor]  # one for each fold, then the one from all rows
    penalty: float  # that the model from all rows chose
    classes: NDArray | None
    n_rows: int

    @classmethod
    def on(cls, problem: Problem, split: Split, *, final: bool = True) -> Self:
        """With `final`, a model is fitted on all rows too."""
        fits = fit(problem, [*split.trainings, split.everything] if final else split.trainings)
        return cls(split, [model for model, _ in fits], fits[-1][1], problem.targets.classes, len(problem.features))

    def predict(self, features: Features, truth: Targets, labelled: LabelledRows) -> Predictions:
        folds = self.split.fold_of(labelled.units)[labelled.unit_of_row]
        predicted = np.empty(len(folds), np.float64 if truth.classes is None else np.int16)
        scores = np.empty((len(folds), truth.n_classes if truth.n_classes > 2 else 1), np.float32)
        for fold in np.flatnonzero(np.bincount(folds)):
            rows = np.flatnonzero(folds == fold)
            predicted[rows], scores[rows] = self.models[fold].predict(features, rows)
        cross_validated = bool((folds < self.split.folds).any())
        return Predictions(truth, predicted, scores, folds, labelled.unit_of_row, cross_validated)


def make_problem(
    features: Features, targets: Targets, labelled: LabelledRows, options: ProbeOptions
) -> tuple[Problem, Split]:
    """Deal the rows into cells, for the solvers."""
    tuning = len(options.penalties) > 1
    split = Split.deal(labelled.units, labelled.unit_of_row, targets, options.folds, options.seed, tuning)
    return Problem(features, targets, split.cell_of_unit[labelled.unit_of_row], split.n_cells, options), split
