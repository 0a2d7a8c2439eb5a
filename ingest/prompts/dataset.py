"""Turning a user's prompts into a dataset."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, first_line, notify
from actdb._util.spelling import option
from actdb.ingest.options import PromptOptions
from actdb.ingest.prompts.columns import find_column, missing_column
from actdb.ingest.prompts.rendering import Renderer, prompt_kind
from actdb.ingest.prompts.sources import Piece, expand, read_source
from actdb.ingest.prompts.tables import unified
from actdb.ingest.prompts.template import Template
from actdb.ingest.prompts.text_file import plain_name
from actdb.ingest.tokenizing import settings_restored
from actdb.store.format.columns import free_names, kind_of
from actdb.store.format.index import IndexWriter
from actdb.store.format.records import Column, Dataset
from actdb.store.local import content_id

# No user's column can be confused with the prompts while they travel under this name.
_TEXT = "\0text"
PromptBatch = tuple[NDArray, pa.ChunkedArray, pa.Table]  # ids, texts, and the user's columns


def stage_prompts(
    source: Any, options: PromptOptions, verbatim: Iterable[str], folder: Path, tokenizer: Callable[[], Any]
) -> Dataset:
    """Write `prompts.parquet` into a folder. The `verbatim` columns stay text, even if they spell numbers.

    `tokenizer` loads one. It is called only for chats, token ids and document windows.
    """
    template = None if options.template is None else Template(options.template)
    found = read_source(source, template.fields[0] if template else options.text_column, options.encoding)
    pieces = (_with_prompts(piece, options, template) for piece in found if len(piece.table))
    with ExitStack() as stack:
        tables = stack.enter_context(closing(unified(_of_one_kind(pieces), [_TEXT, *map(str.lower, verbatim)])))
        first = next(tables, None)
        if first is None:
            raise Error("There are no prompts. Give at least one.")
        prompts: Iterable[pa.Table] = chain([first], tables)
        kind = str(prompt_kind(first[_TEXT].type))
        if kind != "chat" and not options.chat and (options.system is not None or options.chat_end != "auto"):
            raise Error(
                f"{option('system')} and {option('chat_end')} are for chats, and these prompts are not. "
                f"Add {option('chat', True)}."
            )
        if kind != "text" or options.chat or options.window:
            loaded = tokenizer()
            stack.enter_context(settings_restored(loaded))
            prompts = stack.enter_context(closing(Renderer(loaded, options, kind).render(prompts, _TEXT, folder)))
        return stage_dataset(_numbered(prompts), _source_name(source), folder)


def _source_name(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        return "prompts"
    paths = expand(source)
    return plain_name(paths[0]).stem if len(paths) == 1 else paths[0].resolve().parent.name


def _numbered(tables: Iterable[pa.Table]) -> Iterator[PromptBatch]:
    start = 0
    for table in tables:
        yield np.arange(start, start + len(table)), table[_TEXT], table.drop_columns(_TEXT)
        start += len(table)


def stage_dataset(batches: Iterator[PromptBatch], name: str, folder: Path) -> Dataset:
    """Write prompts as `prompts.parquet`."""
    first = next(batches)
    user_schema = first[2].schema
    columns = user_columns(user_schema)
    fields = [(column.name, type_) for column, type_ in zip(columns, user_schema.types, strict=True)]
    schema = pa.schema([("prompt_id", pa.int64()), ("text", pa.string()), *fields])
    digests = [xxhash.xxh3_128() for _ in schema.names]
    n_prompts = 0
    with storing_columns(), IndexWriter(folder / "prompts.parquet", schema) as writer:
        for ids, text, table in chain([first], batches):
            writer.write(pa.table([ids, text, *table.columns], schema=schema))
            digests[0].update(ids.tobytes())
            # The lists' brackets are left out, so that the id does not depend on where the batches were cut.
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
    """The records of a user's columns. One whose name is built in or repeated gets another."""
    given = [name or f"column_{i + 1}" for i, name in enumerate(schema.names)]
    for name in given:
        if "\0" in name:
            raise Error(f"A column cannot be named {name!r}. Remove the NUL character.")
    names = free_names(given)
    for old, new in zip(given, names, strict=True):
        if old != new:
            notify(f"The name of column {old!r} is taken, so it is shown as {new!r}.")
    return tuple(Column(name, name, kind_of(type_)) for name, type_ in zip(names, schema.types, strict=True))


def _with_prompts(piece: Piece, options: PromptOptions, template: Template | None) -> Piece:
    """The piece with its prompts checked, in the column `_TEXT`."""
    ids_name = find_column(piece.table.column_names, options.ids_column) if options.ids_column else None
    if ids_name:
        piece = _unpadded(piece, ids_name)
    if template:
        return replace(piece, table=piece.table.append_column(_TEXT, template.fill(piece)))
    table = piece.table
    name = _prompt_column(piece, options)
    column = table[name]
    kind = prompt_kind(column.type)
    if not kind or (kind == "text" and name.strip().lower() != options.text_column.lower()):
        raise Error(
            f"The prompt in {piece.where(0)} is {column[0].as_py()!r:.60}. Give text in column "
            f"{options.text_column!r}, or lists of messages or of token ids."
        )
    if kind == "ids":
        if options.ids_column and ids_name != name:
            raise Error(
                f"Column {name!r} holds token ids, and {option('ids_column')} names another. Give one of the two."
            )
        table = _unpadded(piece, name).table
        column = table[name]
    elif any(pa.types.is_dictionary(chunk.type) for chunk in column.chunks):
        column = pa.chunked_array([column.to_pylist()], pa.string())
    if pa.types.is_nested(column.type):
        sizes = pc.list_value_length(column)
    else:
        sizes = pc.binary_length(column.cast(pa.string()))
    first_empty = pc.index(sizes.fill_null(0), 0).as_py()
    if first_empty >= 0:
        raise Error(f"The prompt in {piece.where(first_empty)} is empty. Fill it in or remove it.")
    return replace(piece, table=table.set_column(table.column_names.index(name), _TEXT, column))


def _prompt_column(piece: Piece, options: PromptOptions) -> str:
    """Unless the user named a column, chats and token ids are also looked for under their usual names."""
    names: list[str] = piece.table.column_names
    if options.text_column != "text":
        candidates = [options.text_column]
    elif options.ids_column:
        candidates = ["text", options.ids_column, "messages"]
    else:
        candidates = ["text", "messages", "input_ids"]
    for candidate in candidates:
        if name := find_column(names, candidate):
            if names.count(name) > 1:
                raise Error(f"Two columns of {piece.source} are named {name!r}. Rename one.")
            return name
    raise missing_column(piece.source, options.text_column, names)


def _unpadded(piece: Piece, name: str) -> Piece:
    """The piece without its attention_mask, and without the ids in column `name` that the mask hides."""
    table = piece.table
    mask_name = find_column(table.column_names, "attention_mask")
    if not mask_name or prompt_kind(table[name].type) != "ids":
        return piece
    kept = []
    for i, (ids, mask) in enumerate(zip(table[name].to_pylist(), table[mask_name].to_pylist(), strict=True)):
        if not isinstance(mask, list) or len(mask) != len(ids or ()):
            raise Error(f"The attention_mask in {piece.where(i)} is not as long as its ids. Mend or drop it.")
        kept.append(list(compress(ids or (), mask)))
    table = table.set_column(table.column_names.index(name), name, pa.array(kept, pa.list_(pa.int64())))
    return replace(piece, table=table.drop_columns(mask_name))


def _of_one_kind(pieces: Iterable[Piece]) -> Iterator[Piece]:
    kinds = set()
    for piece in pieces:
        kinds.add(prompt_kind(piece.table[_TEXT].type))
        if len(kinds) > 1:
            raise Error(f"From {piece.where(0)} on, text, chats or token ids are mixed. Give each kind its own run.")
        yield piece
