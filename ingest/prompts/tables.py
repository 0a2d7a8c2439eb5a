"""Giving a stream of pieces one schema. A column's type is known only at the end, so they wait on disk."""

from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from actdb._util.errors import Error, first_line, notify
from actdb._util.scratch import Scratch
from actdb.ingest.prompts.cell_types import first_odd_number, typed, types_that_fit
from actdb.ingest.prompts.columns import check_width
from actdb.ingest.prompts.pieces import BATCH_ROWS, Piece, Reading, is_too_wide, json_column, without_nulls
from actdb.ingest.prompts.sources import read_source
from actdb.store.files import writing_to

LINES_PER_TABLE = 1 << 18  # about the most in a table of labels or metadata
_TABLE_BYTES = 8 << 20
_SPOOL_FORMAT = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class SpooledTables:
    """Pieces that wait in a folder. Going through them, as often as need be, gives tables of one schema.

    The `verbatim` columns are never read as numbers. Pieces are joined until they have `n_lines`, or are large.
    """

    def __init__(self, pieces: Iterable[Piece], verbatim: Collection[str], folder: Path, n_lines: int = 1) -> None:
        self.n_lines = 0
        self._folder = folder
        self._files: list[tuple[pa.Schema, bool]] = []  # each one's schema, and whether its cells are untyped
        self._fitting: dict[str, set[pa.DataType]] = {}  # for each column of CSV cells, the types that fit all so far
        spellings: dict[str, str] = {}  # each column's name in lower case, and as it was first spelt
        waiting: list[pa.Table] = []
        n_waiting = n_bytes = 0
        untyped = False
        for piece in pieces:
            table = _normalized(piece, spellings)
            check_width(len(spellings), piece.source)
            for name in table.column_names:
                if piece.untyped and name.lower() not in verbatim and not name.startswith("\0"):
                    self._fitting[name] = _narrowed(self._fitting.get(name), name, table[name], piece)
            is_full = n_waiting >= n_lines or n_bytes >= _TABLE_BYTES
            if waiting and (is_full or piece.untyped != untyped or table.schema != waiting[0].schema):
                self._write(waiting, untyped)
                waiting, n_waiting, n_bytes = [], 0, 0
            # It is copied, since it waits for later ones, and its maker may fill the same arrays again.
            waiting.append(pa.table([_copied(column) for column in table.columns], schema=table.schema))
            n_waiting += len(table)
            n_bytes += table.nbytes
            untyped = piece.untyped
        if waiting:
            self._write(waiting, untyped)
        self._irregular = _irregular_columns([schema for schema, _ in self._files])

    def _write(self, tables: list[pa.Table], untyped: bool) -> None:
        table = tables[0] if len(tables) == 1 else pa.concat_tables(tables).combine_chunks()
        path = str(self._folder / str(len(self._files)))
        with writing_to(self._folder), pa.ipc.new_stream(path, table.schema, options=_SPOOL_FORMAT) as writer:
            writer.write_table(table)
        self._files.append((table.schema, untyped))
        self.n_lines += len(table)

    def _with_types(self, table: pa.Table, untyped: bool) -> pa.Table:
        columns = dict(zip(table.column_names, table.columns, strict=True))
        for name, column in columns.items():
            if name in self._irregular:
                columns[name] = json_column(map(without_nulls, column.to_pylist()))
            elif untyped and name in self._fitting:
                columns[name] = typed(column, self._fitting[name])
        return pa.table(columns)

    def __iter__(self) -> Iterator[pa.Table]:
        try:
            distinct = dict.fromkeys(self._files)
            schemas = [self._with_types(schema.empty_table(), untyped).schema for schema, untyped in distinct]
            empty = pa.unify_schemas(schemas, promote_options="permissive").empty_table() if schemas else None
            for number, (_, untyped) in enumerate(self._files):
                with pa.OSFile(str(self._folder / str(number))) as file:
                    table = self._with_types(pa.ipc.open_stream(file).read_all(), untyped)
                # Joining it to an empty table of the common schema adds the missing columns and widens the types.
                yield pa.concat_tables([empty, table], promote_options="permissive")
        except pa.ArrowException as error:
            raise Error(f"A column changes its type midway ({first_line(error)}). Give it one type.") from None


def unified(pieces: Iterable[Piece], verbatim: Collection[str]) -> Generator[pa.Table]:
    """Yield every piece with the same columns and types."""
    with Scratch() as folder:
        yield from SpooledTables(pieces, verbatim, folder)


def spool_table(pieces: Iterable[Piece], stack: ExitStack) -> SpooledTables:
    """A table of labels or metadata, of any length. It lasts as long as the stack."""
    filled = (piece for piece in pieces if len(piece.table))
    tables = SpooledTables(filled, ("text", "token"), stack.enter_context(Scratch()), LINES_PER_TABLE)
    if not tables.n_lines:
        raise Error("The table has no rows. Give at least one.")
    return tables


def read_stream(source: Any, reading: Reading) -> Iterator[Piece]:
    """As `read_source`. It also reads tables one after another, and never holds all of an Arrow reader or a query."""
    if isinstance(source, duckdb.DuckDBPyRelation):
        source = source.to_arrow_reader(BATCH_ROWS)
    if isinstance(source, pa.RecordBatchReader):
        source = iter(source)
    if isinstance(source, Iterator | list | tuple):
        items = iter(source)
        first = list(islice(items, 1))
        if first and hasattr(first[0], "columns"):
            for table in chain(first, items):
                yield from read_source(table, reading)
            return
        if isinstance(source, Iterator):
            source = chain(first, items)
    yield from read_source(source, reading)


def _copied(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pa.chunked_array([pa.concat_arrays([chunk]) for chunk in column.chunks], column.type)


def _irregular_columns(schemas: list[pa.Schema]) -> set[str]:
    """The user's columns of lists or objects that no one Parquet type holds."""
    distinct = set(schemas)
    nested = {field.name for schema in distinct for field in schema if pa.types.is_nested(field.type)}
    irregular = set()
    for name in nested:
        if name.startswith("\0"):  # one of our own
            continue
        own = [pa.schema([schema.field(name)]) for schema in distinct if name in schema.names]
        try:
            type_ = pa.unify_schemas(own, promote_options="permissive").field(0).type
        except pa.ArrowException:
            irregular.add(name)
            continue
        if is_too_wide(type_) or _has_empty_object(type_):
            irregular.add(name)
    return irregular


def _has_empty_object(type_: pa.DataType) -> bool:
    if pa.types.is_struct(type_) and not type_.num_fields:
        return True
    return any(_has_empty_object(type_.field(i).type) for i in range(type_.num_fields))


def _narrowed(so_far: set[pa.DataType] | None, name: str, cells: pa.ChunkedArray, piece: Piece) -> set[pa.DataType]:
    """The types that fit these cells too. The user hears, once, if a column of mostly numbers has to stay text."""
    fits = types_that_fit(cells)
    already_text = so_far is not None and not so_far
    if not fits and not already_text:
        odd = first_odd_number(cells)
        if odd is not None:
            notify(
                f"Column {name!r} stays text, because {cells[odd].as_py()!r:.40} in {piece.where(odd)} is not a "
                "plain number. Write numbers as -1234.5, and leave missing ones empty."
            )
    return fits if so_far is None else so_far & fits


def _normalized(piece: Piece, spellings: dict[str, str]) -> pa.Table:
    """Spell a column as earlier pieces did, and undo encodings that differ between data frame libraries."""
    names = piece.table.column_names
    lowered = [name.lower() for name in names]
    columns = {}
    for name, column in zip(names, piece.table.columns, strict=True):
        if name in columns:
            raise Error(f"Two columns of {piece.source} are named {name!r}. Rename one.")
        if pa.types.is_dictionary(column.type):
            column = pa.chunked_array([_decoded(chunk) for chunk in column.chunks])
        if pa.types.is_large_string(column.type) or pa.types.is_string_view(column.type):
            column = column.cast(pa.string())
        if pa.types.is_float16(column.type):
            column = column.cast(pa.float32())
        if lowered.count(name.lower()) == 1:  # columns that differ only in case each keep their own spelling
            name = spellings.setdefault(name.lower(), name)
        columns[name] = column
    return pa.table(columns)


def _decoded(chunk: pa.DictionaryArray) -> pa.Array:
    values = chunk.dictionary
    return (values.cast(pa.string()) if pa.types.is_string_view(values.type) else values).take(chunk.indices)
