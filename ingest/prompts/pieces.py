"""A piece is some records of a source, as an Arrow table. Every reader gives these."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from actdb._util.errors import first_line
from actdb.ingest.prompts.columns import MAX_COLUMNS, check_width, find_column, find_path, listed, value_at
from actdb.ingest.prompts.skipping import Skipped
from actdb.ingest.tokenizing import BadPrompt

BATCH_ROWS = 8192
_BATCH_CHARS = 8 << 20
ARROW_FAULTS = (pa.ArrowException, ValueError, TypeError, OverflowError)


@dataclass(frozen=True)
class Reading:
    """How to read a source."""

    keys: tuple[str, ...] = ()  # a header names one of these columns, and bare values fill the first
    encoding: str = "utf-8"
    column_names: tuple[str, ...] = ()  # for a file with no header
    skipped: Skipped = field(default_factory=Skipped)
    has_words: bool = False  # whether a list of texts is one prompt

    @property
    def key(self) -> str:
        return self.keys[0] if self.keys else "value"


@dataclass(frozen=True)
class Piece:
    table: pa.Table
    source: str
    unit: str  # what messages call a record: a line, a row or an item
    lines: Sequence[int]  # each record's number in the source
    untyped: bool = False  # every cell is text, as in a CSV file
    # Columns of lists and objects, as they were given. Arrow would reorder their keys, and make 1 into 1.0.
    originals: Mapping[str, list[Any]] = field(default_factory=dict)

    def where(self, i: int) -> str:
        return f"{self.unit} {self.lines[i]} of {self.source}"

    def take(self, rows: Sequence[int]) -> "Piece":
        originals = {name: [cells[i] for i in rows] for name, cells in self.originals.items()}
        table = self.table.take(pa.array(rows, pa.int64()))
        for i, name in enumerate(table.column_names):
            if name in originals:  # one of the other rows may have decided its type
                table = table.set_column(i, name, nested_column(originals[name]))
        return replace(self, table=table, lines=[self.lines[i] for i in rows], originals=originals)

    def without_views(self) -> "Piece":
        """Polars gives text as views, even within lists and objects, and Arrow cannot pick rows from those."""
        table = self.table
        for i, given in enumerate(table.schema):
            plain = _without_views(given.type)
            if plain != given.type:  # not by a cast, which damages lists that hold only nulls
                table = table.set_column(i, given.name, pa.array(table[i].to_pylist(), plain))
        return replace(self, table=table)

    def cells(self, wanted: str) -> list[Any] | None:
        """The values of a column, or of a field within one such as item.ask. None if there is no such column."""
        names = self.table.column_names
        found = find_path(names, wanted)
        if not found:
            return None
        name, path = found
        if name in self.originals:
            cells = self.originals[name]
        else:
            column = self.table[names.index(name)]
            cells = (
                list(map(without_nulls, column.to_pylist())) if pa.types.is_nested(column.type) else column.to_pylist()
            )
        return [value_at(cell, path) for cell in cells] if path else cells

    def with_field(self, wanted: str) -> "Piece":
        """With a column of its own for a field such as item.ask, if that is one."""
        cells = None if find_column(self.table.column_names, wanted) else self.cells(wanted)
        if cells is None:
            return self
        table = self.table.append_column(wanted, as_column(wanted, cells, self))
        return replace(self, table=table, originals={**self.originals, wanted: cells})


def _without_views(type_: pa.DataType) -> pa.DataType:
    if pa.types.is_string_view(type_):
        return pa.string()
    if pa.types.is_binary_view(type_):
        return pa.binary()
    if pa.types.is_dictionary(type_):
        return _without_views(type_.value_type)
    inner = [type_.field(i).with_type(_without_views(type_.field(i).type)) for i in range(type_.num_fields)]
    if pa.types.is_struct(type_):
        return pa.struct(inner)
    if pa.types.is_list(type_):
        return pa.list_(inner[0])
    if pa.types.is_fixed_size_list(type_):
        return pa.list_(inner[0], type_.list_size)
    return pa.large_list(inner[0]) if pa.types.is_large_list(type_) else type_


def without_nulls(value: Any) -> Any:
    """A typed table gives each object the keys of all the others, as None. This takes those out again."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], str | int | float):
        return list(map(without_nulls, value))
    return value


def as_json(value: Any) -> str:
    def plain(other: Any) -> Any:
        if isinstance(other, Mapping):
            return dict(other)
        return other.tolist() if hasattr(other, "tolist") else str(other)

    return json.dumps(value, ensure_ascii=False, default=plain)


def json_column(cells: Iterable[Any]) -> pa.Array:
    """Lists and objects as JSON, for a column that no one type holds. Text stays as it is."""
    return pa.array([cell if isinstance(cell, str | None) else as_json(cell) for cell in cells], pa.string())


def is_too_wide(type_: pa.DataType) -> bool:
    """Objects whose keys all differ, as tools' parameters do, would have a mostly empty field for each key."""

    def n_fields(inner: pa.DataType) -> int:
        return sum(n_fields(inner.field(i).type) for i in range(inner.num_fields)) or 1

    return n_fields(type_) > MAX_COLUMNS


def is_nested(cells: Iterable[Any]) -> bool:
    return any(issubclass(kind, list | dict) for kind in set(map(type, cells)))


def nested_column(cells: list[Any]) -> pa.Array:
    try:
        type_ = pa.infer_type(cells)
        return json_column(cells) if is_too_wide(type_) else pa.array(cells, type_)
    except ARROW_FAULTS:
        return json_column(cells)


def _as_array(cells: list[Any]) -> pa.Array:
    return nested_column(cells) if is_nested(cells) else pa.array(cells)


def as_column(name: object, cells: list[Any], piece: Piece) -> pa.Array:
    try:
        return _as_array(cells)
    except ARROW_FAULTS as error:
        fault = next(iter(_odd_cells(name, cells, piece).values()), None)
        raise fault or BadPrompt(
            f"Cannot store column {name!r}, from {piece.where(0)} on: {first_line(error)}"
        ) from None


def _odd_cells(name: object, cells: list[Any], piece: Piece) -> dict[int, BadPrompt]:
    """The cells that Arrow cannot hold, alone or beside the column's most usual kind."""

    def kind(cell: Any) -> type:
        return float if type(cell) is int else type(cell)

    present = {i: cell for i, cell in enumerate(cells) if cell is not None}
    ((usual, _),) = Counter(map(kind, present.values())).most_common(1)
    example = next(cell for cell in present.values() if kind(cell) is usual)
    faults = {}
    for i, cell in present.items():
        try:
            _as_array([cell])
        except ARROW_FAULTS as error:
            faults[i] = BadPrompt(f"Cannot store column {name!r} in {piece.where(i)}: {first_line(error)}. Mend it.")
            continue
        if kind(cell) is not usual and not is_nested([example]):
            faults[i] = BadPrompt(
                f"Column {name!r} is {cell!r:.60} in {piece.where(i)}, but {example!r:.60} elsewhere. "
                "Give the column one type."
            )
    return faults


def from_records(items: Iterable[tuple[int, Any]], source: str, unit: str, reading: Reading) -> Iterator[Piece]:
    """`items` are numbered mappings or bare values."""
    earlier: list[Any] = []  # the names in the last batch
    for numbers, values in batched(items):
        piece = Piece(pa.table({}), source, unit, numbers)
        if set(map(type, values)) == {str} and earlier in ([], [reading.key]):  # this needs no record for each
            columns = {reading.key: values}
        else:
            given = dict.fromkeys(name for value in values if isinstance(value, Mapping) for name in value)
            # A stray value goes into the column that the records use. A column of its own would be taken for theirs.
            key = _key_among(given, reading) or _key_among(earlier, reading) or reading.key
            records = [value if isinstance(value, Mapping) else {key: listed(value)} for value in values]
            names = dict.fromkeys(name for record in records for name in record)
            if reading.keys and not _key_among(names, reading):
                names |= dict.fromkeys(earlier)  # these records lack their prompts; the source does not lack the column
            check_width(len(names), source)
            columns = {name: [record.get(name) for record in records] for name in names}
        earlier = list(columns)
        if not columns:
            for i, number in enumerate(numbers):
                reading.skipped.add(BadPrompt(f"There is nothing in {piece.where(i)}. Remove it."), source, number)
        else:
            yield _from_columns(columns, piece, reading.skipped)


def _key_among(names: Iterable[Any], reading: Reading) -> str | None:
    spelt = list(map(str, names))
    return next((found[0] for key in reading.keys if (found := find_path(spelt, key))), None)


def _from_columns(columns: dict[Any, list[Any]], piece: Piece, skipped: Skipped) -> Piece:
    arrays = []
    for name, cells in columns.items():
        try:
            arrays.append(as_column(name, cells, piece))
        except BadPrompt:
            odd = _odd_cells(name, cells, piece)
            if not odd:
                raise
            for i, error in odd.items():
                skipped.add(error, piece.source, piece.lines[i])
            kept = [i for i in range(len(cells)) if i not in odd]
            rest = {other: [own[i] for i in kept] for other, own in columns.items()}
            return _from_columns(rest, replace(piece, lines=[piece.lines[i] for i in kept]), skipped)
    originals = {str(name): cells for name, cells in columns.items() if is_nested(cells)}
    return replace(piece, table=pa.table(arrays, names=list(map(str, columns))), originals=originals)


def from_rows(header: list[str], rows: Iterable[tuple[int, list[str]]], source: str, unit: str) -> Iterator[Piece]:
    """Numbered rows of text cells."""
    for numbers, records in batched(rows):
        table = pa.table([pa.array(cells, pa.string()) for cells in zip(*records, strict=True)], names=header)
        yield Piece(table, source, unit, numbers, untyped=True)


def batched(items: Iterable[tuple[int, Any]]) -> Iterator[tuple[list[int], list[Any]]]:
    """Group numbered values into batches that are bounded both in count and in size."""
    numbers, values, n_chars = [], [], 0
    for number, value in items:
        numbers.append(number)
        values.append(value)
        n_chars += len(str(value))
        if len(values) == BATCH_ROWS or n_chars >= _BATCH_CHARS:
            yield numbers, values
            numbers, values, n_chars = [], [], 0
    if values:
        yield numbers, values
