"""Centroids by label, the distances between them, and the plane that shows whether they lie in an order.

Entities are dealt into buckets, and one reduction gives every bucket's mean. Intervals come from leaving
out one bucket at a time, and the axis is fitted on buckets that are not plotted.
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
from actdb.probes.options import MAX_CLASSES, CentroidOptions, as_names, unit_expression
from actdb.query.reduce.reductions import reduce_groups
from actdb.query.select.rowset import RowSet

_BUCKETS = 40
_MOST_PERMUTATIONS = 50_000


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
        return _Buckets(self.key, self.labels, self.sums[:, which::2], self.counts[:, which::2])

    def check(self, least: int) -> "_Buckets":
        for i in np.flatnonzero(np.count_nonzero(self.counts, axis=1) < least):
            raise Error(
                f"At {self.key}, too few entities (prompts, by default) have label {self.labels[i]!r} to fit an "
                "axis on some and measure on others. Add rows, or leave that label out."
            )
        return self

    def means(self) -> NDArray:
        return np.asarray(self.sums.sum(axis=1) / self.counts.sum(axis=1)[:, None])

    def deviations(self) -> NDArray:
        """[labels, buckets, width]. For a linear statistic, the squares of its deviations sum to its variance."""
        used = self.counts.any(axis=0)
        rest = (self.counts.sum(axis=1, keepdims=True) - self.counts)[:, used, None]
        without = (self.sums.sum(axis=1, keepdims=True) - self.sums[:, used]) / rest
        return np.asarray((without - without.mean(axis=1, keepdims=True)) * math.sqrt(1 - 1 / used.sum()))

    def t(self) -> NDArray:
        return np.asarray(stats.t.ppf(0.975, np.count_nonzero(self.counts, axis=1) - 1))


def centroids(rows: RowSet, fit: RowSet | None, options: CentroidOptions) -> CentroidResults:
    by = list(as_names(options.by))
    order = _order(rows, options)
    shared = [name for name in by if name != "run"]
    fits: dict[str, NDArray] = {}
    if fit:
        _check_disjoint(rows, fit, options)
        for buckets in _reduce(
            fit, list(as_names([*shared, "run" if options.label != "run" else "true"])), order, options
        ):
            means, place = buckets.check(1).means(), repr([buckets.key[name] for name in shared])
            fits[place] = fits.get(place, 0) + means
    table, distances, summary, axes = [], [], [], []
    for buckets in _reduce(rows, by, order, options):
        if fit:
            plotted, fitted = (
                buckets.check(2),
                fits.get(repr([buckets.key[name] for name in shared])),
            )
            if fitted is None or fitted.shape[1] != buckets.sums.shape[2]:
                raise Error(
                    f"The fit selection has no rows like those at {buckets.key}. Select the same sites and layers."
                )
        else:
            fitted, plotted = buckets.half(0).check(1).means(), buckets.half(1).check(2)
        axes.append(_plane(plotted.means(), fitted[-1] - fitted[0], buckets.key))
        table += _centroid_lines(buckets, plotted, axes[-1], options.label)
        distances += _distance_lines(buckets)
        steps = np.linalg.norm(np.diff(buckets.means(), axis=0), axis=1)
        straightness = float(np.linalg.norm(buckets.means()[-1] - buckets.means()[0]) / steps.sum())
        correlation, p_value = rank_test(plotted.means(), fitted, options.seed)
        summary.append(
            {**buckets.key, "rank_correlation": correlation, "p_value": p_value, "straightness": straightness}
        )
    tables = (pa.Table.from_pylist(lines) for lines in (table, distances, summary))
    return CentroidResults(*tables, axes, by, options.label)  # type: ignore[call-arg]


def _order(rows: RowSet, options: CentroidOptions) -> list[Any]:
    rows.require_rows()
    query = f"SELECT DISTINCT c0 FROM ({rows.select([options.label])}) ORDER BY 1 LIMIT {MAX_CLASSES + 3}"
    found = rows.session.fetch(query)["c0"].to_pylist()
    if missing := [value for value in found if value is None or value != value]:
        notify(f"Rows whose {options.label} is NULL or NaN were left out.")
        found = [value for value in found if value not in missing]
    if not 2 <= len(found) <= MAX_CLASSES:
        raise Error(f"{options.label!r} has the values {listing(found, 3)}. Give a label of 2 to {MAX_CLASSES} values.")
    if options.order is None:
        return list(found)
    # By their text too, which is all that a command line can give.
    spellings = {str(value).lower(): value for value in found} | {str(value): value for value in found}
    order = [value if value in found else spellings.get(str(value)) for value in options.order]
    if len(order) != len(found) or set(order) != set(found):
        raise Error(f"order must name each value of {options.label!r} once. Its values: {listing(found)}.")
    return order


def _unit(rows: RowSet, options: CentroidOptions) -> str:
    return unit_expression(options.group and rows.expression(options.group), rows.columns)


def _check_disjoint(rows: RowSet, fit: RowSet, options: CentroidOptions) -> None:
    sides = (f"SELECT c0, c1 FROM ({side.select(['run', _unit(side, options)])})" for side in (rows, fit))
    if len(rows.session.fetch(f"FROM ({' INTERSECT '.join(sides)}) LIMIT 1")):
        raise Error(
            "The fit selection shares entities of a run with the plotted rows, which would order the two ends "
            "by construction. Fit on other entities or other runs."
        )


def _reduce(rows: RowSet, by: list[str], order: list[Any], options: CentroidOptions) -> Iterator[_Buckets]:
    label = rows.expression(options.label)
    names = [*by, f"({label})", f"hash({_unit(rows, options)}, {options.seed}) % {_BUCKETS}"]
    if options.group and len(rows.session.fetch(f"FROM ({rows.select([options.group])}) WHERE c0 IS NULL LIMIT 1")):
        raise Error(f"group {options.group!r} is NULL in some rows. Leave them out, or use coalesce().")
    places = {value: i for i, value in enumerate(order)}
    moments = reduce_groups(rows, "mean", names, None, "auto", bucketed=True, ray=options.ray)
    for values, members in itertools.groupby(moments, lambda m: [m.key[name] for name in by]):
        sums, counts = None, np.zeros((len(order), _BUCKETS), np.int64)
        for member in members:
            sums = np.zeros((*counts.shape, len(member.mean))) if sums is None else sums
            if len(member.mean) != sums.shape[2]:
                raise Error("These rows have mixed widths. Filter by site and run, or keep them in by.")
            if (place := places.get(member.key[names[-2]])) is not None:
                bucket = member.key[names[-1]]
                sums[place, bucket], counts[place, bucket] = member.mean * member.n_rows, member.n_rows
        assert sums is not None
        yield _Buckets(dict(zip(by, values, strict=True)), order, sums, counts)


def _plane(means: NDArray, direction: NDArray, key: dict[str, Any]) -> NDArray:
    """x is the direction, and y the top principal component of what it leaves of the centroids."""
    if not np.linalg.norm(direction) > 1e-7 * np.linalg.norm(means[0]):
        raise Error(f"At {key}, the first and last centroids coincide, so there is no axis. Leave those rows out.")
    x = direction / np.linalg.norm(direction)
    centred = means - means.mean(axis=0)
    y = np.linalg.svd(centred - np.outer(centred @ x, x), full_matrices=False)[2][0]
    return np.stack([x, y * np.sign(y[np.abs(y).argmax()])])


def _centroid_lines(buckets: _Buckets, plotted: _Buckets, axes: NDArray, label: str) -> list[dict[str, Any]]:
    means, margins = buckets.means(), buckets.t()[:, None] * np.linalg.norm(buckets.deviations(), axis=1)
    points = (plotted.means() - plotted.means().mean(axis=0)) @ axes.T
    spreads = plotted.t()[:, None] * np.linalg.norm(plotted.deviations() @ axes.T, axis=1)
    lines = []
    for i, value in enumerate(buckets.labels):
        line = {**buckets.key, label: value, "n_rows": int(buckets.counts[i].sum())}
        for name, centre, margin in (
            *zip("xy", points[i], spreads[i], strict=True),
            ("centroid", means[i], margins[i]),
        ):
            if name in line:
                raise Error(f"Column {name!r} has the name of a result. Write it as an expression: ({name})")
            line |= {name: centre, f"{name}_low": centre - margin, f"{name}_high": centre + margin}
        lines.append(line)
    return lines


def _distance_lines(buckets: _Buckets) -> list[dict[str, Any]]:
    """Noise alone keeps two sample means apart, so the interval is for the distance with that part removed."""
    means, deviations, t = buckets.means(), buckets.deviations(), buckets.t()
    lines = []
    for a, b in itertools.combinations(range(len(means)), 2):
        gap, noise = means[b] - means[a], deviations[b] - deviations[a]
        products = noise @ noise.T
        square = gap @ gap - products.trace()
        floor = 2 * (np.square(products).sum() - np.square(products.diagonal()).sum())
        margin = max(t[a], t[b]) * math.sqrt(max(4 * np.square(noise @ gap).sum() - floor, floor, 0))
        roots = np.sqrt(np.maximum([square, square - margin, square + margin], 0)).tolist()
        pair = {
            "first": buckets.labels[a],
            "second": buckets.labels[b],
            "distance": float(np.linalg.norm(gap)),
        }
        lines.append(buckets.key | pair | dict(zip(("debiased", "debiased_low", "debiased_high"), roots, strict=True)))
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
        orders = np.vstack([range(n), np.random.default_rng(seed).permuted(np.tile(range(n), (9999, 1)), axis=1)])
    products = (fitted - fitted.mean(axis=0)) @ (plotted - plotted.mean(axis=0)).T
    positions = np.take_along_axis(products[orders[:, -1]] - products[orders[:, 0]], orders, axis=1)
    ranks, places = stats.rankdata(positions, axis=1) - (n + 1) / 2, np.arange(n) - (n - 1) / 2
    correlations = ranks @ places / (np.linalg.norm(ranks, axis=1) * np.linalg.norm(places)).clip(1e-30)
    return float(correlations[0]), float((correlations >= correlations[0] - 1e-9).mean())
