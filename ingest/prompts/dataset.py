"""Turning a user's prompts into a dataset."""

import os
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, first_line, notify
from actdb._util.spelling import option
from actdb.ingest.options import PromptOptions
from actdb.ingest.parsing import header_of
from actdb.ingest.prompts.columns import find_path
from actdb.ingest.prompts.formats import conllu
from actdb.ingest.prompts.formats.text_file import plain_name
from actdb.ingest.prompts.pieces import Reading
from actdb.ingest.prompts.prompt_column import TEXT, PromptMaker, no_chat_column
from actdb.ingest.prompts.rendering import Renderer
from actdb.ingest.prompts.side_files import OWN_COLUMNS_FILE, TOKENIZED_FILE, open_for_writing, opening
from actdb.ingest.prompts.skipping import Skipped, noting_skipped
from actdb.ingest.prompts.sources import expand, is_treebank, read_source
from actdb.ingest.prompts.tables import unified
from actdb.ingest.prompts.words import LABEL
from actdb.ingest.tokenizing import settings_restored
from actdb.store.format.columns import free_names, kind_of
from actdb.store.format.index import IndexWriter
from actdb.store.format.records import Column, Dataset
from actdb.store.local import content_id

PromptBatch = tuple[NDArray, pa.ChunkedArray, pa.Table]  # ids, texts, and the user's columns
_PROMPTS_PER_READ = 1024


def stage_prompts(
    source: Any,
    options: PromptOptions,
    verbatim: Collection[str],
    folder: Path,
    tokenizer: Callable[[], Any],
    fields: Collection[str] = (),
) -> Dataset:
    """Write `prompts.parquet` into a folder. The `verbatim` columns stay text, even if they spell numbers.

    Those and `fields` may name fields within columns, which then become columns of their own.
    `tokenizer` loads one. It is called only for chats, token ids and document windows.
    """
    if not options.words_column and is_treebank(source):
        options = replace(options, words_column=conllu.WORDS)
    with noting_skipped(folder, options.skip_bad) as skipped, ExitStack() as stack:
        maker = PromptMaker(options, [*verbatim, *fields], skipped)
        reading = Reading(
            maker.keys, options.encoding, header_of(options.column_names), skipped, bool(options.words_column)
        )
        made = (maker.with_prompts(piece) for piece in read_source(source, reading) if len(piece.table))
        pieces = (piece for piece in made if len(piece.table))
        tables = stack.enter_context(closing(unified(pieces, list(map(str.lower, verbatim)))))
        first = _first(tables, skipped)
        prompts: Iterator[pa.Table] = chain([first], tables)
        kind = str(maker.kind)
        _check_chat_options(options, kind, first.column_names)
        if kind != "text" or options.wants_chats or options.window:
            loaded = tokenizer()
            stack.enter_context(settings_restored(loaded))
            prompts = stack.enter_context(closing(Renderer(loaded, options, kind, skipped).render(prompts, folder)))
            prompts = chain([_first(prompts, skipped)], prompts)
        return stage_tables(prompts, _source_name(source), folder)


def stage_without(dataset: Dataset, folder: Path, bad: NDArray, target: Path) -> Dataset:
    """Stage a folder's prompts again in `target`, less those whose ids are in `bad`."""

    def kept() -> Generator[pa.Table]:
        with ExitStack() as stack:
            prompts = stack.enter_context(pq.ParquetFile(folder / "prompts.parquet"))
            own = stack.enter_context(opening(folder / OWN_COLUMNS_FILE))
            tokenized = stack.enter_context(opening(folder / TOKENIZED_FILE))
            writer = stack.enter_context(open_for_writing(target / TOKENIZED_FILE)) if tokenized else None
            for batch in prompts.iter_batches(_PROMPTS_PER_READ):
                ids = batch["prompt_id"].to_numpy()
                keep = ~np.isin(ids, bad[bad.searchsorted(ids[0]) : bad.searchsorted(ids[-1], "right")])
                if tokenized and writer:
                    writer.write_batch(tokenized.read(len(batch)).filter(keep))
                columns = dict(zip([TEXT, *batch.schema.names[2:]], batch.columns[1:], strict=True))
                if own:
                    columns |= dict(zip(own.schema.names, own.read(len(batch)).columns, strict=True))
                if keep.any():
                    yield pa.table(columns).filter(keep)

    with closing(kept()) as tables:
        return stage_tables(tables, dataset.name, target)


def none_usable(first: Exception | None) -> Error:
    if first:
        return Error(f"No prompt can be used. The first fault: {first}")
    return Error("There are no prompts. Give at least one.")


def _first(tables: Iterator[pa.Table], skipped: Skipped) -> pa.Table:
    first = next(tables, None)
    if first is None:
        raise none_usable(skipped.first)
    return first


def _check_chat_options(options: PromptOptions, kind: str, names: list[str]) -> None:
    for_chats = ("system", "system_column", "tools_column", "chat_template_kwargs")
    given = [name for name in for_chats if getattr(options, name) is not None]
    if options.chat_end != "auto":
        given.append("chat_end")
    if given and kind != "chat" and not options.wants_chats:
        raise Error(f"{option(given[0])} is for chats, and these prompts are not. Add {option('chat', True)}.")
    for name in options.chat_columns.values():
        if not find_path(names, name):
            raise no_chat_column(name, names)


def stage_tables(tables: Iterator[pa.Table], name: str, folder: Path) -> Dataset:
    """Number the prompts and write them, with our own columns in a file apart."""
    labels_digest = xxhash.xxh3_128()
    first = next(tables)
    own = [column for column in first.column_names if column.startswith("\0") and column != TEXT]
    labels = [column for column in own if column.startswith(LABEL)]
    with ExitStack() as stack:
        if own:
            writer = stack.enter_context(open_for_writing(folder / OWN_COLUMNS_FILE, first.select(own).schema))

        def numbered() -> Iterator[PromptBatch]:
            start = 0
            for table in chain([first], tables):
                if own:
                    writer.write_table(table.select(own))
                if labels:
                    labels_digest.update("".join(map(repr, table.select(labels).to_pylist())).encode())
                yield np.arange(start, start + len(table)), table[TEXT], table.drop_columns([TEXT, *own])
                start += len(table)

        dataset = stage_dataset(numbered(), name, folder)
    # The words' labels are stored as those of tokens, by the dataset's id. So other labels must give another.
    return replace(dataset, id=content_id([dataset.id, labels_digest.hexdigest()])) if labels else dataset


def _source_name(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        return "prompts"
    paths = expand(source)
    return plain_name(paths[0]).stem if len(paths) == 1 else paths[0].resolve().parent.name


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
            for digest, column in zip(digests[1:], [text, *table.columns], strict=True):
                digest.update(spelt(column))
            n_prompts += len(ids)
    identity = [[(c.name, c.kind) for c in columns], [digest.hexdigest() for digest in digests]]
    return Dataset(content_id(identity), name, n_prompts, columns)


def spelt(column: pa.ChunkedArray) -> bytes:
    """Each value's `repr`, and a comma and a space. So a hash of these does not depend on where a column was cut."""
    if column.null_count == len(column):
        return b"None, " * len(column)
    if pa.types.is_boolean(column.type):
        words = pc.if_else(column, "True", "False")
    elif pa.types.is_integer(column.type):
        words = column.cast(pa.string())
    else:
        return f"{repr(column.to_pylist())[1:-1]}, ".encode()
    words = words.fill_null("None").combine_chunks()
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(words)], words), ", ")
    return bytes(joined[0].as_buffer()) + b", "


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
