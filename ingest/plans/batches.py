"""A staged dataset, read in batches of prompts with their tokens."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from actdb._util.errors import Error, listing
from actdb._util.threads import map_ahead
from actdb.ingest.options import IngestOptions
from actdb.ingest.plans.patterns import find_matches
from actdb.ingest.plans.row_selection import RowSelection
from actdb.ingest.prompts.columns import find_column
from actdb.ingest.prompts.side_files import OWN_COLUMNS_FILE, TOKENIZED_FILE, from_record_batch, opening
from actdb.ingest.tokenizing import MAX_PROMPT_CHARS, BatchTokenizer, Tokenized, check_ids, check_size, name_prompt
from actdb.store.format.columns import kind_of

# The id of a plan of chats depends on where its batches end, so this and `_grouped` must stay as they are.
_BATCH_CHARS = 1 << 17
_PROMPTS_PER_READ = 256
_Group = tuple[int, dict[str, list[Any]]]  # the first prompt's id, and some columns


@dataclass(frozen=True)
class PlanSettings:
    """All that decides a plan, but for the prompts and the tokenizer."""

    row_selection: RowSelection
    max_tokens: int | None
    truncate: bool
    context: int | None  # the most tokens that the model reads, if it says
    vocab_size: int
    ids_column: str | None
    add_special_tokens: bool
    scored: tuple[str, ...]  # the columns of completions
    n_generated: int
    keeps_end: bool  # of a prompt that is cut
    is_sampled: bool = False

    @property
    def n_fed_back(self) -> int:
        """Of the generated tokens. Only a sampled reply's last is read."""
        return max(0, self.n_generated - (not self.is_sampled))

    @classmethod
    def of(cls, options: IngestOptions, row_selection: RowSelection, context: int | None, vocab_size: int) -> Self:
        keeps_end = options.truncation_side == "left"
        return cls(
            row_selection=row_selection,
            max_tokens=options.max_tokens,
            truncate=options.truncate or keeps_end,
            context=context,
            vocab_size=vocab_size,
            ids_column=options.ids_column,
            add_special_tokens=options.add_special_tokens,
            scored=tuple(options.scored),
            n_generated=options.generate or 0,
            keeps_end=keeps_end,
        )


@dataclass(frozen=True)
class Batch:
    first: int  # its first prompt's id
    texts: list[str]
    tokenized: Tokenized
    turns: pa.Array | None  # each chat's messages
    completions: dict[str, list[Any]]
    span_columns: list[list[Any]]  # the cells of `Span.columns`, or else a regex's matches
    own: pa.RecordBatch | None  # our own columns, such as words and token types

    def name(self, i: int) -> str:
        return name_prompt(self.first + i, self.texts[i])

    def own_column(self, name: str) -> pa.Array | None:
        return self.own[name] if self.own is not None and name in self.own.schema.names else None

    def part(self, start: int, stop: int) -> "Batch":
        bounds = self.tokenized.bounds
        return Batch(
            self.first + start,
            self.texts[start:stop],
            self.tokenized.slices(bounds[start:stop], bounds[start + 1 : stop + 1]),
            None if self.turns is None else self.turns[start:stop],
            {name: cells[start:stop] for name, cells in self.completions.items()},
            [cells[start:stop] for cells in self.span_columns],
            None if self.own is None else self.own[start:stop],
        )


def read_batches(folder: Path, tokenize: BatchTokenizer, settings: PlanSettings) -> Generator[Batch]:
    """The tokens are those made when the prompts were read, or a column of ids, or else new ones."""
    schema = pq.read_schema(folder / "prompts.parquet")
    span = settings.row_selection.span
    scored = {name: _column(schema, name, "text") for name in settings.scored}
    span_names = [_column(schema, name) for name in span.columns] if span else []
    needed = ["text", *scored.values(), *span_names]
    ids_name = None
    if settings.ids_column and not (folder / TOKENIZED_FILE).exists():
        ids_name = _column(schema, settings.ids_column, "list of integer")
        needed.append(ids_name)

    def batch_of(found: tuple[_Group, pa.RecordBatch | None, pa.RecordBatch | None]) -> Batch:
        (first, columns), tokens, own = found
        texts = columns["text"]
        turns = None
        if tokens is not None:
            tokenized, turns = from_record_batch(tokens)
        elif ids_name:
            for i, ids in enumerate(columns[ids_name]):
                check_ids(name_prompt(first + i, texts[i]), ids)
            tokenized = tokenize.with_offsets(texts, columns[ids_name])
        else:
            tokenized = tokenize(texts)
        completions = {name: columns[column] for name, column in scored.items()}
        span_columns = [columns[name] for name in span_names]
        if span and span.kind == "regex":
            span_columns = [find_matches(span.value, texts, first)]
        return Batch(first, texts, tokenized, turns, completions, span_columns, own)

    with (
        pq.ParquetFile(folder / "prompts.parquet") as prompts,
        opening(folder / TOKENIZED_FILE) as tokens_file,
        opening(folder / OWN_COLUMNS_FILE) as own_file,
    ):

        def with_side_files(group: _Group) -> tuple[_Group, pa.RecordBatch | None, pa.RecordBatch | None]:
            tokens, own = (file.read(len(group[1]["text"])) if file else None for file in (tokens_file, own_file))
            return group, tokens, own

        groups = map(with_side_files, _grouped(prompts, list(dict.fromkeys(needed))))
        yield from map_ahead(batch_of, groups, 0 if tokens_file else tokenize.n_threads)


def _grouped(prompts: pq.ParquetFile, names: list[str]) -> Iterator[_Group]:
    """A group ends with the prompt that brings it to `_BATCH_CHARS`."""
    held: dict[str, list[Any]] = {name: [] for name in names}
    first = n_prompts = n_chars = 0
    for batch in prompts.iter_batches(_PROMPTS_PER_READ, columns=names, use_threads=False):
        sizes = np.zeros(len(batch), np.int64)
        for name in names:
            cells = batch[name].to_pylist()
            held[name] += cells
            sizes += np.fromiter(map(len if name == "text" else _size, cells), np.int64)
        for size in sizes.tolist():
            if size > MAX_PROMPT_CHARS:
                check_size(first + n_prompts, held["text"][n_prompts], size)
            n_prompts += 1
            n_chars += size
            if n_chars >= _BATCH_CHARS:
                yield first, {name: cells[:n_prompts] for name, cells in held.items()}
                held = {name: cells[n_prompts:] for name, cells in held.items()}
                first, n_prompts, n_chars = first + n_prompts, 0, 0
    if n_prompts:
        yield first, held


def _size(cell: object) -> int:
    return len(cell) if isinstance(cell, str | list) else 0


def _column(schema: pa.Schema, wanted: str, kind: str | None = None) -> str:
    """The stored name of a user's column. It has the prefix user_ if its own name is a built-in one."""
    own = schema.names[2:]  # after prompt_id and text
    name = find_column(own, wanted) or find_column(own, f"user_{wanted}")
    if not name:
        raise Error(f"The prompts have no column {wanted!r}. Their other columns: {listing(own)}.")
    if kind and kind_of(schema.field(name).type) not in (kind, "null"):
        raise Error(f"Column {wanted!r} holds {kind_of(schema.field(name).type)} values, not {kind}. Convert it.")
    return name
