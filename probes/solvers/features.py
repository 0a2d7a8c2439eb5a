"""The vectors of some rows, read a tile at a time from memory or from the store."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb.probes.solvers.native import subtract_row
from actdb.query.scan.handles import Handles
from actdb.query.scan.tiles import TILE_VALUES, gather
from actdb.query.scan.upload import upload_tiles

# A GPU's tile is large, so that its kernels take longer than launching them, and leaves room for what is made from it.
_MOST_GPU_ROWS = 1 << 16
_TILES_PER_GPU = 64
_LEAST_CPU_ROWS = 512  # in a tile, however wide they are
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Features:
    """Rows less `shift`, a typical row. Every fit has an intercept, so the shift changes nothing but rounding.

    Activations can have a mean far larger than their spread, which float32 sums of products would lose.
    `source` is the rows in float32 with the shift taken off, or in 16 bits as stored, or handles to stream them by.
    """

    source: Tensor | Handles
    shift: Tensor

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

    def host_tiles(self) -> Iterator[tuple[slice, NDArray]]:
        """All rows on the CPU, in the calling thread alone."""
        if isinstance(self.source, Tensor):
            yield slice(0, len(self)), self.source.numpy()
            return
        step = max(1, TILE_VALUES // self.width)
        buffer = np.empty((step, self.width), np.float32)
        for start in range(0, len(self), step):
            place = slice(start, min(start + step, len(self)))
            tile = gather(self.source[place], self.width, out=buffer[: place.stop - start], n_threads=1)
            subtract_row(tile, self.shift.numpy())
            yield place, tile

    def take(self, rows: NDArray) -> Tensor:
        """A copy of some rows."""
        if self.device.type == "cpu":
            return self._read(rows, None)
        taken = torch.empty(len(rows), self.width, dtype=torch.float32, device=self.device)
        for place, tile in self.tiles(rows):
            taken[place] = tile
        return taken

    def raw(self, rows: NDArray) -> NDArray:
        """Some rows with the shift put back."""
        return (self.take(rows) + self.shift).cpu().numpy()

    def _read(self, rows: slice | NDArray, buffer: NDArray | None) -> Tensor:
        if isinstance(self.source, Handles):
            return torch.from_numpy(gather(self.source[rows], self.width, out=buffer)).sub_(self.shift)
        if isinstance(rows, slice):
            return self.source[rows]
        return self.source.index_select(0, torch.as_tensor(rows))
