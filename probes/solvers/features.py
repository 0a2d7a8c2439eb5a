"""The rows that a probe learns from: held in memory if they fit, else streamed from the store at every pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb.query.scan.handles import Handles, common_width
from actdb.query.scan.tiles import TILE_VALUES, common_encoding, gather
from actdb.query.scan.upload import upload_tiles

_MOST_HELD_BYTES = 1 << 30
# A GPU's tile is large, so that its kernels take longer than launching them, and leaves room for what is made from it.
_MOST_GPU_ROWS = 1 << 16
_TILES_PER_GPU = 64
_LEAST_CPU_ROWS = 512  # in a tile, however wide they are
_ROWS_FOR_SHIFT = 63
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Features:
    """Rows less `shift`, a typical row. Every fit has an intercept, so the shift changes nothing but rounding.

    Activations can have a mean far larger than their spread, which float32 sums of products would lose.
    `source` is the rows in float32 with the shift taken off, or in 16 bits as stored, or handles to stream them by.
    `memory` is the budget, in bytes.
    """

    source: Tensor | Handles
    shift: Tensor
    memory: int

    @classmethod
    def stored(cls, handles: Handles, device: torch.device, memory: int) -> Self:
        width = common_width(handles.distinct())
        shift = _typical(torch.from_numpy(gather(handles[_drawn_rows(len(handles))], width))).to(device)
        if device.type == "cuda":
            return cls(_held_on_gpu(handles, shift), shift, memory)
        if _FLOAT32_BYTES * width * len(handles) > min(memory // 4, _MOST_HELD_BYTES):
            return cls(handles, shift, memory)
        return cls(torch.from_numpy(gather(handles, width)).sub_(shift), shift, memory)

    @classmethod
    def given(cls, rows: NDArray, device: torch.device, memory: int) -> Self:
        values = torch.tensor(np.ascontiguousarray(rows), device=device)
        shift = _typical(values[_drawn_rows(len(values))])
        return cls((values - shift).float(), shift, memory)

    def __len__(self) -> int:
        return len(self.source)

    @property
    def width(self) -> int:
        return len(self.shift)

    @property
    def device(self) -> torch.device:
        return self.shift.device

    def tiles(self, rows: NDArray | None = None, most_gpu_rows: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """One pass over all rows, or the given ones: each tile's place among them, and its shifted rows.

        A tile is valid only until the next is asked for.
        """
        if self.device.type == "cpu":
            return self._cpu_tiles(rows)
        tile_bytes = torch.cuda.get_device_properties(self.device).total_memory // _TILES_PER_GPU
        return self._gpu_tiles(
            rows, max(1, min(most_gpu_rows or _MOST_GPU_ROWS, tile_bytes // (_FLOAT32_BYTES * self.width)))
        )

    def _gpu_tiles(self, rows: NDArray | None, step: int) -> Iterator[tuple[slice, Tensor]]:
        if isinstance(self.source, Handles):
            handles = self.source if rows is None else self.source[rows]
            for place, tile in upload_tiles(handles, self.width, self.device, step):
                yield place, tile - self.shift
            return
        n_rows = len(self) if rows is None else len(rows)
        chosen = None if rows is None else send(rows, self.device)
        for start in range(0, n_rows, step):
            place = slice(start, min(start + step, n_rows))
            tile = self.source[place] if chosen is None else self.source.index_select(0, chosen[place])
            yield place, tile if tile.dtype == torch.float32 else tile - self.shift

    def _cpu_tiles(self, rows: NDArray | None) -> Iterator[tuple[slice, Tensor]]:
        n_rows = len(self) if rows is None else len(rows)
        step = max(_LEAST_CPU_ROWS, TILE_VALUES // self.width)
        buffer = np.empty((min(step, n_rows), self.width), np.float32)
        for start in range(0, n_rows, step):
            place = slice(start, min(start + step, n_rows))
            yield place, self._read(place if rows is None else rows[place], buffer[: place.stop - start])

    def host_tiles(self, start: int, stop: int) -> Iterator[tuple[slice, NDArray]]:
        """A span of rows on the CPU, with no torch call, so that several threads can each take one."""
        if isinstance(self.source, Tensor):
            yield slice(start, stop), self.source.numpy()[start:stop]
            return
        step = max(1, TILE_VALUES // self.width)
        buffer = np.empty((step, self.width), np.float32)
        for first in range(start, stop, step):
            place = slice(first, min(first + step, stop))
            tile = gather(self.source[place], self.width, out=buffer[: place.stop - first])
            yield place, np.subtract(tile, self.shift.numpy(), out=tile)

    def take(self, rows: NDArray) -> Tensor:
        """A copy of some rows."""
        if self.device.type == "cpu":
            return self._read(rows, None)
        taken = torch.empty(len(rows), self.width, dtype=torch.float32, device=self.device)
        for place, tile in self.tiles(rows):
            taken[place] = tile
        return taken

    def subset(self, rows: NDArray) -> "Features":
        if isinstance(self.source, Handles):
            return Features(self.source[rows], self.shift, self.memory)
        return Features(self.source.index_select(0, send(rows, self.device)), self.shift, self.memory)

    def raw(self, rows: NDArray) -> NDArray:
        """Some rows with the shift put back."""
        return (self.take(rows) + self.shift).cpu().numpy()

    def _read(self, rows: slice | NDArray, buffer: NDArray | None) -> Tensor:
        if isinstance(self.source, Handles):
            return torch.from_numpy(gather(self.source[rows], self.width, out=buffer)).sub_(self.shift)
        if isinstance(rows, slice):
            return self.source[rows]
        return self.source.index_select(0, torch.as_tensor(rows))


def _held_on_gpu(handles: Handles, shift: Tensor) -> Tensor | Handles:
    """The rows as float32, whose passes are the quickest; else as stored; else, if even those do not fit, streamed."""
    device, width = shift.device, len(shift)
    # The driver counts what torch has cached, such as the last layer's rows, as used, but we can have it.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    room = (torch.cuda.mem_get_info(device)[0] + cached) // 2
    stored = getattr(torch, common_encoding(handles.distinct()))
    dtype = next(
        (candidate for candidate in (torch.float32, stored) if candidate.itemsize * width * len(handles) <= room), None
    )
    if dtype is None:
        return handles
    held = shift.new_empty(len(handles), width, dtype=dtype)
    for place, tile in upload_tiles(handles, width, device, _MOST_GPU_ROWS):
        if dtype == torch.float32:
            torch.sub(tile, shift, out=held[place])
        else:
            held[place] = tile
    return held


def _drawn_rows(n_rows: int) -> NDArray:
    return np.sort(np.random.default_rng(0).integers(n_rows, size=_ROWS_FOR_SHIFT))


def _typical(sample: Tensor) -> Tensor:
    # The median ignores outliers, and is exactly the value of a dimension that is constant or mostly so.
    return sample.median(dim=0).values
