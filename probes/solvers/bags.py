"""Examples of many rows each. A bag is one example's rows, and bags are read a tile at a time, with no padding."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.devices import send
from actdb.probes.solvers.features import Features
from actdb.probes.solvers.row_list import RowList
from actdb.probes.solvers.sources import Held, Streamed
from actdb.query.select.examples import ExampleRows
from actdb.query.select.stretches import Stretches

# In a tile. On a CPU it is still in the cache when the gradient needs it again.
_TILE_VALUES = {"cpu": 1 << 21, "cuda": 1 << 26}
_LEAST_TILE_ROWS = 256


@dataclass(frozen=True)
class Bags:
    """As a `Source`, it gives each example's mean row. A list of examples has their numbers as its rows."""

    read: Callable[[NDArray], Tensor]  # the rows at some places, less the shift
    starts: NDArray  # the place of each example's first row
    lengths: NDArray
    shift: Tensor

    @classmethod
    def of(cls, examples: ExampleRows, device: torch.device, memory: int) -> Self:
        """A CPU reads the store as fast as it would a copy, so only a GPU holds the rows."""
        rows = RowList.of([Stretches(examples.stretches.table.select(["array", "row", "length"]))])
        streamed = Streamed.of(examples.stored_arrays, rows, device)
        source = streamed.held_if_small(rows, memory) if device.type == "cuda" else streamed

        def read(places: NDArray) -> Tensor:
            if isinstance(source, Held):
                return Features(source.values, source.shift).take(places)
            return Features(examples.handles(places), source.shift).take(np.arange(len(places)))

        return cls(read, examples.starts, examples.lengths, source.shift)

    @classmethod
    def of_single_rows(cls, features: Features) -> Self:
        return cls(features.take, np.arange(len(features)), np.ones(len(features), np.int64), features.shift)

    def __len__(self) -> int:
        return len(self.starts)

    def only(self, examples: NDArray) -> Self:
        return replace(self, starts=self.starts[examples], lengths=self.lengths[examples])

    def last_rows(self) -> Self:
        return replace(self, starts=self.starts + self.lengths - 1, lengths=np.ones_like(self.lengths))

    def tile_rows(self, n_outputs: int = 0) -> int:
        """`n_outputs` numbers are made of each row."""
        return max(_LEAST_TILE_ROWS, _TILE_VALUES[self.shift.device.type] // max(len(self.shift), n_outputs))

    def tiles(self, n_rows: int) -> Iterator[tuple[NDArray, NDArray]]:
        """The places of all rows, `n_rows` at a time, and the example of each. An example may span tiles."""
        ends = self.lengths.cumsum()
        for start in range(0, int(ends[-1]), n_rows):
            first, last = ends.searchsorted([start, start + n_rows - 1], "right")
            own = slice(first, last + 1)
            begins = ends[own] - self.lengths[own]
            places, owners = expand_ranges(begins.clip(start), ends[own].clip(max=start + n_rows))
            yield places + (self.starts[own] - begins)[owners], owners + first

    def features(self, place: slice, stretches: Stretches) -> Features:
        own, device = self.only(stretches.row_numbers()), self.shift.device
        sums = self.shift.new_zeros(len(own), len(self.shift))
        for places, owners in own.tiles(self.tile_rows()):
            sums.index_add_(0, send(owners, device), self.read(places))
        return Features(sums.div_(send(own.lengths, device)[:, None]), self.shift)
