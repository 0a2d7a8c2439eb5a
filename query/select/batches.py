"""Feeding a training loop from disk.

A shuffle has two levels, so that reads stay large: blocks of neighbouring rows are drawn at random into a
buffer, and the buffer's rows are shuffled. A selection that fits the buffer gets a uniform shuffle.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.errors import Error, check_count
from actdb._util.scratch import Scratch
from actdb.query.scan.handles import Handles, StoredArrays, array_id
from actdb.query.scan.tiles import common_encoding, gather, widen
from actdb.query.select.examples import ExampleRows
from actdb.query.select.rowset import RowSet
from actdb.query.select.stretches import Stretches
from actdb.store.files import writing_to
from actdb.store.format.encodings import DISK_TYPES

_BUFFER_BYTES = 256 << 20
_BUFFER_ROWS = 1 << 18
_BLOCKS_PER_BUFFER = 4096
# Past this many rows, narrow ones get a larger buffer and so larger blocks, since most reads would go to the disk.
_MANY_ROWS, _BUFFER_ROWS_OF_MANY = 1 << 26, 1 << 22
_LINES_PER_WRITE = 1 << 20
_BYTES_PER_WRITE = 64 << 20


class Epochs:
    """Passes over a selection. Its stretches go to a temporary file, so that workers need no DuckDB."""

    def __init__(self, rows: RowSet, names: list[str], batch_size: int, shuffle: bool, seed: int) -> None:
        _check(names, batch_size, seed)
        self.batch_size, self.n_rows = batch_size, rows.n_rows
        self._names, self._shuffle, self._seed = names, shuffle, seed
        self._width, self._encoding = rows.width, common_encoding(rows.stored_arrays)
        self._stored_arrays = StoredArrays({array_id(s.values.run, s.values.spec): s for s in rows.stored_arrays})
        # The buffer's size ignores the memory budget, so that a seed gives the same order on every machine.
        most_rows = _BUFFER_ROWS_OF_MANY if self.n_rows > _MANY_ROWS else _BUFFER_ROWS
        buffer_rows = min(most_rows, _BUFFER_BYTES // max(1, self._width * DISK_TYPES[self._encoding].itemsize))
        self._buffer_rows = max(1, buffer_rows // batch_size) * batch_size
        self._block_rows = 1 if self.n_rows <= self._buffer_rows else max(1, buffer_rows // _BLOCKS_PER_BUFFER)
        scratch = Scratch()
        weakref.finalize(self, scratch.close)  # not an attribute, since workers are sent a copy of this object
        self._path = scratch.path / "rows.arrow"
        with writing_to(scratch.path):
            self._with_nulls = _write_lines(rows.stretches(names), self._path)

    def batches(self, epoch: int = 0, span: range | None = None) -> Iterator[dict[str, NDArray]]:
        """The batches that make up a span of an epoch's rows."""
        span = range(self.n_rows) if span is None else span
        if not span:
            return
        with pa.memory_map(str(self._path)) as file:
            lines = list(pa.ipc.open_stream(file))
        blocks = _Blocks(self.n_rows, self._block_rows, [self._seed, epoch]) if self._shuffle else None
        buffer = None
        for start in span[:: self._buffer_rows]:
            stop = min(start + self._buffer_rows, span.stop)
            handles, owners, columns = self._find(
                lines, blocks.places(start, stop) if blocks else np.arange(start, stop)
            )
            if blocks:
                buffer = gather(
                    handles, self._width, self._encoding, None if buffer is None else buffer[: len(handles)]
                )
                order = np.random.default_rng([self._seed, epoch, start + 1]).permutation(len(handles))
            for first in range(0, len(handles), self.batch_size):
                share = slice(first, first + self.batch_size)
                if buffer is None:
                    vectors, own = gather(handles[share], self._width), owners[share]
                else:
                    vectors, own = widen(buffer, order[share]), owners.take(order[share])
                yield {"act": vectors, **{name: values.take(own) for name, values in columns.items()}}

    def _find(self, lines: list[pa.RecordBatch], places: NDArray) -> tuple[Handles, NDArray, dict[str, NDArray]]:
        """The rows at some ascending places: their handles, each one's stretch, and the columns of those stretches."""
        found, sizes = [], []
        firsts = places.searchsorted([batch["start"][0].as_py() for batch in lines]).tolist()
        for batch, first, stop in zip(lines, firsts, [*firsts[1:], len(places)], strict=True):
            if first < stop:
                owners = batch["start"].to_numpy().searchsorted(places[first:stop], "right") - 1
                changes = np.flatnonzero(np.append(True, owners[1:] != owners[:-1]))
                found.append(batch.take(owners[changes]))
                sizes.append(np.diff(changes, append=len(owners)))
        table, counts = pa.Table.from_batches(found), np.concatenate(sizes)
        rows = (table["row"].to_numpy() - table["start"].to_numpy()).repeat(counts) + places
        handles = Handles(self._stored_arrays, table["array"].to_numpy().repeat(counts), rows)
        columns = {name: _as_numpy(table[f"c{i}"], f"c{i}" in self._with_nulls) for i, name in enumerate(self._names)}
        return handles, np.arange(len(table), dtype=np.int32).repeat(counts), columns


def example_batches(
    rows: RowSet, names: list[str], per: tuple[str, ...], batch_size: int, shuffle: bool, seed: int
) -> Iterator[dict[str, NDArray]]:
    """As many whole examples as `batch_size` rows hold, and at least one. It holds a line for each stretch."""
    _check(names, batch_size, seed)
    if "lengths" in names:
        raise Error("columns cannot hold 'lengths': every batch of examples has its own. Write it as: (lengths)")
    width, parts = rows.width, list(rows.stretches([*names, *per]))
    if not parts:
        return iter(())
    keys = [f"c{i}" for i in range(len(names), len(names) + len(per))]
    examples = ExampleRows.of(Stretches.joined(parts), keys, rows.session.scope.stored_arrays)
    table = examples.stretches.table
    columns = {name: _as_numpy(table[i + 2], table[i + 2].null_count > 0) for i, name in enumerate(names)}
    order = np.random.default_rng(seed).permutation(len(examples)) if shuffle else np.arange(len(examples))
    ends = np.append(0, examples.lengths[order].cumsum())

    def batches() -> Iterator[dict[str, NDArray]]:
        start = 0
        while start < len(order):
            stop = max(start + 1, int(ends.searchsorted(ends[start] + batch_size, "right")) - 1)
            places = examples.places(order[start:stop])
            own = {name: values.take(examples.owners(places)) for name, values in columns.items()}
            vectors = gather(examples.handles(places), width)
            yield {"act": vectors, "lengths": examples.lengths[order[start:stop]], **own}
            start = stop

    return batches()


def _check(names: list[str], batch_size: int, seed: int) -> None:
    check_count("batch_size", batch_size)
    check_count("seed", seed, 0)
    if "act" in names:
        raise Error("columns cannot hold 'act': every batch has it already. Leave it out.")


def _as_numpy(column: pa.ChunkedArray, may_be_null: bool) -> NDArray:
    """NumPy turns NULL into NaN. Such columns are cast throughout, or only batches with a NULL would hold floats."""
    if may_be_null and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
        column = column.cast(pa.float64(), safe=False)
    return np.asarray(column.to_numpy())


class _Blocks:
    """A selection's rows in blocks of `size`, laid end to end in a random order."""

    def __init__(self, n_rows: int, size: int, seed: list[int]) -> None:
        self._size = size
        self._order = np.random.default_rng(seed).permutation(math.ceil(n_rows / size))
        # The selection's last block is short. Positions after it skip its missing rows, as if all blocks were full.
        self._n_missing = len(self._order) * size - n_rows
        self._short_block_end = (self._order.argmax() + 1) * size - self._n_missing

    def places(self, start: int, stop: int) -> NDArray:
        """Where in the selection the rows from `start` to `stop` are, ascending."""
        size = self._size
        first, last = (at + self._n_missing * (at >= self._short_block_end) for at in (start, stop - 1))
        numbers = np.arange(first // size, last // size + 1)
        is_short = self._order[numbers] == len(self._order) - 1
        lows = (first - numbers * size).clip(0)
        highs = np.minimum(last + 1 - numbers * size, size - self._n_missing * is_short)
        origins = self._order[numbers] * size
        by_place = origins.argsort()
        return expand_ranges((origins + lows)[by_place], (origins + highs)[by_place])[0]


def _write_lines(parts: Iterator[Stretches], path: Path) -> set[str]:
    """Write the stretches, each with the place of its first row as `start`. Returns the columns that hold a NULL."""
    with_nulls, n_rows = set(), 0
    with ExitStack() as stack:
        writer = None
        for stretches in _joined(parts):
            table = stretches.with_columns(start=n_rows + stretches.starts).table.drop_columns("length")
            writer = writer or stack.enter_context(pa.ipc.new_stream(str(path), table.schema))
            writer.write_table(table)
            with_nulls |= {name for name in table.column_names if table[name].null_count}
            n_rows += stretches.n_rows
    return with_nulls


def _joined(parts: Iterator[Stretches]) -> Iterator[Stretches]:
    """Few and large, since a shuffle looks into each of them for every buffer."""
    waiting: list[Stretches] = []
    n_lines = n_bytes = 0
    for part in parts:
        waiting.append(part)
        n_lines, n_bytes = n_lines + len(part.table), n_bytes + part.table.nbytes
        if n_lines >= _LINES_PER_WRITE or n_bytes >= _BYTES_PER_WRITE:
            yield Stretches.joined(waiting)
            waiting, n_lines, n_bytes = [], 0, 0
    if waiting:
        yield Stretches.joined(waiting)
