"""Scores of held-out predictions, with 95% intervals.

Rows of one unit are not independent, so each interval comes from the sum, by unit, of every row's influence
on the score. A share's interval is Wilson's at the sample size which that variance implies.

Nor are folds independent: two rows each help to predict the other. With no signal that doubles the variance
of a cross-validated score, and with more signal it matters less, so the variance is always doubled.

A report takes two passes: one for the scores, and one for the influences, which depend on them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from actdb._util.arrays import NDArray
from actdb.probes.ranks import Levels, Ranks
from actdb.probes.tables import Estimate, interval_columns
from actdb.query.select.stretches import Stretches

Z = 1.959964  # a 95% interval reaches this many standard errors to either side
_NO_VARIANCE = 1e-20


@dataclass(frozen=True)
class Scored:
    """Some rows, whose stretches have a `unit` and a `target`, and what was predicted for each row."""

    stretches: Stretches
    folds: NDArray  # the fold whose model scored each row
    predicted: NDArray  # a class, or a number
    scores: NDArray  # [rows, 1 or classes], to rank the rows by

    @property
    def truth(self) -> NDArray:
        return self.stretches.for_each_row(self.stretches["target"])

    def by_stretch(self, values: NDArray) -> NDArray:
        return np.asarray(np.add.reduceat(values, self.stretches.starts, dtype=np.float64))


@dataclass(frozen=True)
class Hits:
    """What the first pass counts. Each array has the rows, then the right predictions."""

    by_unit: NDArray
    by_class: NDArray
    positives: NDArray  # each unit's rows of the second class
    confusion: NDArray  # [true class, predicted class]
    ranks: Ranks | None


@dataclass(frozen=True)
class Predictions:
    each: Callable[[Callable[[Scored], Any]], Iterator[Any]]  # one pass: a function's result for each piece
    n_units: int
    cross_validated: bool

    def r2(self, mean: float) -> Estimate | None:
        """`mean` is that of the true values."""
        errors, spreads = np.zeros((2, self.n_units))
        for units, own_errors, own_spreads in self.each(partial(_squares, mean)):
            np.add.at(errors, units, own_errors)
            np.add.at(spreads, units, own_spreads)
        if not spreads.any():
            return None
        unexplained = errors.sum() / spreads.sum()
        margin = Z * math.sqrt(self._variance((errors - unexplained * spreads) / spreads.sum()))
        return 1 - unexplained, 1 - unexplained - margin, min(1 - unexplained + margin, 1)

    def accuracy(self, n_classes: int) -> Estimate:
        return self._mean_of(*self.count(n_classes, None).by_unit)

    def report(self, hits: Hits, fpr: float) -> dict[str, float | None]:
        """All scores of a classifier."""
        assert hits.ranks
        levels = hits.ranks.levels
        sizes, n_right = hits.by_class
        recalls, n_present = n_right / sizes.clip(1), np.count_nonzero(sizes)
        auroc, slot_influence = hits.ranks.auroc()
        threshold, bounds = math.inf, None
        if levels.n_columns == 1 and sizes.all():
            # The threshold is itself an estimate, so recall is also taken at the ends of its interval.
            n_negatives = int(np.count_nonzero(hits.by_unit[0] - hits.positives))
            (threshold, _), *ends = hits.ranks.recalls([fpr, *wilson(fpr, n_negatives)])
            bounds = [recall for _, recall in ends]
        on_balanced, on_auroc, n_found = by_unit = np.zeros((3, self.n_units))
        work = partial(_influences, levels, slot_influence, recalls, sizes * n_present, threshold)
        for units, *found in self.each(work):
            for total, values in zip(by_unit, found, strict=True):
                np.add.at(total, units, values)
        return {
            **interval_columns("accuracy", self._mean_of(*hits.by_unit)),
            "baseline": sizes.max() / sizes.sum(),
            **interval_columns("balanced_accuracy", self._share(recalls.sum() / n_present, on_balanced)),
            **interval_columns("auroc", None if auroc is None else self._share(auroc, on_auroc)),
            **interval_columns("recall_at_fpr", self._recall(hits.positives, n_found, *bounds) if bounds else None),
        }

    def at_thresholds(self, hits: Hits, thresholds: NDArray) -> dict[str, float | None]:
        """The shares of the positives and the negatives that score above their fold's threshold.

        `thresholds` is [folds, 3]: each one, and the strict and the lenient end of its interval.
        """
        n_above = np.zeros((2, self.n_units, 3))
        for units, codes, found in self.each(partial(_above, thresholds)):
            np.add.at(n_above, (codes, units), found)
        n_negatives, n_positives = hits.by_class[0]
        recall = None
        if n_positives:
            recall = self._recall(hits.positives, n_above[1, :, 0], *n_above[1, :, 1:].sum(axis=0) / n_positives)
        rate = float(n_above[0, :, 0].sum() / n_negatives) if n_negatives else None
        return {**interval_columns("recall", recall), "false_positive_rate": rate}

    def count(self, n_classes: int, levels: Levels | None) -> Hits:
        by_unit, by_class, positives = np.zeros((2, self.n_units)), np.zeros((2, n_classes)), np.zeros(self.n_units)
        counts = np.zeros(2 * len(levels.values) if levels else 0, np.int64)
        confusion = np.zeros((n_classes, n_classes), np.int64)
        for units, codes, sizes, n_right, slots, pairs in self.each(partial(_hits, levels, n_classes)):
            for line, values in enumerate((sizes, n_right)):
                np.add.at(by_unit[line], units, values)
                np.add.at(by_class[line], codes, values)
            np.add.at(positives, units, sizes * (codes == 1))
            if levels:
                np.add.at(counts, slots.ravel(), 1)
                confusion += pairs
        return Hits(by_unit, by_class, positives, confusion, Ranks(levels, counts.reshape(-1, 2)) if levels else None)

    def _recall(self, n_positives: NDArray, n_found: NDArray, strict: float, lenient: float) -> Estimate:
        """From each unit's counts. The interval widens by what the threshold's own does to the recall."""
        value, low, high = self._mean_of(n_positives[n_positives > 0], n_found[n_positives > 0])
        return (
            value,
            max(value - math.hypot(value - low, value - strict), 0),
            min(value + math.hypot(high - value, lenient - value), 1),
        )

    def _mean_of(self, n_rows: NDArray, n_hits: NDArray) -> Estimate:
        value = float(n_hits.sum() / n_rows.sum())
        return self._share(value, (n_hits - value * n_rows) / n_rows.sum())

    def _variance(self, influence: NDArray) -> float:
        """`influence` has a value for each unit."""
        variance = np.square(influence).sum() * len(influence) / max(len(influence) - 1, 1)
        return float(variance) * (2 if self.cross_validated else 1)

    def _share(self, value: float, influence: NDArray) -> Estimate:
        variance = self._variance(influence)
        has_variance = variance > _NO_VARIANCE and 0 < value < 1
        low, high = wilson(value, value * (1 - value) / variance if has_variance else len(influence))
        return value, min(low, value), max(high, value)


def _squares(mean: float, scored: Scored) -> tuple[NDArray, ...]:
    """Each stretch's unit, squared errors, and squared distances from the mean."""
    stretches = scored.stretches
    errors = scored.by_stretch((scored.truth - scored.predicted) ** 2)
    return stretches["unit"], errors, (stretches["target"] - mean) ** 2 * stretches.lengths


def _hits(levels: Levels | None, n_classes: int, scored: Scored) -> tuple[Any, ...]:
    """Each stretch's unit, class, rows and right predictions. With levels, the scores' slots and their confusion."""
    stretches, truth = scored.stretches, scored.truth
    slots = pairs = None
    if levels:
        slots = levels.slots(scored.scores, scored.folds, truth)
        pairs = np.bincount(truth * np.int64(n_classes) + scored.predicted, minlength=n_classes**2).reshape(
            n_classes, -1
        )
    n_right = scored.by_stretch(scored.predicted == truth)
    return stretches["unit"], stretches["target"], stretches.lengths.astype(np.float64), n_right, slots, pairs


def _above(thresholds: NDArray, scored: Scored) -> tuple[NDArray, ...]:
    """Each stretch's unit and class, and how many of its rows score above each of their fold's thresholds."""
    stretches = scored.stretches
    return stretches["unit"], stretches["target"], scored.by_stretch(scored.scores > thresholds[scored.folds])


def _influences(
    levels: Levels, slot_influence: NDArray, recalls: NDArray, divisors: NDArray, threshold: float, scored: Scored
) -> tuple[NDArray, ...]:
    """Each stretch's unit, its influences on the balanced accuracy and the AUROC, and the positives found in it."""
    stretches, truth = scored.stretches, scored.truth
    codes, n_right = stretches["target"], scored.by_stretch(scored.predicted == truth)
    on_balanced = (n_right - recalls[codes] * stretches.lengths) / divisors[codes]
    on_auroc = scored.by_stretch(slot_influence.take(levels.slots(scored.scores, scored.folds, truth))).sum(axis=1)
    return stretches["unit"], on_balanced, on_auroc, scored.by_stretch(scored.scores[:, 0] > threshold) * (codes == 1)


def wilson(share: float, size: float) -> tuple[float, float]:
    centre = share + Z**2 / (2 * size)
    margin = Z * math.sqrt(share * (1 - share) / size + Z**2 / (4 * size**2))
    return max((centre - margin) / (1 + Z**2 / size), 0), min((centre + margin) / (1 + Z**2 / size), 1)
