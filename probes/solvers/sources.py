"""Where a probe's vectors come from: held in memory if they fit, else streamed from the store at every pass."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb.probes.solvers.features import Features
from actdb.probes.solvers.row_list import RowList
from actdb.query.scan.handles import StoredArrays, common_width
from actdb.query.scan.tiles import common_encoding, gather
from actdb.query.scan.upload import upload_tiles
from actdb.query.select.stretches import Stretches

_MOST_HELD_BYTES = 1 << 30
_UPLOAD_ROWS = 1 << 16
_ROWS_FOR_SHIFT = 63


class Source(Protocol):
    @property
    def shift(self) -> Tensor:
        """A typical row, on the device."""

    def features(self, place: slice, stretches: Stretches) -> Features:
        """The vectors of one piece of a list of rows."""


@dataclass(frozen=True)
class Held:
    """The vectors of one list of rows, in its order."""

    values: Tensor
    shift: Tensor

    @classmethod
    def given(cls, rows: NDArray, device: torch.device) -> Self:
        values = torch.tensor(np.ascontiguousarray(rows), device=device)
        shift = _typical(values[_drawn_rows(len(values))])
        return cls((values - shift).float(), shift)

    def features(self, place: slice, stretches: Stretches) -> Features:
        return Features(self.values[place], self.shift)

    def take(self, places: NDArray) -> "Held":
        return Held(self.values.index_select(0, send(places, self.shift.device)), self.shift)


@dataclass(frozen=True)
class Streamed:
    stored_arrays: StoredArrays
    shift: Tensor

    @classmethod
    def of(cls, stored_arrays: StoredArrays, rows: RowList, device: torch.device) -> Self:
        drawn = rows.take(_drawn_rows(rows.n_rows)).handles(stored_arrays)
        sample = gather(drawn, common_width(list(stored_arrays.values())))
        return cls(stored_arrays, _typical(torch.from_numpy(sample)).to(device))

    def features(self, place: slice, stretches: Stretches) -> Features:
        return Features(stretches.handles(self.stored_arrays), self.shift)

    def held_if_small(self, rows: RowList, memory: int) -> "Held | Streamed":
        """`memory` is the budget, in bytes."""
        if self.shift.is_cuda:
            return self._held_on_gpu(rows)
        width = len(self.shift)
        if torch.float32.itemsize * width * rows.n_rows > min(memory // 4, _MOST_HELD_BYTES):
            return self
        held = np.empty((rows.n_rows, width), np.float32)
        for place, stretches in rows.pieces():
            gather(stretches.handles(self.stored_arrays), width, out=held[place])
        return Held(torch.from_numpy(held).sub_(self.shift), self.shift)

    def _held_on_gpu(self, rows: RowList) -> "Held | Streamed":
        """As float32, whose passes are the quickest; else as stored; else, if even those do not fit, streamed."""
        device, width = self.shift.device, len(self.shift)
        # The driver counts what torch has cached, such as the last layer's rows, as used, but we can have it.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room = (torch.cuda.mem_get_info(device)[0] + cached) // 2
        stored = getattr(torch, common_encoding(list(self.stored_arrays.values())))
        dtype = next((one for one in (torch.float32, stored) if one.itemsize * width * rows.n_rows <= room), None)
        if dtype is None:
            return self
        held = self.shift.new_empty(rows.n_rows, width, dtype=dtype)
        for piece, stretches in rows.pieces():
            for place, tile in upload_tiles(stretches.handles(self.stored_arrays), width, device, _UPLOAD_ROWS):
                if dtype == torch.float32:
                    torch.sub(tile, self.shift, out=held[piece][place])
                else:
                    held[piece][place] = tile
        return Held(held, self.shift)


@dataclass(frozen=True)
class FromColumns:
    """Some numeric columns of the stretches, in place of stored vectors."""

    names: list[str]
    shift: Tensor

    @classmethod
    def of(cls, names: list[str], rows: RowList, device: torch.device) -> Self:
        return cls(names, _typical(_stacked(names, rows.take(_drawn_rows(rows.n_rows)), device)))

    def features(self, place: slice, stretches: Stretches) -> Features:
        return Features((_stacked(self.names, stretches, self.shift.device) - self.shift).float(), self.shift)


def _stacked(names: list[str], stretches: Stretches, device: torch.device) -> Tensor:
    values = np.column_stack([stretches[name].astype(np.float64) for name in names])
    return torch.tensor(stretches.for_each_row(values), device=device)


def _drawn_rows(n_rows: int) -> NDArray:
    return np.sort(np.random.default_rng(0).integers(n_rows, size=_ROWS_FOR_SHIFT))


def _typical(sample: Tensor) -> Tensor:
    # The median ignores outliers, and is exactly the value of a dimension that is constant or mostly so.
    return sample.median(dim=0).values
