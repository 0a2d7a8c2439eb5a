"""Second moments by group, in float64 on any device.

Each group is centred on its first row, its `shift`. Otherwise rows far from zero would give huge sums of squares, and
the variance would be lost in rounding when the squared mean is taken from them.
"""

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb.query.reduce.products import add_upper_product, mirror_upper
from actdb.query.scan.handles import Handles
from actdb.query.scan.sums import Sums
from actdb.query.scan.tiles import gather, tiles

_PRODUCT_ROWS = 2048


class SecondMoments:
    """Call `add` for all rows, then `finish`, which also fills in `sums`, then `take` for each group.

    `full` asks for products between dimensions and not just squares. `other_width` makes those a cross-covariance.
    """

    def __init__(self, sums: Sums, full: bool, other_width: int | None, device: torch.device) -> None:
        self._sums, self._full, self._paired = sums, full, bool(other_width)
        n_groups, width = sums.totals.shape
        self._shift = torch.zeros(n_groups, width, dtype=torch.float64, device=device)
        self._totals = torch.zeros_like(self._shift)
        self._seen = np.zeros(n_groups, bool)
        self._other_shift, self._other_totals = self._shift.new_zeros(2, n_groups, other_width or 0)
        self._squares = self._shift.new_zeros(n_groups, 0 if full else width)
        # One tensor a group, so that each is freed as soon as the caller has done with it.
        self._products = {g: self._shift.new_zeros(width, other_width or width) for g in range(n_groups) if full}

    def add(self, handles: Handles, groups: NDArray, other: Handles | None) -> None:
        self._sums.count_norms(handles.norms(), groups)
        present, firsts = np.unique(groups, return_index=True)
        is_new = ~self._seen[present]
        new, firsts = present[is_new], firsts[is_new]
        self._seen[new] = True
        self._shift[new] = self._read(handles[firsts], self._shift)
        if other is not None:
            self._other_shift[new] = self._read(other[firsts], self._other_shift)
        if not self._full:
            for _, place, tile in tiles(handles):
                tile_groups = torch.tensor(groups[place], device=self._shift.device)
                centred = torch.from_numpy(tile).to(self._shift.device) - self._shift[tile_groups]
                self._totals.index_add_(0, tile_groups, centred)
                self._squares.index_add_(0, tile_groups, centred.square_())
            return
        order = np.argsort(groups, kind="stable")
        for group, members in zip(present, np.split(order, groups[order].searchsorted(present[1:])), strict=True):
            for piece in np.split(members, range(_PRODUCT_ROWS, len(members), _PRODUCT_ROWS)):
                self._multiply(group, handles[piece], None if other is None else other[piece])

    def _read(self, handles: Handles, like: Tensor) -> Tensor:
        return torch.from_numpy(gather(handles, like.shape[1])).to(like.device).double()

    def _multiply(self, group: int, handles: Handles, other: Handles | None) -> None:
        x = self._read(handles, self._shift).sub_(self._shift[group])
        self._totals[group] += x.sum(0)
        if other is not None:
            y = self._read(other, self._other_shift).sub_(self._other_shift[group])
            self._other_totals[group] += y.sum(0)
            self._products[group].addmm_(x.T, y)
        else:
            add_upper_product(self._products[group], x)

    def finish(self) -> None:
        """Make the sums centred on each group's mean, rather than on its first row."""
        totals = self._totals
        other_totals = self._other_totals if self._paired else totals
        counts = torch.from_numpy(self._sums.counts).to(totals)[:, None]
        if not self._full:
            self._squares.sub_(totals**2 / counts).clamp_(min=0)
        for group, product in self._products.items():
            if not self._paired:
                mirror_upper(product)
            product.addr_(totals[group], other_totals[group], alpha=-1 / float(counts[group]))
        self._sums.totals[:] = (totals + self._shift * counts).cpu().numpy()
        self._other_shift += self._other_totals / counts

    def take(self, group: int) -> tuple[NDArray | None, NDArray]:
        """The mean of the paired rows, if there are any, and the centred sums of squares or products."""
        scatter = self._products.pop(group) if self._full else self._squares[group]
        other_mean = self._other_shift[group].cpu().numpy() if self._paired else None
        return other_mean, scatter.cpu().numpy()
