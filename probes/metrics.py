"""Scores of held-out predictions, with 95% intervals.

Rows of one unit are not independent, so each interval comes from the sum, by unit, of every row's influence
on the score. A share's interval is Wilson's at the sample size which that variance implies.

Nor are folds independent: two rows each help to predict the other. With no signal that doubles the variance
of a cross-validated score, and with more signal it matters less, so the variance is always doubled.
"""

import math
from dataclasses import dataclass

import numpy as np

from actdb._util.arrays import NDArray
from actdb.probes.solvers.problem import Targets
from actdb.probes.tables import Estimate, interval_columns

Z = 1.959964  # a 95% interval reaches this many standard errors to either side
_NO_VARIANCE = 1e-20


@dataclass(frozen=True)
class Predictions:
    truth: Targets
    predicted: NDArray  # each row's class, or number
    scores: NDArray  # [rows, 1 or classes], to rank the rows by
    folds: NDArray  # the fold whose model scored each row
    units: NDArray  # each row's unit, numbered from 0
    cross_validated: bool = False

    def main_score(self) -> Estimate | None:
        """Accuracy, or R2."""
        if self.truth.classes is None:
            return self._r2()
        return self._mean_of(self.predicted == self.truth.values, self.units)

    def report(self, fpr: float) -> dict[str, float | None]:
        if self.truth.classes is None:
            return {**interval_columns("r2", self._r2()), "baseline": 0.0}
        return {
            **interval_columns("accuracy", self.main_score()),
            "baseline": np.bincount(self.truth.values).max() / len(self.predicted),
            **interval_columns("balanced_accuracy", self._balanced_accuracy()),
            **interval_columns("auroc", self._auroc()),
            **interval_columns("recall_at_fpr", self._recall(fpr)),
        }

    def _r2(self) -> Estimate | None:
        y = self.truth.values
        errors, spreads = (y - self.predicted) ** 2, (y - y.mean()) ** 2
        if not spreads.any():
            return None
        unexplained = errors.sum() / spreads.sum()
        margin = Z * math.sqrt(self._variance((errors - unexplained * spreads) / spreads.sum(), self.units))
        return 1 - unexplained, 1 - unexplained - margin, min(1 - unexplained + margin, 1)

    def _balanced_accuracy(self) -> Estimate:
        y, hits = self.truth.values, self.predicted == self.truth.values
        counts = np.bincount(y)
        recalls = np.bincount(y, hits) / counts.clip(1)
        n_classes = np.count_nonzero(counts)
        return self._share(recalls.sum() / n_classes, (hits - recalls[y]) / (counts[y] * n_classes), self.units)

    def _auroc(self) -> Estimate | None:
        """Within folds, whose scores have different offsets; averaged over classes, each against the rest."""
        values, influence = [], np.zeros(len(self.units))
        for column in range(self.scores.shape[1]):
            positive = self.truth.values == (column if self.scores.shape[1] > 1 else 1)
            beaten = _placements(self.scores[:, column], positive, self.folds)
            if np.isnan(beaten).all():  # no fold has both classes, so compare across folds
                beaten = _placements(self.scores[:, column], positive, np.zeros_like(self.folds))
            sides = [side & ~np.isnan(beaten) for side in (positive, ~positive)]
            if sides[0].any():
                values.append(beaten[sides[0]].mean())
                for side in sides:
                    influence[side] += (beaten[side] - beaten[side].mean()) / side.sum()
        return self._share(float(np.mean(values)), influence / len(values), self.units) if values else None

    def _recall(self, fpr: float) -> Estimate | None:
        """The share of positives that score above the threshold which a share `fpr` of the negatives pass."""
        positive = self.truth.values == 1
        if self.scores.shape[1] > 1 or positive.all() or not positive.any():
            return None
        positives = self.scores[positive, 0]
        negatives = np.sort(self.scores[~positive, 0])[::-1]

        def threshold(rate: float) -> float:
            n_alarms = int(rate * len(negatives) + 1e-9)  # without the nudge, 0.29 of 100 would round down to 28
            return float(negatives[min(n_alarms, len(negatives) - 1)])

        value, low, high = self._mean_of(positives > threshold(fpr), self.units[positive])
        # The threshold is itself an estimate, so the interval widens by what its own interval does to the recall.
        n_negatives = _n_distinct(self.units[~positive])
        strict, lenient = ((positives > threshold(rate)).mean() for rate in _wilson(fpr, n_negatives))
        return (
            value,
            max(value - math.hypot(value - low, value - strict), 0),
            min(value + math.hypot(high - value, lenient - value), 1),
        )

    def _mean_of(self, hits: NDArray, units: NDArray) -> Estimate:
        return self._share(float(hits.mean()), (hits - hits.mean()) / len(hits), units)

    def _variance(self, influence: NDArray, units: NDArray) -> float:
        n_units = _n_distinct(units)
        variance = np.square(np.bincount(units, influence)).sum() * n_units / max(n_units - 1, 1)
        return float(variance) * (2 if self.cross_validated else 1)

    def _share(self, value: float, influence: NDArray, units: NDArray) -> Estimate:
        variance = self._variance(influence, units)
        has_variance = variance > _NO_VARIANCE and 0 < value < 1
        effective_size = value * (1 - value) / variance if has_variance else _n_distinct(units)
        low, high = _wilson(value, effective_size)
        return value, min(low, value), max(high, value)


def _placements(scores: NDArray, positive: NDArray, folds: NDArray) -> NDArray:
    """The share of the other class in its fold that each row is rightly ordered against; NaN if there is none."""
    out = np.full(len(scores), np.nan)
    for fold in np.flatnonzero(np.bincount(folds)):
        rows = np.flatnonzero(folds == fold)
        rows = rows[np.argsort(scores[rows])]
        positives, negatives = rows[positive[rows]], rows[~positive[rows]]
        if len(positives) and len(negatives):
            out[positives] = _share_below(scores[negatives], scores[positives])
            out[negatives] = 1 - _share_below(scores[positives], scores[negatives])
    return out


def _share_below(ordered: NDArray, values: NDArray) -> NDArray:
    """For each value, the share of `ordered` that is below it. A tie counts as half."""
    return np.asarray(
        (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / (2 * len(ordered))
    )


def _n_distinct(units: NDArray) -> int:
    return int(np.count_nonzero(np.bincount(units)))


def _wilson(share: float, size: float) -> tuple[float, float]:
    centre = share + Z**2 / (2 * size)
    margin = Z * math.sqrt(share * (1 - share) / size + Z**2 / (4 * size**2))
    return max((centre - margin) / (1 + Z**2 / size), 0), min((centre + margin) / (1 + Z**2 / size), 1)
