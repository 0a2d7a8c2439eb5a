"""Fitting one group's probe and its folds, and scoring each row with a model that never saw its unit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from actdb._util.arrays import NDArray
from actdb.probes.folds import Split, fit, rarest_classes
from actdb.probes.metrics import Predictions, Scored
from actdb.probes.options import FitOptions
from actdb.probes.ranks import Levels
from actdb.probes.solvers.examples import DealtRows, Examples, Piece
from actdb.probes.solvers.problem import LinearPredictor, Predictor, Problem, single_scores
from actdb.probes.tables import Estimate

_MOST_EXACT_SCORES = 5_000_000  # up to this many are kept and ranked exactly. More are counted by level
_SAMPLE_ROWS = 1 << 19  # whose scores give those levels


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
        return cls(split, [model for model, _ in fits], fits[-1][1], problem.examples.classes, len(problem.examples))

    def predict(self, examples: Examples, units: NDArray) -> "HeldOut":
        """`units` has the hash of each unit of the examples."""
        folds = self.split.fold_of(units)
        dealt = DealtRows(examples, folds, int(folds.max()) + 1)
        return HeldOut(dealt, self.models, bool((folds < self.split.folds).any()))


def make_problem(examples: Examples, units: NDArray, folds: int, options: FitOptions) -> tuple[Problem, Split]:
    """Deal the rows into cells, for the solvers."""
    split = Split.deal(units, rarest_classes(examples), folds, options.seed, tuning=len(options.penalties) > 1)
    return Problem(examples, split.cell_of_unit, split.n_cells, options), split


@dataclass(frozen=True)
class HeldOut:
    """Rows whose cell is the number of the model that scores them."""

    rows: DealtRows
    models: list[Predictor]
    cross_validated: bool

    def main_score(self) -> Estimate | None:
        """Accuracy, or R2."""
        examples = self.rows.examples
        predictions = Predictions(partial(self._pass, self.rows), examples.n_units, self.cross_validated)
        if examples.classes is None:
            return predictions.r2(examples.mean_target)
        return predictions.accuracy(examples.n_classes)

    def scored(self) -> Iterator[Scored]:
        return self._pass(self.rows, _itself)

    def ranked(self, fpr: float) -> tuple[Predictions, Levels]:
        """A classifier's predictions, and the levels at which to count their scores."""
        examples, n_folds = self.rows.examples, self.rows.n_cells
        is_exact = len(examples) * self._n_columns <= _MOST_EXACT_SCORES
        rows = self.rows if is_exact else self.rows.sample(min(_SAMPLE_ROWS, _MOST_EXACT_SCORES // self._n_columns))
        kept: list[Scored] = list(self._pass(rows, _itself))
        scores, folds, codes = (
            np.concatenate([getattr(scored, name) for scored in kept]) for name in ("scores", "folds", "truth")
        )
        if is_exact:
            levels = Levels.exact(scores, folds, n_folds)
            predictions = Predictions(lambda work: map(work, kept), examples.n_units, self.cross_validated)
        else:
            levels = Levels.of_sample(scores, folds, codes, n_folds, fpr)
            predictions = Predictions(partial(self._pass, self.rows), examples.n_units, self.cross_validated)
        return predictions, levels

    @cached_property
    def _n_columns(self) -> int:
        return self.rows.examples.n_classes if self.rows.examples.n_classes > 2 else 1

    def _pass(self, rows: DealtRows, work: Callable[[Scored], Any]) -> Iterator[Any]:
        is_linear = all(isinstance(model, LinearPredictor) for model in self.models)
        is_native = is_linear and self._n_columns == 1 and rows.examples.device.type == "cpu"
        score = partial(_single_output if is_native else _fold_by_fold, self.models)
        return rows.each(partial(_score_then, score, work), threads=is_native, n_outputs=self._n_columns)


def _itself(scored: Scored) -> Scored:
    return scored


def _score_then(score: Callable[[Piece], Scored], work: Callable[[Scored], Any], piece: Piece) -> Any:
    return work(score(piece))


def _fold_by_fold(models: list[Predictor], piece: Piece) -> Scored:
    folds = piece.cells
    predicted = np.empty(len(folds), np.float64 if piece.n_classes == 1 else np.int16)
    scores = np.empty((len(folds), piece.n_classes if piece.n_classes > 2 else 1), np.float32)
    for fold in np.flatnonzero(np.bincount(piece.cell_of_stretch)):
        rows = np.flatnonzero(folds == fold)
        predicted[rows], scores[rows] = models[fold].predict(piece, rows)
    return Scored(piece.stretches, folds, predicted, scores)


def _single_output(models: list[Any], piece: Piece) -> Scored:
    """The same for linear models with one output on a CPU, reading the rows in order."""
    predicted, scores = models[0].decide(single_scores(models, piece.features, piece.cells)[:, None])
    return Scored(piece.stretches, piece.cells, predicted, scores.astype(np.float32))
