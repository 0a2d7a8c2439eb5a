"""Sums of rows by group, and telling when a few huge rows decide a mean."""

import numpy as np

from actdb._util.arrays import NDArray
from actdb.query.scan.handles import Handles, sub_index
from actdb.query.scan.native import BIN_SHIFT, add_rows, count_bins
from actdb.query.scan.tiles import check_width, n_threads_for, run_on_threads
from actdb.query.scan.widening import for_numba

# Each group keeps a histogram of its rows' norms, with two bins for each power of two, from 2**-16 up.
_BINS = 96
_FLOAT32_BIAS = 127
_FIRST_BIN = 2 * (_FLOAT32_BIAS - 16)
_BIN_STARTS = (np.arange(_BINS, dtype=np.int32) + _FIRST_BIN) << BIN_SHIFT  # as the bits of a float32
_BIN_NORMS = (_BIN_STARTS + (1 << BIN_SHIFT) // 2).view(np.float32).astype(np.float64)  # the middle of each bin
_OUTLIER_BINS = 5  # this many bins above the median is about six times its norm
_DOMINANT_SHARE = 0.2  # outliers get a notice when their norms add up to this share of the sum's norm


class Sums:
    """Float64 totals, on the CPU: adding rows costs less than copying them to a GPU."""

    def __init__(self, n_groups: int, width: int) -> None:
        self.totals = np.zeros((n_groups, width))
        self._histogram = np.zeros((n_groups, _BINS), np.int64)

    @staticmethod
    def bytes_per_group(width: int) -> int:
        return 8 * (width + _BINS)

    @property
    def counts(self) -> NDArray:
        return np.asarray(self._histogram.sum(axis=1))

    def means(self) -> NDArray:
        return np.asarray(self.totals / self.counts.clip(1)[:, None])

    def add(self, handles: Handles, groups: NDArray) -> None:
        """Add rows, given each one's group. Threads take the chunks in turn, each into sums of its own."""
        n_threads = n_threads_for(len(handles) * self.totals.shape[1], self.totals.nbytes + self._histogram.nbytes)
        per_thread = [self, *(Sums(*self.totals.shape) for _ in range(n_threads - 1))]
        pieces = [
            (stored_array, chunk, sub_index(places, part), offsets)
            for stored_array, places, rows in handles.by_array()
            for chunk, part, offsets in stored_array.values.by_chunk(rows)
        ]

        def work(thread: int, i: int) -> None:
            stored_array, chunk, place, offsets = pieces[i]
            check_width(stored_array, stored_array.values.spec.width, "another row", self.totals.shape[1])
            chunk_groups = groups[place]
            add_rows(
                for_numba(stored_array.values.fetch(chunk, offsets)), offsets, chunk_groups, per_thread[thread].totals
            )
            per_thread[thread].count_norms(stored_array.chunk_norms(chunk, offsets), chunk_groups)

        run_on_threads(range(len(pieces)), n_threads, work)
        for other in per_thread[1:]:
            self.merge(other, slice(None))

    def merge(self, other: "Sums", groups: slice | NDArray) -> None:
        """Add other sums, whose groups are these `groups` of ours."""
        self.totals[groups] += other.totals
        self._histogram[groups] += other._histogram

    def regrouped(self, new_groups: NDArray) -> "Sums":
        """These sums with some groups joined. `new_groups` gives each group's new number."""
        joined = Sums(new_groups.max() + 1, self.totals.shape[1])
        np.add.at(joined.totals, new_groups, self.totals)
        np.add.at(joined._histogram, new_groups, self._histogram)
        return joined

    def count_norms(self, norms: NDArray, groups: NDArray) -> None:
        count_bins(norms.view(np.int32), _FIRST_BIN, groups, self._histogram)

    def outlier_notices(self) -> list[str]:
        """A notice about the worst group, if rows with norms far above the median pull its mean much."""
        counts = self.counts
        median_bins = (2 * self._histogram.cumsum(axis=1) >= counts[:, None]).argmax(axis=1)
        outliers = np.where(np.arange(_BINS) >= median_bins[:, None] + _OUTLIER_BINS, self._histogram, 0)
        shares = outliers @ _BIN_NORMS / np.linalg.norm(self.totals, axis=1).clip(1e-30)
        if not len(shares) or shares.max() < _DOMINANT_SHARE:
            return []
        worst = shares.argmax()
        median = _BIN_NORMS[median_bins[worst]]
        return [
            f"A mean is dominated by norm outliers: {outliers[worst].sum():,} of its {counts[worst]:,} rows have "
            f"norms far above the median of about {median:.2g}. To leave them out, add: AND relative_norm(act) < 4"
        ]
