"""Fitting one group's probe and its folds, and scoring rows with a model that never saw their unit."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from actdb._util.arrays import NDArray
from actdb.probes.folds import Split, fit
from actdb.probes.metrics import Predictions
from actdb.probes.options import ProbeOptions
from actdb.probes.samples import Sample
from actdb.probes.solvers.features import Features
from actdb.probes.solvers.problem import Problem, Scorer, Targets


@dataclass(frozen=True)
class Fitted:
    split: Split
    models: list[Scorer]  # one for each fold, then the one from all rows
    penalty: float  # of the last
    classes: NDArray | None
    n_rows: int

    @classmethod
    def on(cls, problem: Problem, split: Split, *, final: bool = True) -> Self:
        fits = fit(problem, [*split.trainings, *[split.everything] * final])
        return cls(split, [model for model, _ in fits], fits[-1][1], problem.targets.classes, len(problem.features))

    def predict(self, features: Features, truth: Targets, sample: Sample) -> Predictions:
        folds = self.split.fold_of(sample.units)[sample.unit_of_row]
        predicted = np.empty(len(folds), np.float64 if truth.classes is None else np.int16)
        scores = np.empty((len(folds), truth.n_classes if truth.n_classes > 2 else 1), np.float32)
        for fold in np.flatnonzero(np.bincount(folds)):
            rows = np.flatnonzero(folds == fold)
            predicted[rows], scores[rows] = self.models[fold].predict(features, rows)
        return Predictions(truth, predicted, scores, folds, sample.unit_of_row, bool((folds < self.split.folds).any()))


def pose(features: Features, targets: Targets, sample: Sample, options: ProbeOptions) -> tuple[Problem, Split]:
    tuning = len(options.penalties) > 1
    split = Split.deal(sample.units, sample.unit_of_row, targets, options.folds, options.seed, tuning)
    return Problem(features, targets, split.cell_of_unit[sample.unit_of_row], split.n_cells, options), split
