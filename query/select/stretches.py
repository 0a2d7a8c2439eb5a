"""Rows and their columns in few lines.

A stretch is some consecutive rows of one array that agree in every column, as a prompt's rows mostly do. It takes one
line, so work on labels grows with the prompts and not with the rows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray
from actdb.query.scan.handles import Handles, StoredArrays
from actdb.store.format.columns import kind_of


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
        if len(self.table) == self.n_rows:
            return self["row"]
        numbers = self.for_each_row(self["row"] - self.starts)
        numbers += np.arange(self.n_rows)
        return numbers

    def handles(self, stored_arrays: StoredArrays) -> Handles:
        return Handles(stored_arrays, self.for_each_row(self["array"]), self.row_numbers())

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


def recut(parts: Iterable[Stretches], n_rows: int) -> Iterator[Stretches]:
    """The same rows, `n_rows` at a time."""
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
