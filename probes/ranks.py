"""How held-out scores rank, from counts of the rows at each level of score.

Where every distinct score is a level, all that follows from the counts is exact. Otherwise a score counts as the first
level that is not below it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from actdb._util.arrays import NDArray
from actdb.probes.solvers.native import find_levels

_QUANTILES = 8192  # levels of one column of scores, which the two sides of all folds share out
_NEAR_THRESHOLD = 1024  # more levels, on either side of the threshold for recall


@dataclass(frozen=True)
class Levels:
    """Ascending levels for each column of scores and each fold, end to end. A row's side is 1 if it is positive."""

    values: NDArray
    starts: NDArray  # where each column's folds begin in `values`, and then its length
    n_folds: int

    @classmethod
    def exact(cls, scores: NDArray, folds: NDArray, n_folds: int) -> Self:
        by_fold = [scores[folds == fold] for fold in range(n_folds)]
        return cls._of([np.unique(own[:, column]) for column in range(scores.shape[1]) for own in by_fold], n_folds)

    @classmethod
    def of_sample(cls, scores: NDArray, folds: NDArray, codes: NDArray, n_folds: int, fpr: float) -> Self:
        """Quantiles of each side of each fold, so that no level has much of any. All folds get the same levels."""
        used = np.flatnonzero(np.bincount(folds))
        shares = np.linspace(0, 1, max(2, _QUANTILES // (2 * len(used))))
        levels = []
        for column, is_positive in zip(scores.T, sides(codes, scores.shape[1]).T, strict=True):
            parts = (np.sort(column[(folds == fold) & side]) for fold in used for side in (is_positive, ~is_positive))
            found = [part[(shares * (len(part) - 1)).astype(int)] for part in parts if len(part)]
            if scores.shape[1] == 1:
                negatives = np.sort(column[~is_positive])[::-1]
                place = int(fpr * len(negatives))
                found.append(negatives[max(0, place - _NEAR_THRESHOLD) : place + _NEAR_THRESHOLD])
            levels += [np.unique(np.concatenate([*found, np.array([np.inf], np.float32)]))] * n_folds
        return cls._of(levels, n_folds)

    @classmethod
    def _of(cls, levels: list[NDArray], n_folds: int) -> Self:
        return cls(np.concatenate(levels), np.cumsum([0, *map(len, levels)]), n_folds)

    @property
    def n_columns(self) -> int:
        return (len(self.starts) - 1) // self.n_folds

    def slots(self, scores: NDArray, folds: NDArray, codes: NDArray) -> NDArray:
        """For each score, twice the place of its level, plus its row's side."""
        slots = np.empty(scores.shape, np.int32)
        find_levels(self.values, self.starts, self.n_folds, scores, folds, slots)
        slots *= 2
        slots += sides(codes, scores.shape[1])
        return slots


def sides(codes: NDArray, n_columns: int) -> NDArray:
    """Whether each row is positive in each column: of that class, or with only one column, of the second."""
    return np.asarray(codes[:, None] == (np.arange(n_columns) if n_columns > 1 else 1))


@dataclass(frozen=True)
class Ranks:
    levels: Levels
    counts: NDArray  # [levels, sides]

    def auroc(self) -> tuple[float | None, NDArray]:
        """Within folds, whose scores have different offsets; averaged over classes, each against the rest.

        It comes with the influence on it of one row in each slot.
        """
        values, influence = [], np.zeros(self.counts.shape)
        for column in range(self.levels.n_columns):
            starts = self.levels.starts[column * self.levels.n_folds :][: self.levels.n_folds + 1]
            own = slice(starts[0], starts[-1])
            counts = self.counts[own]
            beaten = np.concatenate([_placements(fold) for fold in np.split(counts, starts[1:-1] - starts[0])])
            if np.isnan(beaten).all():  # no fold has both classes, so compare across folds
                _, pooled, places = self._pooled(own)
                beaten = _placements(pooled)[places]
            is_used = ~np.isnan(beaten[:, 0])
            if is_used.any():
                sizes = counts[is_used].sum(axis=0)
                means = (beaten * counts)[is_used].sum(axis=0) / sizes
                values.append(means[1])
                influence[own][is_used] = (beaten[is_used] - means) / sizes
        return (float(np.mean(values)) if values else None), influence.ravel() / max(len(values), 1)

    def recalls(self, rates: list[float]) -> list[tuple[float, float]]:
        """For each rate, the threshold that such a share of the negatives pass, and the share of positives that do."""
        levels, counts = self.over_folds
        (n_negatives, n_positives), up_to = counts.sum(axis=0), counts.cumsum(axis=0)
        found = []
        for rate in rates:
            place = up_to[:, 0].searchsorted(max(n_negatives - n_alarms(rate, n_negatives), 1))
            found.append((float(levels[place]), float((n_positives - up_to[place, 1]) / n_positives)))
        return found

    @cached_property
    def over_folds(self) -> tuple[NDArray, NDArray]:
        """The distinct levels of one column of scores, and their counts."""
        return self._pooled(slice(None))[:2]

    def _pooled(self, own: slice) -> tuple[NDArray, NDArray, NDArray]:
        """The distinct levels of several folds, their counts, and the place of each fold's levels among them."""
        levels, places = np.unique(self.levels.values[own], return_inverse=True)
        return levels, np.column_stack([np.bincount(places, side) for side in self.counts[own].T]), places


def n_alarms(rate: float, n_negatives: int) -> int:
    """How many negatives may score above a threshold."""
    return int(rate * n_negatives + 1e-9)  # without the nudge, 0.29 of 100 would round down to 28


def _placements(counts: NDArray) -> NDArray:
    """The share of the other side that a row in each slot is rightly ordered against; NaN if a side is empty."""
    sizes = counts.sum(axis=0)
    if not sizes.all():
        return np.full(counts.shape, np.nan)
    below = (counts.cumsum(axis=0) - counts / 2) / sizes  # a tie counts as half
    return np.column_stack([1 - below[:, 1], below[:, 0]])
