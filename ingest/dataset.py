"""Turning a user's prompts into a dataset."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from actdb.ingest.delimited import missing_column
from actdb.ingest.sources import Piece, expand, read_source
from actdb.ingest.tables import unified
from actdb.store.columns import free_names, kind_of
from actdb.store.encodings import NDArray
from actdb.store.errors import Error, first_line, notify
from actdb.store.files import content_id
from actdb.store.index import IndexWriter
from actdb.store.records import Column, Dataset

# No user's column can be confused with the prompts while they travel under this name.
_TEXT = "\0text"
Prompts = tuple[NDArray, pa.ChunkedArray, pa.Table]  # ids, texts, and the user's columns


def stage_prompts(source: Any, text_column: str, verbatim: Iterable[str], folder: Path) -> Dataset:
    """Write `prompts.parquet` into a folder. The `verbatim` columns stay text, even if they spell numbers."""
    pieces = (_with_text(piece, text_column) for piece in read_source(source, text_column) if len(piece.table))
    return stage_dataset(_numbered(unified(pieces, [_TEXT, *map(str.lower, verbatim)])), _source_name(source), folder)


def _source_name(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        return "prompts"
    paths = expand(source)
    return paths[0].stem if len(paths) == 1 else paths[0].resolve().parent.name


def _numbered(tables: Iterable[pa.Table]) -> Iterator[Prompts]:
    start = 0
    for table in tables:
        yield np.arange(start, start + len(table)), table[_TEXT], table.drop_columns(_TEXT)
        start += len(table)


def stage_dataset(batches: Iterator[Prompts], name: str, folder: Path) -> Dataset:
    """Write prompts as `prompts.parquet`."""
    first = next(batches, None)
    if first is None:
        raise Error("There are no prompts. Give at least one.")
    columns = user_columns(first[2].schema)
    fields = [(column.name, type_) for column, type_ in zip(columns, first[2].schema.types, strict=True)]
    schema = pa.schema([("prompt_id", pa.int64()), ("text", pa.string()), *fields])
    digests = [xxhash.xxh3_128() for _ in schema.names]
    n_prompts = 0
    with storing_columns(), IndexWriter(folder / "prompts.parquet", schema) as writer:
        for ids, text, table in chain([first], batches):
            writer.write(pa.table([ids, text, *table.columns], schema=schema))
            digests[0].update(ids.tobytes())
            # Value by value, so that the id does not depend on where the batches were cut.
            for digest, column in zip(digests[1:], [text, *table.columns], strict=True):
                digest.update(f"{repr(column.to_pylist())[1:-1]}, ".encode())
            n_prompts += len(ids)
    identity = [[(c.name, c.kind) for c in columns], [digest.hexdigest() for digest in digests]]
    return Dataset(content_id(identity), name, n_prompts, columns)


@contextmanager
def storing_columns() -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise Error(f"A column cannot be stored as Parquet ({first_line(error)}). Convert or drop it.") from None


def user_columns(schema: pa.Schema) -> tuple[Column, ...]:
    given = [name or f"column_{i + 1}" for i, name in enumerate(schema.names)]
    names = free_names(given)
    for old, new in zip(given, names, strict=True):
        if old != new:
            notify(f"The name of column {old!r} is taken, so it is shown as {new!r}.")
    return tuple(Column(name, name, kind_of(type_)) for name, type_ in zip(names, schema.types, strict=True))


def find_column(names: Iterable[str], wanted: str) -> str | None:
    """The column of that name, or else the one that differs only in case and surrounding spaces."""
    near = [name for name in names if name.strip().lower() == wanted.lower()]
    return wanted if wanted in near else near[0] if near else None


def _with_text(piece: Piece, text_column: str) -> Piece:
    names = piece.table.column_names
    name = find_column(names, text_column)
    if name is None:
        raise missing_column(piece.source, text_column, names)
    if names.count(name) > 1:
        raise Error(f"Two columns of {piece.source} are named {name!r}. Rename one.")
    column = piece.table[name]
    if kind_of(column.type) not in ("text", "null"):
        raise Error(f"The prompt in {piece.where(0)} is {column[0].as_py()!r:.60}, not text. Give strings.")
    if any(pa.types.is_dictionary(chunk.type) for chunk in column.chunks):
        column = pa.chunked_array([column.to_pylist()], pa.string())
    empty = pc.index(pc.equal(column.cast(pa.string()).fill_null(""), ""), True).as_py()
    if empty >= 0:
        raise Error(f"The prompt in {piece.where(empty)} is empty. Fill it in or remove it.")
    return replace(piece, table=piece.table.rename_columns([_TEXT if other == name else other for other in names]))
