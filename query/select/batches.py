"""Feeding a training loop from disk.

A shuffle has two levels, so that reads stay large: blocks of neighbouring rows are drawn at random into a
buffer, and the buffer's rows are shuffled. A selection that fits the buffer gets a uniform shuffle.
"""

import math
import weakref
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, check_count
from actdb._util.scratch import Scratch
from actdb.query.scan.handles import Handles, StoredArrays, array_id
from actdb.query.scan.tiles import common_encoding, gather, widen
from actdb.query.select.rowset import RowSet
from actdb.store.format.encodings import DISK_TYPES

_BUFFER_BYTES = 256 << 20
_BUFFER_ROWS = 1 << 18
_BLOCKS_PER_BUFFER = 4096


class Epochs:
    """Passes over a selection. Its handles and columns go to a temporary file, so that workers need no DuckDB."""

    def __init__(self, rows: RowSet, names: list[str], batch_size: int, shuffle: bool, seed: int) -> None:
        check_count("batch_size", batch_size)
        check_count("seed", seed, 0)
        if "act" in names:
            raise Error("columns cannot hold 'act': every batch has it already. Leave it out.")
        self.batch_size, self.n_rows = batch_size, rows.n_rows
        self._names, self._shuffle, self._seed = names, shuffle, seed
        self._width, self._encoding = rows.width, common_encoding(rows.stored_arrays)
        self._stored_arrays = StoredArrays({array_id(s.values.run, s.values.spec): s for s in rows.stored_arrays})
        # The buffer's size ignores the memory budget, so that a seed gives the same order on every machine.
        buffer_rows = min(_BUFFER_ROWS, _BUFFER_BYTES // max(1, self._width * DISK_TYPES[self._encoding].itemsize))
        self._buffer_rows = max(1, buffer_rows // batch_size) * batch_size
        self._block_rows = 1 if self.n_rows <= self._buffer_rows else max(1, buffer_rows // _BLOCKS_PER_BUFFER)
        scratch = Scratch()
        weakref.finalize(self, scratch.close)  # not an attribute, since workers are sent a copy of this object
        self._path = scratch.path / "rows.arrow"
        with self._path.open("wb") as file:
            writer = None
            for _, batch in rows.stream(rows.ordered(names)):
                writer = writer or pa.ipc.new_stream(file, batch.schema)
                writer.write_batch(batch)

    def batches(self, epoch: int = 0, span: range | None = None) -> Iterator[dict[str, NDArray]]:
        """The batches that make up a span of an epoch's rows."""
        span = range(self.n_rows) if span is None else span
        if not span:
            return
        with pa.memory_map(str(self._path)) as file:
            index = pa.ipc.open_stream(file).read_all()
        # NumPy turns NULL into NaN. Cast such columns whole, or only the batches with a NULL would hold floats.
        for i, column in enumerate(index.columns):
            if column.null_count and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
                index = index.set_column(i, index.column_names[i], column.cast(pa.float64(), safe=False))
        if not self._shuffle:
            for start in span[:: self.batch_size]:
                entries = index[start : min(start + self.batch_size, span.stop)]
                yield self._batch(gather(self._handles(entries), self._width), entries)
            return
        blocks = np.random.default_rng([self._seed, epoch]).permutation(math.ceil(self.n_rows / self._block_rows))
        buffer = None
        for start in span[:: self._buffer_rows]:
            places = self._places(blocks, start, min(start + self._buffer_rows, span.stop))
            entries = _take_sorted(index, np.sort(places))
            reused = None if buffer is None else buffer[: len(entries)]
            buffer = gather(self._handles(entries), self._width, self._encoding, reused)
            order = np.random.default_rng([self._seed, epoch, start + 1]).permutation(len(entries))
            entries = entries.take(order)
            for first in range(0, len(order), self.batch_size):
                chosen = slice(first, first + self.batch_size)
                yield self._batch(widen(buffer, order[chosen]), entries[chosen])

    def _places(self, blocks: NDArray, start: int, stop: int) -> NDArray:
        """Lay the blocks end to end in this order. Where in the selection are the rows from `start` to `stop`?"""
        size = self._block_rows
        positions = np.arange(start, stop)
        # The selection's last block is short. Positions after it skip its missing rows, as if all blocks were full.
        n_missing = len(blocks) * size - self.n_rows
        short_block_end = (blocks.argmax() + 1) * size - n_missing
        positions[positions >= short_block_end] += n_missing
        return np.asarray(blocks[positions // size] * size + positions % size)

    def _handles(self, entries: pa.Table) -> Handles:
        return Handles(self._stored_arrays, entries["_array"].to_numpy(), entries["_row"].to_numpy())

    def _batch(self, vectors: NDArray, entries: pa.Table) -> dict[str, NDArray]:
        columns = {name: np.array(entries[f"c{i}"].to_numpy()) for i, name in enumerate(self._names)}
        return {"act": vectors, **columns}


def _take_sorted(table: pa.Table, places: NDArray) -> pa.Table:
    """Take ascending rows batch by batch, since `Table.take` would first copy every column whole."""
    pieces = []
    start = 0
    for batch in table.to_batches():
        first, last = places.searchsorted([start, start + len(batch)])
        pieces.append(batch.take(places[first:last] - start))
        start += len(batch)
    return pa.Table.from_batches(pieces).combine_chunks()
