"""The rows that a probe learns from: held in memory if they fit, else streamed from the store at every pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from actdb.query.handles import Handles, common_width
from actdb.query.tiles import TILE_VALUES, gather
from actdb.store.encodings import NDArray

_MOST_HELD_BYTES = 1 << 30


@dataclass(frozen=True)
class Features:
    """Rows less `shift`, a typical row. Every fit has an intercept, so the shift changes nothing but rounding."""

    source: Tensor | Handles
    shift: Tensor
    memory: int

    @classmethod
    def stored(cls, handles: Handles, device: torch.device, memory: int) -> Self:
        width = common_width(handles.distinct())
        shift = _typical(torch.from_numpy(gather(handles[_spread(len(handles))], width))).to(device)
        room = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else min(memory // 4, _MOST_HELD_BYTES)
        streamed = cls(handles, shift, memory)
        if 4 * width * len(handles) > room:
            return streamed
        if device.type == "cpu":
            return cls(torch.from_numpy(gather(handles, width)).sub_(shift), shift, memory)
        held = shift.new_empty(len(handles), width)
        for place, tile in streamed.tiles():
            held[place] = tile
        return cls(held, shift, memory)

    @classmethod
    def given(cls, rows: NDArray, device: torch.device, memory: int) -> Self:
        values = torch.tensor(np.ascontiguousarray(rows), device=device)
        shift = _typical(values[_spread(len(values))])
        return cls((values - shift).float(), shift, memory)

    def __len__(self) -> int:
        return len(self.source)

    @property
    def width(self) -> int:
        return len(self.shift)

    @property
    def device(self) -> torch.device:
        return self.shift.device

    def tiles(self, rows: NDArray | None = None) -> Iterator[tuple[slice, Tensor]]:
        """One pass over all rows, or the given ones. A tile is valid until the next."""
        n_rows = len(self) if rows is None else len(rows)
        step = max(512, TILE_VALUES * (1 if self.device.type == "cpu" else 32) // self.width)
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
        return self._read(rows, None)

    def subset(self, rows: NDArray) -> "Features":
        return Features(
            self.take(rows) if isinstance(self.source, Tensor) else self.source[rows], self.shift, self.memory
        )

    def raw(self, rows: NDArray) -> NDArray:
        return (self.take(rows) + self.shift).cpu().numpy()

    def _read(self, rows: slice | NDArray, buffer: NDArray | None) -> Tensor:
        if isinstance(self.source, Handles):
            return torch.from_numpy(gather(self.source[rows], self.width, out=buffer)).to(self.device).sub_(self.shift)
        if isinstance(rows, slice):
            return self.source[rows]
        return self.source.index_select(0, torch.as_tensor(rows, device=self.device))


def _spread(n_rows: int) -> NDArray:
    return np.sort(np.random.default_rng(0).integers(n_rows, size=63))


def _typical(sample: Tensor) -> Tensor:
    # The median ignores outliers, and is exactly the value of a dimension that is constant or mostly so.
    return sample.median(dim=0).values
