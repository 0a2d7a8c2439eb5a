"""Drawing training rows whose statistics say nothing of their class, and as many rows at random."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray
from actdb.probes.labels import as_numbers, control_column
from actdb.probes.solvers.examples import Examples
from actdb.probes.solvers.problem import CellSet, Problem
from actdb.probes.solvers.row_list import RowList
from actdb.query.select.stretches import Stretches
from actdb.store.format.columns import kind_of

ROWS_AT_ONCE = 1 << 22  # that a control shuffles, draws from, or takes quantiles of


def matched_and_random(
    problem: Problem, training: CellSet, names: tuple[str, ...], n_bins: int, random: np.random.Generator
) -> tuple[Examples, Examples] | None:
    """Rows that leave every class equally common in every bin, and random rows. None if no bin has every class."""
    n_classes = problem.examples.n_classes

    def is_training(stretches: Stretches) -> NDArray:
        return np.isin(problem.cell_of_unit[stretches["unit"]], list(training))

    rows = RowList.of(Stretches(one.table.filter(is_training(one))) for one in problem.examples.rows)
    bins = _Bins(rows, names, n_bins)

    def bin_and_class(stretches: Stretches) -> NDArray:
        return np.asarray(bins.of(stretches) * n_classes + stretches["target"])

    sizes = np.zeros(0, np.int64)
    for stretches in rows:
        strata = bin_and_class(stretches)
        sizes = np.pad(sizes, (0, len(bins) * n_classes - len(sizes)))
        np.add.at(sizes, strata, stretches.lengths)
    fewest = sizes.reshape(-1, n_classes).min(axis=1)
    if not fewest.any():
        return None

    def drawn(strata_of: Callable[[Stretches], NDArray], draw: Draw) -> Examples:
        def choose(stretches: Stretches) -> NDArray:
            is_kept = is_training(stretches)
            kept = Stretches(stretches.table.filter(is_kept))
            places = np.flatnonzero(stretches.for_each_row(is_kept))
            return np.asarray(places[draw.among(kept.for_each_row(strata_of(kept)))])

        return problem.examples.subset(choose, ROWS_AT_ONCE).held_if_small()

    matched = drawn(bin_and_class, Draw(sizes, fewest.repeat(n_classes), random))
    # The random rows have equal classes too, so that the two sets differ only in what the statistics tell.
    by_class = Draw(problem.class_counts(training), np.full(n_classes, fewest.sum()), random)
    return matched, drawn(lambda stretches: stretches["target"], by_class)


class Draw:
    """Draws `wanted` of the `sizes` rows of each stratum, as they come. Each piece gives its share of them."""

    def __init__(self, sizes: NDArray, wanted: NDArray, random: np.random.Generator) -> None:
        self._sizes_left, self._wanted_left, self._random = sizes.copy(), wanted.copy(), random

    def among(self, strata: NDArray) -> NDArray:
        """The places of the drawn rows among the next ones."""
        sizes = np.bincount(strata, minlength=len(self._sizes_left))
        shares = self._wanted_left * sizes // self._sizes_left.clip(1)
        self._sizes_left -= sizes
        self._wanted_left -= shares
        # Number each stratum's rows from 0, in a random order.
        order = np.lexsort((self._random.random(len(strata)), strata))
        ranks = np.empty(len(strata), np.int64)
        ranks[order] = np.arange(len(strata)) - (sizes.cumsum() - sizes)[strata[order]]
        return np.flatnonzero(ranks < shares[strata])


class _Bins:
    """Numbers the combinations of some expressions' bins, as they are met.

    An expression has bins of equal counts, or one for each value when its values are few or are not numbers.
    """

    def __init__(self, rows: RowList, names: tuple[str, ...], n_bins: int) -> None:
        if rows.n_rows > ROWS_AT_ONCE:
            sample = rows.take(np.sort(np.random.default_rng(0).integers(rows.n_rows, size=ROWS_AT_ONCE)))
        else:
            sample = Stretches.joined(rows)
        self._edges: dict[str, NDArray | None] = dict.fromkeys(names)
        for name in names:
            column = sample.table[control_column(name)]
            if kind_of(column.type) in ("integer", "float") and len(pc.unique(column)) > n_bins:
                values = sample.for_each_row(as_numbers(name, column))
                self._edges[name] = np.quantile(values, np.arange(1, n_bins) / n_bins)
        # For each expression, a number for each bin of it within each combination of the earlier ones.
        self._numbers: list[dict[tuple[int, str], int]] = [{} for _ in names]

    def __len__(self) -> int:
        return len(self._numbers[-1])

    def of(self, stretches: Stretches) -> NDArray:
        combined = np.zeros(len(stretches.lengths), np.int64)
        for (name, edges), numbers in zip(self._edges.items(), self._numbers, strict=True):
            column = stretches.table[control_column(name)]
            bins = column.combine_chunks() if edges is None else pa.array(edges.searchsorted(as_numbers(name, column)))
            encoded = bins.dictionary_encode("encode")
            texts = [repr(value) for value in encoded.dictionary.to_pylist()]  # NaN would not equal itself
            pairs, places = np.unique(combined * len(texts) + encoded.indices.to_numpy(), return_inverse=True)
            keys = [(pair // len(texts), texts[pair % len(texts)]) for pair in pairs.tolist()]
            combined = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)[places]
        return combined
