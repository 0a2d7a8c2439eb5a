"""One-pass reductions by group. Groups are taken in waves, as many at a time as the memory budget holds."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from actdb.query.groups import Groups, Pairs
from actdb.query.handles import Handles
from actdb.query.moments import Moments
from actdb.query.rowset import RowSet
from actdb.query.sums import Sums, add_upper_product, mirror_upper
from actdb.query.tiles import gather, stored_tiles
from actdb.store.devices import choose_device
from actdb.store.encodings import NDArray
from actdb.store.errors import Error, check_choice, format_bytes, notify

_PRODUCT_ROWS = 2048


def reduce_groups(rows: RowSet, up_to: str, by: list[str], other: RowSet | None, device_name: str) -> Iterator[Moments]:
    check_choice("up_to", up_to, ["covariance"] if other else ["mean", "variance", "covariance"])
    device = choose_device(device_name)
    pairs = Pairs.of(rows, other, by) if other else None
    query = f"SELECT * EXCLUDE (alike) FROM {pairs.table}" if pairs else rows.select(by)
    groups = Groups(rows, by, query)
    widths = groups.widths()
    budget = rows.session.memory // 4
    if device.type == "cuda":
        budget = min(budget, torch.cuda.mem_get_info(device)[0] // 2)

    def size(width: int) -> int:
        second = {"mean": 0, "variance": 2, "covariance": 3 + (pairs.other_width if pairs else width)}[up_to]
        return 2 * Sums.bytes_per_group(width) + 8 * width * second

    if size(max(widths)) > budget:
        raise Error(
            f"The {up_to} of rows {max(widths):,} wide needs a memory budget of {format_bytes(4 * size(max(widths)))}. "
            "Raise it with actdb.open(path, memory=...)."
        )

    def wave(wanted: range) -> Iterator[Moments]:
        width = widths[wanted.start]
        sums = Sums(len(wanted), width, device)
        spread = None if up_to == "mean" else _Spread(sums, up_to == "covariance", pairs.other_width if pairs else None)
        for handles, batch in rows.stream(groups.numbered(query, wanted)):
            owners = batch["_group"].to_numpy() - wanted.start
            if spread:
                spread.add(handles, owners, rows.handles_in(batch, "other") if pairs else None)
            else:
                sums.add(handles, owners)
        groups.check_counts(wanted, sums.counts)
        if spread:
            spread.finish()
        for notice in sums.outlier_notices():
            notify(notice)
        means = sums.means().numpy()
        for i, group in enumerate(wanted):
            rest = spread.take(i) if spread else (None, None)
            yield Moments(groups.key(group), int(groups.counts[group]), means[i], *rest)

    def waves() -> Iterator[Moments]:
        start = 0
        while start < len(groups):
            most = min(len(groups), start + budget // size(widths[start]))
            stop = next((g for g in range(start, most) if widths[g] != widths[start]), most)
            yield from wave(range(start, stop))
            start = stop

    return waves()


class _Spread:
    """Second moments in float64. Each group is centred on its first row, so that squaring loses nothing."""

    def __init__(self, sums: Sums, full: bool, other_width: int | None) -> None:
        self._sums, self._full, self._paired = sums, full, bool(other_width)
        n_groups, width = sums.totals.shape
        self._shift = torch.zeros_like(sums.totals)
        self._seen = np.zeros(n_groups, bool)
        self._other_shift, self._other_totals = sums.totals.new_zeros(2, n_groups, other_width or 0)
        self._squares = sums.totals.new_zeros(n_groups, 0 if full else width)
        # One tensor a group, so that each is freed as soon as the caller has done with it.
        self._products = {g: sums.totals.new_zeros(width, other_width or width) for g in range(n_groups) if full}

    def add(self, handles: Handles, groups: NDArray, other: Handles | None) -> None:
        self._sums.count_norms(handles, groups)
        present, firsts = np.unique(groups, return_index=True)
        new, firsts = present[~self._seen[present]], firsts[~self._seen[present]]
        self._seen[new] = True
        self._shift[new] = self._read(handles[firsts], self._shift)
        if other is not None:
            self._other_shift[new] = self._read(other[firsts], self._other_shift)
        if not self._full:
            for _, place, tile in stored_tiles(handles):
                owners = torch.tensor(groups[place], device=self._shift.device)
                centred = tile.to(self._shift.device) - self._shift[owners]
                self._sums.totals.index_add_(0, owners, centred)
                self._squares.index_add_(0, owners, centred.square_())
            return
        order = np.argsort(groups, kind="stable")
        for group, members in zip(present, np.split(order, groups[order].searchsorted(present[1:])), strict=True):
            for piece in np.split(members, range(_PRODUCT_ROWS, len(members), _PRODUCT_ROWS)):
                self._multiply(group, handles[piece], None if other is None else other[piece])

    def _read(self, handles: Handles, like: Tensor) -> Tensor:
        return gather(handles, like.shape[1]).to(like.device).double()

    def _multiply(self, group: int, handles: Handles, other: Handles | None) -> None:
        x = self._read(handles, self._shift).sub_(self._shift[group])
        self._sums.totals[group] += x.sum(0)
        if other is not None:
            y = self._read(other, self._other_shift).sub_(self._other_shift[group])
            self._other_totals[group] += y.sum(0)
            self._products[group].addmm_(x.T, y)
        else:
            add_upper_product(self._products[group], x)

    def finish(self) -> None:
        """Move from each group's first row to its mean."""
        totals = self._sums.totals
        counts = torch.from_numpy(self._sums.counts).to(totals)[:, None]
        if not self._full:
            self._squares.sub_(totals**2 / counts).clamp_(min=0)
        for group, product in self._products.items():
            if not self._paired:
                mirror_upper(product)
            product.addr_(
                totals[group],
                (self._other_totals if self._paired else totals)[group],
                alpha=-1 / float(counts[group]),
            )
        totals += self._shift * counts
        self._other_shift += self._other_totals / counts

    def take(self, group: int) -> tuple[NDArray | None, NDArray]:
        scatter = self._products.pop(group) if self._full else self._squares[group]
        return self._other_shift[group].cpu().numpy() if self._paired else None, scatter.cpu().numpy()
