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

Z = 1.959964
Estimate = tuple[float, float, float]  # value, low, high


@dataclass(frozen=True)
class Predictions:
    truth: Targets
    predicted: NDArray
    scores: NDArray
    folds: NDArray
    units: NDArray  # numbered from 0
    cross_validated: bool = False

    def main_score(self) -> Estimate | None:
        """Accuracy, or R2."""
        return (
            self._r2() if self.truth.classes is None else self._mean_of(self.predicted == self.truth.values, self.units)
        )

    def report(self, fpr: float) -> dict[str, float | None]:
        if self.truth.classes is None:
            return {**spelled("r2", self._r2()), "baseline": 0.0}
        return {
            **spelled("accuracy", self.main_score()),
            "baseline": np.bincount(self.truth.values).max() / len(self.predicted),
            **spelled("balanced_accuracy", self._balanced_accuracy()),
            **spelled("auroc", self._auroc()),
            **spelled("recall_at_fpr", self._recall(fpr)),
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
        recalls, n_classes = np.bincount(y, hits) / counts.clip(1), np.count_nonzero(counts)
        return self._share(recalls.sum() / n_classes, (hits - recalls[y]) / (counts[y] * n_classes), self.units)

    def _auroc(self) -> Estimate | None:
        """Within folds, whose scores have different offsets; averaged over classes, each against the rest."""
        values, influence = [], np.zeros(len(self.units))
        for column in range(self.scores.shape[1]):
            positive = self.truth.values == (column if self.scores.shape[1] > 1 else 1)
            beaten = _placements(self.scores[:, column], positive, self.folds)
            if np.isnan(beaten).all():
                beaten = _placements(self.scores[:, column], positive, np.zeros_like(self.folds))
            sides = [side & ~np.isnan(beaten) for side in (positive, ~positive)]
            if sides[0].any():
                values.append(beaten[sides[0]].mean())
                for side in sides:
                    influence[side] += (beaten[side] - beaten[side].mean()) / side.sum()
        return self._share(float(np.mean(values)), influence / len(values), self.units) if values else None

    def _recall(self, fpr: float) -> Estimate | None:
        positive = self.truth.values == 1
        if self.scores.shape[1] > 1 or positive.all() or not positive.any():
            return None
        hits, alarms = self.scores[positive, 0], np.sort(self.scores[~positive, 0])[::-1]

        def threshold(rate: float) -> float:
            return float(alarms[min(int(rate * len(alarms) + 1e-9), len(alarms) - 1)])

        value, low, high = self._mean_of(hits > threshold(fpr), self.units[positive])
        # The threshold is itself an estimate.
        n_negatives = _count(self.units[~positive])
        strict, lenient = ((hits > threshold(rate)).mean() for rate in _wilson(fpr, n_negatives))
        return (
            value,
            max(value - math.hypot(value - low, value - strict), 0),
            min(value + math.hypot(high - value, lenient - value), 1),
        )

    def _mean_of(self, hits: NDArray, units: NDArray) -> Estimate:
        return self._share(float(hits.mean()), (hits - hits.mean()) / len(hits), units)

    def _variance(self, influence: NDArray, units: NDArray) -> float:
        n_units = _count(units)
        variance = np.square(np.bincount(units, influence)).sum() * n_units / max(n_units - 1, 1)
        return float(variance) * (2 if self.cross_validated else 1)

    def _share(self, value: float, influence: NDArray, units: NDArray) -> Estimate:
        variance = self._variance(influence, units)
        low, high = _wilson(
            value, value * (1 - value) / variance if variance > 1e-20 and 0 < value < 1 else _count(units)
        )
        return value, min(low, value), max(high, value)


def spelled(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    values = [None] * 3 if estimate is None else [float(value) for value in estimate]
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def _placements(scores: NDArray, positive: NDArray, folds: NDArray) -> NDArray:
    """The share of the other class in its fold that each row is rightly ordered against; NaN if there is none."""
    out = np.full(len(scores), np.nan)
    for fold in np.flatnonzero(np.bincount(folds)):
        rows = np.flatnonzero(folds == fold)
        rows = rows[np.argsort(scores[rows])]
        ups, downs = rows[positive[rows]], rows[~positive[rows]]
        if len(ups) and len(downs):
            out[ups], out[downs] = (
                _share_below(scores[downs], scores[ups]),
                1 - _share_below(scores[ups], scores[downs]),
            )
    return out


def _share_below(ordered: NDArray, values: NDArray) -> NDArray:
    return np.asarray(
        (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / (2 * len(ordered))
    )


def _count(units: NDArray) -> int:
    return int(np.count_nonzero(np.bincount(units)))


def _wilson(share: float, size: float) -> tuple[float, float]:
    centre, margin = (
        share + Z**2 / (2 * size),
        Z * math.sqrt(share * (1 - share) / size + Z**2 / (4 * size**2)),
    )
    return max((centre - margin) / (1 + Z**2 / size), 0), min((centre + margin) / (1 + Z**2 / size), 1)
