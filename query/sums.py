"""Sums of rows by group, and telling when a few huge rows decide a mean."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from actdb.query.handles import Handles
from actdb.query.tiles import TILE_VALUES, stored_tiles
from actdb.store.encodings import NDArray

# Norms are counted in half-octave bins, taken from the leading bits of a float32, from 2**-16 up.
_BINS = 96
_FIRST_BIN = (127 - 16) * 2
_BIN_NORMS = ((np.arange(_BINS, dtype=np.int32) + _FIRST_BIN << 22) + (1 << 21)).view(np.float32).astype(np.float64)
_OUTLIER_BINS = 5
_DOMINANT_SHARE = 0.2
_CPU = torch.device("cpu")


def sum_by_group(tile: Tensor, groups: NDArray) -> tuple[Tensor, Tensor]:
    """The groups that a float32 tile holds, and their sums as float64."""
    order = (groups.astype(np.uint16) if groups.max() < 1 << 16 else groups).argsort(kind="stable")  # by radix
    ordered = groups[order]
    starts = np.concatenate([[0], np.flatnonzero(ordered[1:] != ordered[:-1]) + 1])
    indices, offsets, owners = (torch.from_numpy(a).to(tile.device) for a in (order, starts, ordered[starts]))
    return owners, embedding_bag(indices, tile, offsets, mode="sum").double()


def add_upper_product(product: Tensor, rows: Tensor) -> None:
    """Add rows.T @ rows, but only the blocks on and above the diagonal: about half the work."""
    for block in _blocks(len(product)):
        product[block, block.start :].addmm_(rows[:, block].T, rows[:, block.start :])


def mirror_upper(product: Tensor) -> Tensor:
    for block in _blocks(len(product)):
        product[block.stop :, block] = product[block, block.stop :].T
    return product


def _blocks(width: int) -> list[slice]:
    cuts = np.linspace(0, width, min(8, max(1, width // 128)) + 1).astype(int)
    return [slice(start, stop) for start, stop in pairwise(cuts.tolist())]


class Sums:
    """Each tile is summed in float32, and the tiles in float64."""

    def __init__(self, n_groups: int, width: int, device: torch.device = _CPU) -> None:
        self.totals = torch.zeros(n_groups, width, dtype=torch.float64, device=device)
        self._histogram = np.zeros((n_groups, _BINS), np.int64)
        self._lock = threading.Lock()

    @staticmethod
    def bytes_per_group(width: int) -> int:
        return 8 * (width + _BINS)

    @property
    def counts(self) -> NDArray:
        return np.asarray(self._histogram.sum(axis=1))

    def means(self) -> Tensor:
        return self.totals.cpu() / torch.from_numpy(self.counts.clip(1))[:, None]

    def add(self, handles: Handles, groups: NDArray) -> None:
        for _, place, rows in handles.by_array():
            key = handles.arrays[place][:1]
            ordered, owners = Handles(handles.sources, np.broadcast_to(key, rows.shape), rows), groups[place]
            n_threads = min(torch.get_num_threads(), 1 + len(rows) * self.totals.shape[1] // (8 * TILE_VALUES))
            shares = [slice(a, b) for a, b in pairwise(np.linspace(0, len(rows), n_threads + 1).astype(int))]
            with ThreadPoolExecutor(n_threads) as pool:
                list(pool.map(self._add_share, [ordered[s] for s in shares], [owners[s] for s in shares]))

    def count_norms(self, handles: Handles, groups: NDArray) -> None:
        bins = ((handles.norms().view(np.int32) >> 22) - _FIRST_BIN).clip(0, _BINS - 1)
        with self._lock:
            np.add.at(self._histogram.reshape(-1), groups * _BINS + bins, 1)

    def _add_share(self, handles: Handles, groups: NDArray) -> None:
        self.count_norms(handles, groups)
        for _, place, tile in stored_tiles(handles):
            owners, partial = sum_by_group(tile.to(self.totals.device).float(), groups[place])
            with self._lock:
                self.totals.index_add_(0, owners, partial)

    def outlier_notices(self) -> list[str]:
        """A warning if, in some group, rows far above the median norm weigh much beside the whole sum."""
        counts = self.counts
        medians = (2 * self._histogram.cumsum(axis=1) >= counts[:, None]).argmax(axis=1)
        outliers = np.where(np.arange(_BINS) >= medians[:, None] + _OUTLIER_BINS, self._histogram, 0)
        shares = outliers @ _BIN_NORMS / self.totals.norm(dim=1).cpu().numpy().clip(1e-30)
        if not len(shares) or shares.max() < _DOMINANT_SHARE:
            return []
        worst = shares.argmax()
        median = _BIN_NORMS[medians[worst]]
        return [
            f"A mean is dominated by norm outliers: {outliers[worst].sum():,} of its {counts[worst]:,} rows have "
            f"norms far above the median of about {median:.2g}. To leave them out, add: AND norm(act) < "
            f"{4 * median:.2g}"
        ]
