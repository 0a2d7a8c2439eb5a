"""A list of labelled rows that takes little memory. Where its stretches are many, they go to a temporary file."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Self

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb.query.select.stretches import Stretches, recut

PIECE_ROWS = 1 << 18
_MOST_HELD_BYTES = 128 << 20  # of one keeper


class Keeper:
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
        keeper, readers, n_rows = Keeper(), [], 0
        for piece in recut(parts, PIECE_ROWS):
            readers.append(keeper.keep(piece))
            n_rows += piece.n_rows
        return cls(n_rows, readers)

    def __iter__(self) -> Iterator[Stretches]:
        return (read() for read in self._readers)

    def pieces(self, n_rows: int | None = None) -> Iterator[tuple[slice, Stretches]]:
        """Each piece's place among the rows, and its stretches. All but the last have `n_rows` rows."""
        start = 0
        for piece in recut(self, n_rows or PIECE_ROWS):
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
