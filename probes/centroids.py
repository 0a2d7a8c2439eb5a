"""Centroids by label, the distances between them, and the plane that shows whether they lie in an order.

An entity is what counts as one independent observation: a prompt, or a value of `group`. Entities are hashed into
buckets, and one reduction gives every bucket's mean. Intervals come from leaving out one bucket at a time (a
jackknife), and the axis is fitted on buckets that are not plotted.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import stats

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing, notify
from actdb._util.spelling import option
from actdb.probes.options import MAX_CLASSES, CentroidOptions, as_names
from actdb.probes.tables import Line, interval_columns
from actdb.probes.units import unit_of
from actdb.query.reduce.reductions import reduce_groups
from actdb.query.select.rowset import RowSet
from actdb.query.sql.hashing import hash_sql

_BUCKETS = 40
_MOST_PERMUTATIONS = 50_000  # up to this many, the rank test tries every order
_SAMPLED_PERMUTATIONS = 9999
_COINCIDENT = 1e-7  # two centroids this close, relative to their length, differ only by float32's rounding


@dataclass(frozen=True)
class CentroidResults:
    table: pa.Table
    distances: pa.Table
    summary: pa.Table
    axes: list[NDArray]
    by: list[str]
    label: str


@dataclass(frozen=True)
class _Buckets:
    """Sums [labels, buckets, width] and counts [labels, buckets], with the labels in order."""

    key: dict[str, Any]
    labels: list[Any]
    sums: NDArray
    counts: NDArray

    def half(self, which: int) -> "_Buckets":
        """The even buckets (0) or the odd ones (1)."""
        return _Buckets(self.key, self.labels, self.sums[:, which::2], self.counts[:, which::2])

    def require_filled(self, least: int) -> "_Buckets":
        """Refuse a label whose rows lie in fewer than `least` buckets."""
        n_filled = np.count_nonzero(self.counts, axis=1)
        for label, n in zip(self.labels, n_filled, strict=True):
            if n < least:
                raise Error(
                    f"At {self.key}, too few entities (prompts, by default) have label {label!r} to fit an "
                    "axis on some and measure on others. Add rows, or leave that label out."
                )
        return self

    def means(self) -> NDArray:
        return np.asarray(self.sums.sum(axis=1) / self.counts.sum(axis=1)[:, None])

    def deviations(self) -> NDArray:
        """How each mean moves when one bucket is left out: [labels, buckets, width].

        They are scaled so that, for a linear statistic, their squares sum to its variance.
        """
        used = self.counts.any(axis=0)
        rest = (self.counts.sum(axis=1, keepdims=True) - self.counts)[:, used, None]
        without = (self.sums.sum(axis=1, keepdims=True) - self.sums[:, used]) / rest
        return np.asarray((without - without.mean(axis=1, keepdims=True)) * math.sqrt(1 - 1 / used.sum()))

    def t_quantiles(self) -> NDArray:
        """For each label, how many standard errors a 95% interval reaches to either side."""
        return np.asarray(stats.t.ppf(0.975, np.count_nonzero(self.counts, axis=1) - 1))


def centroids(rows: RowSet, fit: RowSet | None, options: CentroidOptions) -> CentroidResults:
    by = list(as_names(options.by))
    order = _order(rows, options)
    shared = [name for name in by if name != "run"]  # the axis may come from other runs
    means_to_fit: dict[str, NDArray] = {}
    if fit:
        _check_disjoint(rows, fit, options)
        means_to_fit = _summed_over_runs(fit, shared, order, options)
    table, distances, summary, axes = [], [], [], []
    for buckets in _reduce(rows, by, order, options):
        if fit:
            plotted = buckets.require_filled(2)
            fitted = means_to_fit.get(repr([buckets.key[name] for name in shared]))
            if fitted is None or fitted.shape[1] != buckets.sums.shape[2]:
                raise Error(
                    f"The fit selection has no rows like those at {buckets.key}. Select the same sites and layers."
                )
        else:
            fitted = buckets.half(0).require_filled(1).means()
            plotted = buckets.half(1).require_filled(2)
        axes.append(_plane(plotted.means(), fitted[-1] - fitted[0], buckets.key))
        table += _centroid_lines(buckets, plotted, axes[-1], options.label)
        distances += _distance_lines(buckets)
        correlation, p_value = rank_test(plotted.means(), fitted, options.seed)
        straightness = _straightness(buckets.means())
        summary.append(
            {**buckets.key, "rank_correlation": correlation, "p_value": p_value, "straightness": straightness}
        )
    as_table = pa.Table.from_pylist
    return CentroidResults(as_table(table), as_table(distances), as_table(summary), axes, by, options.label)


def _summed_over_runs(fit: RowSet, shared: list[str], order: list[Any], options: CentroidOptions) -> dict[str, NDArray]:
    """Each run's centroids [labels, width], added up, by the repr of their values of `shared`."""
    per_run = "true" if options.label == "run" else "run"  # runs that are the labels cannot be groups too
    totals: dict[str, NDArray] = {}
    for buckets in _reduce(fit, list(as_names([*shared, per_run])), order, options):
        key = repr([buckets.key[name] for name in shared])
        totals[key] = totals.get(key, 0) + buckets.require_filled(1).means()
    return totals


def _straightness(means: NDArray) -> float:
    path_length = np.linalg.norm(np.diff(means, axis=0), axis=1).sum()
    return float(np.linalg.norm(means[-1] - means[0]) / path_length)


def _order(rows: RowSet, options: CentroidOptions) -> list[Any]:
    """The label's values, in the order that is to be tested."""
    rows.require_rows()
    # Enough to see one class too many, even beside NULL and NaN.
    query = f"SELECT DISTINCT c0 FROM ({rows.select_stretches([options.label])}) ORDER BY 1 LIMIT {MAX_CLASSES + 3}"
    found = rows.session.fetch(query)["c0"].to_pylist()
    if missing := [value for value in found if value is None or value != value]:
        notify(f"Rows whose {options.label} is NULL or NaN were left out.")
        found = [value for value in found if value not in missing]
    if not 2 <= len(found) <= MAX_CLASSES:
        raise Error(f"{options.label!r} has the values {listing(found, 3)}. Give a label of 2 to {MAX_CLASSES} values.")
    if options.order is None:
        return list(found)
    # Values may also be named by their text, which is all that a command line can give.
    spellings = {str(value).lower(): value for value in found} | {str(value): value for value in found}
    order = [value if value in found else spellings.get(str(value)) for value in options.order]
    if len(order) != len(found) or set(order) != set(found):
        raise Error(f"{option('order')} must name each value of {options.label!r} once. Its values: {listing(found)}.")
    return order


def _check_disjoint(rows: RowSet, fit: RowSet, options: CentroidOptions) -> None:
    sides = (f"SELECT c0, c1 FROM ({side.select(['run', unit_of(side, options.group)])})" for side in (rows, fit))
    if len(rows.session.fetch(f"FROM ({' INTERSECT '.join(sides)}) LIMIT 1")):
        raise Error(
            "The fit selection shares entities of a run with the plotted rows, which would order the two ends "
            "by construction. Fit on other entities or other runs."
        )


def _reduce(rows: RowSet, by: list[str], order: list[Any], options: CentroidOptions) -> Iterator[_Buckets]:
    """The buckets of each `by` group, from one pass over the rows."""
    label_key = f"({rows.expression(options.label)})"
    bucket_key = f"{hash_sql(unit_of(rows, options.group), str(options.seed))} % {_BUCKETS}"
    if options.group and len(rows.session.fetch(f"FROM ({rows.select([options.group])}) WHERE c0 IS NULL LIMIT 1")):
        raise Error(f"group {options.group!r} is NULL in some rows. Leave them out, or use coalesce().")
    places = {value: i for i, value in enumerate(order)}
    moments = reduce_groups(rows, "mean", [*by, label_key, bucket_key], None, "auto", bucketed=True, ray=options.ray)
    for values, members in itertools.groupby(moments, lambda m: [m.key[name] for name in by]):
        sums: NDArray | None = None
        counts = np.zeros((len(order), _BUCKETS), np.int64)
        for member in members:
            if sums is None:
                sums = np.zeros((*counts.shape, len(member.mean)))
            if len(member.mean) != sums.shape[2]:
                raise Error(f"These rows have mixed widths. Filter by site and run, or keep them in {option('by')}.")
            place = places.get(member.key[label_key])
            if place is not None:  # else the label is NULL or NaN
                bucket = member.key[bucket_key]
                sums[place, bucket] = member.mean * member.n_rows
                counts[place, bucket] = member.n_rows
        assert sums is not None
        yield _Buckets(dict(zip(by, values, strict=True)), order, sums, counts)


def _plane(means: NDArray, direction: NDArray, key: dict[str, Any]) -> NDArray:
    """x is the direction, and y the top principal component of what it leaves of the centroids."""
    if not np.linalg.norm(direction) > _COINCIDENT * np.linalg.norm(means[0]):
        raise Error(f"At {key}, the first and last centroids coincide, so there is no axis. Leave those rows out.")
    x = direction / np.linalg.norm(direction)
    centred = means - means.mean(axis=0)
    y = np.linalg.svd(centred - np.outer(centred @ x, x), full_matrices=False)[2][0]
    # An SVD leaves the sign open. Making the largest entry positive gives the same picture on every machine.
    return np.stack([x, y * np.sign(y[np.abs(y).argmax()])])


def _centroid_lines(buckets: _Buckets, plotted: _Buckets, axes: NDArray, label: str) -> list[Line]:
    means = buckets.means()
    margins = buckets.t_quantiles()[:, None] * np.linalg.norm(buckets.deviations(), axis=1)
    points = (plotted.means() - plotted.means().mean(axis=0)) @ axes.T
    spreads = plotted.t_quantiles()[:, None] * np.linalg.norm(plotted.deviations() @ axes.T, axis=1)
    lines = []
    for i, value in enumerate(buckets.labels):
        line = {**buckets.key, label: value, "n_rows": int(buckets.counts[i].sum())}
        estimates = {
            "x": (points[i, 0], spreads[i, 0]),
            "y": (points[i, 1], spreads[i, 1]),
            "centroid": (means[i], margins[i]),
        }
        for name, (centre, margin) in estimates.items():
            if name in line:
                raise Error(f"Column {name!r} has the name of a result. Write it as an expression: ({name})")
            line |= {name: centre, f"{name}_low": centre - margin, f"{name}_high": centre + margin}
        lines.append(line)
    return lines


def _distance_lines(buckets: _Buckets) -> list[Line]:
    """Noise alone keeps two sample means apart, so the interval is for the distance with that part removed."""
    means, deviations, t = buckets.means(), buckets.deviations(), buckets.t_quantiles()
    lines = []
    for a, b in itertools.combinations(range(len(means)), 2):
        gap, noise = means[b] - means[a], deviations[b] - deviations[a]
        products = noise @ noise.T
        square = gap @ gap - products.trace()  # noise adds its variance to a squared distance
        # The variance of that square has a term that is linear in the noise and one that is quadratic. The first
        # is estimated from a noisy gap, which counts the second twice. The second is all there is at distance 0.
        quadratic = 2 * (np.square(products).sum() - np.square(products.diagonal()).sum())
        variance = max(4 * np.square(noise @ gap).sum() - quadratic, quadratic, 0)
        margin = max(t[a], t[b]) * math.sqrt(variance)
        debiased, low, high = np.sqrt(np.maximum([square, square - margin, square + margin], 0))
        pair = {"first": buckets.labels[a], "second": buckets.labels[b], "distance": float(np.linalg.norm(gap))}
        lines.append(buckets.key | pair | interval_columns("debiased", (debiased, low, high)))
    return lines


def rank_test(plotted: NDArray, fitted: NDArray, seed: int) -> tuple[float, float]:
    """Spearman's correlation of the order with the places on its axis, and the share of orders that do as well.

    Every order gets its own axis. Any distinct centroids put an axis's two ends at the extremes, even on
    held-out entities, so against a fixed axis an arbitrary order would look significant.
    """
    n = len(plotted)
    if math.factorial(n) <= _MOST_PERMUTATIONS:
        orders = np.array(list(itertools.permutations(range(n))))
    else:
        sampled = np.random.default_rng(seed).permuted(np.tile(range(n), (_SAMPLED_PERMUTATIONS, 1)), axis=1)
        orders = np.vstack([range(n), sampled])
    # The given order is the first. An order's axis is a difference of two fitted centroids, so every position
    # on every axis is a difference of two of these products.
    products = (fitted - fitted.mean(axis=0)) @ (plotted - plotted.mean(axis=0)).T
    positions = np.take_along_axis(products[orders[:, -1]] - products[orders[:, 0]], orders, axis=1)
    ranks = stats.rankdata(positions, axis=1) - (n + 1) / 2
    places = np.arange(n) - (n - 1) / 2
    correlations = ranks @ places / (np.linalg.norm(ranks, axis=1) * np.linalg.norm(places)).clip(1e-30)
    return float(correlations[0]), float((correlations >= correlations[0] - 1e-9).mean())
