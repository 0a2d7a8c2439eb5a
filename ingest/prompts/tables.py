"""Giving a stream of pieces one schema. A column's type is known only at the end, so they wait on disk."""

from collections.abc import Collection, Generator, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

from actdb._util.errors import Error, first_line, notify
from actdb._util.scratch import Scratch
from actdb.ingest.prompts.cell_types import first_odd_number, typed, types_that_fit
from actdb.ingest.prompts.columns import check_width
from actdb.ingest.prompts.pieces import Piece, Reading, is_too_wide, json_column, without_nulls
from actdb.ingest.prompts.sources import read_source


def unified(pieces: Iterable[Piece], verbatim: Collection[str]) -> Generator[pa.Table]:
    """Yield every piece with the same columns and types. The `verbatim` columns are never read as numbers."""
    fitting: dict[str, set[pa.DataType]] = {}  # for each column of CSV cells, the types that fit all so far
    spellings: dict[str, str] = {}  # each column's name in lower case, and as it was first spelt
    with Scratch() as folder:
        spooled: list[tuple[Path, pa.Schema, bool]] = []
        for piece in pieces:
            table = _normalized(piece, spellings)
            check_width(len(spellings), piece.source)
            for name in table.column_names:
                if piece.untyped and name.lower() not in verbatim and not name.startswith("\0"):
                    fitting[name] = _narrowed(fitting.get(name), name, table[name], piece)
            path = Path(folder, str(len(spooled)))
            with pa.ipc.new_stream(str(path), table.schema) as writer:
                writer.write_table(table)
            spooled.append((path, table.schema, piece.untyped))

        irregular = _irregular_columns([schema for _, schema, _ in spooled])

        def with_types(table: pa.Table, untyped: bool) -> pa.Table:
            columns = dict(zip(table.column_names, table.columns, strict=True))
            for name, column in columns.items():
                if name in irregular:
                    columns[name] = json_column(map(without_nulls, column.to_pylist()))
                elif untyped and name in fitting:
                    columns[name] = typed(column, fitting[name])
            return pa.table(columns)

        try:
            schemas = [with_types(schema.empty_table(), untyped).schema for _, schema, untyped in spooled]
            empty = pa.unify_schemas(schemas, promote_options="permissive").empty_table() if schemas else None
            for path, _, untyped in spooled:
                with pa.OSFile(str(path)) as file:
                    table = with_types(pa.ipc.open_stream(file).read_all(), untyped)
                # Joining it to an empty table of the common schema adds the missing columns and widens the types.
                yield pa.concat_tables([empty, table], promote_options="permissive")
        except pa.ArrowException as error:
            raise Error(f"A column changes its type midway ({first_line(error)}). Give it one type.") from None


def read_table(source: Any, reading: Reading) -> pa.Table:
    """A whole table of labels or metadata."""
    tables = list(unified(read_source(source, reading), verbatim=("text", "token")))
    if not sum(map(len, tables)):
        raise Error("The table has no rows. Give at least one.")
    return pa.concat_tables(tables)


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
