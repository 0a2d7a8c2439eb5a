"""A list of labelled rows that takes little memory, however long it is.

A stretch is some consecutive rows of one array that agree in every column, as a prompt's rows mostly do. So a list has
one line for each stretch. Where that is still too many, its lines go to a compressed temporary file.
"""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb.store.format.columns import kind_of

PIECE_ROWS = 1 << 18
_MOST_HELD_BYTES = 128 << 20  # of one spool


@dataclass(frozen=True)
class Stretches:
    """A table with the columns `array`, `row` (the first of the stretch), `length`, and any others."""

    table: pa.Table

    @classmethod
    def of_rows(cls, table: pa.Table) -> "Stretches":
        """From a table that has a line for each row, and no `length`."""
        rows = table["row"].to_numpy()
        is_first = np.ones(len(rows), bool)
        np.not_equal(rows[1:], rows[:-1] + 1, out=is_first[1:])
        for column in table.drop_columns("row").columns:
            is_first[1:] |= _changes(column)
        lengths = np.diff(np.flatnonzero(is_first), append=len(rows))
        return cls(table.filter(is_first).append_column("length", pa.array(lengths)))

    @classmethod
    def joined(cls, parts: Iterable["Stretches"]) -> "Stretches":
        return cls(pa.concat_tables([part.table for part in parts]).combine_chunks())

    def __getitem__(self, name: str) -> NDArray:
        """A column, with a value for each stretch."""
        return np.asarray(self.table[name].to_numpy())

    @cached_property
    def lengths(self) -> NDArray:
        return self["length"]

    @cached_property
    def starts(self) -> NDArray:
        """The place of each stretch's first row among the rows."""
        return np.asarray(self.lengths.cumsum() - self.lengths)

    @cached_property
    def n_rows(self) -> int:
        return int(self.lengths.sum())

    def for_each_row(self, values: NDArray) -> NDArray:
        """Repeat a value for each stretch into one for each row."""
        return values if len(values) == self.n_rows else values.repeat(self.lengths, axis=0)

    def row_numbers(self) -> NDArray:
        return np.asarray(self.for_each_row(self["row"] - self.starts) + np.arange(self.n_rows))

    def with_columns(self, **columns: NDArray) -> "Stretches":
        table = self.table
        for name, values in columns.items():
            if name in table.column_names:
                table = table.set_column(table.column_names.index(name), name, pa.array(values))
            else:
                table = table.append_column(name, pa.array(values))
        return Stretches(table)

    def between(self, start: int, stop: int) -> "Stretches":
        """The rows at these places. The stretches at the two ends are cut."""
        if start == 0 and stop >= self.n_rows:
            return self
        first, last = self.starts.searchsorted(start, "right") - 1, self.starts.searchsorted(stop)
        lines, starts = Stretches(self.table[first:last]), self.starts[first:last]
        lost = (start - starts).clip(0)
        return lines.with_columns(row=lines["row"] + lost, length=np.minimum(lines.lengths, stop - starts) - lost)

    def rows_at(self, places: NDArray) -> pa.Table:
        """A line for each of the rows at these places, as `of_rows` takes them."""
        owners = self.starts.searchsorted(places, "right") - 1
        lines = Stretches(self.table.take(owners))
        return lines.with_columns(row=lines["row"] + places - self.starts[owners]).table.drop_columns("length")


def _changes(column: pa.ChunkedArray) -> NDArray | bool:
    """Whether each value may differ from the one before. To say so wrongly only costs room."""
    if kind_of(column.type) not in ("integer", "float", "bool", "text"):
        return True
    differs = pc.not_equal(column[1:], column[:-1])
    if differs.null_count:
        differs = pc.coalesce(differs, pc.xor(column[1:].is_null(), column[:-1].is_null()))
    return np.asarray(differs.to_numpy(), bool)


class Spool:
    """Keeps stretches: the first in memory, and the rest in a temporary file that goes when they do."""

    def __init__(self) -> None:
        self._n_held_bytes = 0
        self._file: IO[bytes] | None = None

    def keep(self, stretches: Stretches) -> Callable[[], Stretches]:
        """Returns a function that gives them back."""
        table = stretches.table
        self._n_held_bytes += table.get_total_buffer_size()
        if self._n_held_bytes <= _MOST_HELD_BYTES:
            return partial(Stretches, table)
        # Steps from row to row compress far better than the rows' numbers do.
        table = stretches.with_columns(row=np.diff(stretches["row"], prepend=0)).table
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table)
        data = sink.getvalue()
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="actdb-")  # noqa: SIM115 (it outlives this call)
                weakref.finalize(self, self._file.close)
            start = self._file.tell()
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise Error(
                f"The labels cannot be kept in {tempfile.gettempdir()} ({error.strerror}). Free some room there, or "
                "set TMPDIR to another folder."
            ) from None
        return partial(self._read, start, len(data))

    def _read(self, start: int, size: int) -> Stretches:
        assert self._file
        found = Stretches(pa.ipc.open_stream(os.pread(self._file.fileno(), size, start)).read_all())
        return found.with_columns(row=found["row"].cumsum())


@dataclass(frozen=True)
class RowList:
    """Stretches in order, which are read a piece at a time."""

    n_rows: int
    _readers: list[Callable[[], Stretches]]

    @classmethod
    def of(cls, parts: Iterable[Stretches]) -> Self:
        spool, readers, n_rows = Spool(), [], 0
        for piece in _recut(parts, PIECE_ROWS):
            readers.append(spool.keep(piece))
            n_rows += piece.n_rows
        return cls(n_rows, readers)

    def __iter__(self) -> Iterator[Stretches]:
        return (read() for read in self._readers)

    def pieces(self, n_rows: int | None = None) -> Iterator[tuple[slice, Stretches]]:
        """Each piece's place among the rows, and its stretches. All but the last have `n_rows` rows."""
        start = 0
        for piece in _recut(self, n_rows or PIECE_ROWS):
            yield slice(start, start + piece.n_rows), piece
            start += piece.n_rows

    def take(self, places: NDArray) -> Stretches:
        """The rows at some ascending places."""
        tables = []
        for place, piece in self.pieces():
            first, last = places.searchsorted([place.start, place.stop])
            if first < last:
                tables.append(piece.rows_at(places[first:last] - place.start))
        return Stretches.of_rows(pa.concat_tables(tables))


def _recut(parts: Iterable[Stretches], n_rows: int) -> Iterator[Stretches]:
    waiting: list[Stretches] = []
    room = n_rows
    for part in parts:
        start = 0
        while start < part.n_rows:
            stop = min(start + room, part.n_rows)
            waiting.append(part.between(start, stop))
            start, room = stop, room - (stop - start)
            if not room:
                yield Stretches.joined(waiting)
                waiting, room = [], n_rows
    if waiting:
        yield Stretches.joined(waiting)
