"""Sums of rows by group, and telling when a few huge rows decide a mean."""

import numpy as np

from actdb._util.arrays import NDArray
from actdb.query.scan.handles import Handles, within
from actdb.query.scan.native import add_rows, count_bins, loadable
from actdb.query.scan.tiles import check_width, n_threads_for, share_out

# Norms are counted in half-octave bins, from 2**-16 up.
_BINS = 96
_FIRST_BIN = (127 - 16) * 2
_BIN_NORMS = ((np.arange(_BINS, dtype=np.int32) + _FIRST_BIN << 22) + (1 << 21)).view(np.float32).astype(np.float64)
_OUTLIER_BINS = 5
_DOMINANT_SHARE = 0.2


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
        """Threads take the chunks in turn, each into sums of its own."""
        n_threads = n_threads_for(len(handles) * self.totals.shape[1], self.totals.nbytes + self._histogram.nbytes)
        own = [self, *(Sums(*self.totals.shape) for _ in range(n_threads - 1))]
        pieces = [
            (source, chunk, within(places, part), offsets)
            for source, places, rows in handles.by_array()
            for chunk, part, offsets in source.values.by_chunk(rows)
        ]

        def work(thread: int, i: int) -> None:
            source, chunk, place, offsets = pieces[i]
            check_width(source, source.values.spec.width, "another row", self.totals.shape[1])
            owners = groups[place]
            add_rows(loadable(source.values.fetch(chunk, offsets)), offsets, owners, own[thread].totals)
            own[thread].count_norms(source.chunk_norms(chunk, offsets), owners)

        share_out(range(len(pieces)), n_threads, work)
        for helper in own[1:]:
            self.absorb(helper, slice(None))

    def absorb(self, other: "Sums", groups: slice | NDArray) -> None:
        self.totals[groups] += other.totals
        self._histogram[groups] += other._histogram

    def pooled(self, pools: NDArray) -> "Sums":
        """With groups joined: `pools` gives each group's new number."""
        joined = Sums(pools.max() + 1, self.totals.shape[1])
        np.add.at(joined.totals, pools, self.totals)
        np.add.at(joined._histogram, pools, self._histogram)
        return joined

    def count_norms(self, norms: NDArray, groups: NDArray) -> None:
        count_bins(norms.view(np.int32), _FIRST_BIN, groups, self._histogram)

    def outlier_notices(self) -> list[str]:
        """A warning if, in some group, rows far above the median norm weigh much beside the whole sum."""
        counts = self.counts
        medians = (2 * self._histogram.cumsum(axis=1) >= counts[:, None]).argmax(axis=1)
        outliers = np.where(np.arange(_BINS) >= medians[:, None] + _OUTLIER_BINS, self._histogram, 0)
        shares = outliers @ _BIN_NORMS / np.linalg.norm(self.totals, axis=1).clip(1e-30)
        if not len(shares) or shares.max() < _DOMINANT_SHARE:
            return []
        worst = shares.argmax()
        median = _BIN_NORMS[medians[worst]]
        return [
            f"A mean is dominated by norm outliers: {outliers[worst].sum():,} of its {counts[worst]:,} rows have "
            f"norms far above the median of about {median:.2g}. To leave them out, add: AND norm(act) < "
            f"{4 * median:.2g}"
        ]
