"""Tokenising a dataset, and choosing the rows to keep, before any model runs."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.errors import Error, listing, notify
from actdb._util.threads import map_ahead
from actdb.ingest.plans.completions import Completions
from actdb.ingest.plans.row_selection import RowSelection
from actdb.ingest.plans.spans import overlapping
from actdb.ingest.plans.vocabulary import Vocabulary
from actdb.ingest.prompts.sources import find_column
from actdb.ingest.prompts.tokenized_file import TOKENIZED_FILE, TokenizedReader
from actdb.ingest.tokenizing import (
    MAX_PROMPT_CHARS,
    Tokenize,
    Tokenized,
    check_ids,
    check_size,
    name_prompt,
    settings_restored,
)
from actdb.store.files import content_id
from actdb.store.format.columns import kind_of
from actdb.store.format.index import COMPLETIONS, ROWS, TOKENS, IndexWriter
from actdb.store.format.records import Plan

# The id of a plan of chats depends on where its batches end, so this and `_grouped` must stay as they are.
_BATCH_CHARS = 1 << 17
_Group = tuple[int, dict[str, list[Any]]]  # the first prompt's id, and some columns


@dataclass(frozen=True)
class PlanSettings:
    """All that decides a plan, but for the prompts and the tokenizer."""

    row_selection: RowSelection
    max_tokens: int | None
    truncate: bool
    context: int | None
    vocab_size: int
    ids_column: str | None
    add_special_tokens: bool
    scored: tuple[str, ...]
    n_generated: int


@dataclass(frozen=True)
class _Batch:
    first: int
    texts: list[str]
    tokenized: Tokenized
    turns: pa.Array | None  # each chat's messages
    completions: dict[str, list[Any]]
    span_columns: list[list[Any]]

    def name(self, i: int) -> str:
        return name_prompt(self.first + i, self.texts[i])


def stage_plan(folder: Path, tokenizer: Any, planning: PlanSettings) -> Plan:
    """Write `tokens.parquet`, `rows.parquet` and any `completions.parquet` beside a folder's `prompts.parquet`."""
    vocabulary, row_selection = Vocabulary(tokenizer), planning.row_selection
    ids_digest, places_digest, rows_digest = (xxhash.xxh3_128() for _ in range(3))
    n_tokens = n_rows = longest = n_truncated = n_unmatched = 0
    with settings_restored(tokenizer), ExitStack() as stack:
        tokenize = Tokenize(tokenizer, add_special_tokens=planning.add_special_tokens)
        completions = Completions(tokenize, planning.context, planning.vocab_size)
        tokens_file = stack.enter_context(IndexWriter(folder / "tokens.parquet", TOKENS))
        rows_file = stack.enter_context(IndexWriter(folder / "rows.parquet", ROWS))
        if planning.scored:
            completions_file = stack.enter_context(IndexWriter(folder / "completions.parquet", COMPLETIONS))
        for batch in stack.enter_context(closing(_batches(folder, tokenize, planning))):
            lengths = _lengths(batch, planning)
            tokens = _with_roles(_tokens(batch, lengths, vocabulary, planning.vocab_size), batch)
            if planning.scored or planning.n_generated:
                _check_open_ended(tokenize, batch.tokenized)
            if planning.scored:
                ids = batch.tokenized.lists()
                completions_file.write(completions.tokenize(batch.first, batch.texts, ids, batch.completions))
            rows = _rows(tokens, n_rows, *row_selection.rows(tokens, batch.texts, batch.span_columns))
            tokens_file.write(tokens)
            rows_file.write(rows)
            ids_digest.update(_interleaved(tokens, "pos", "token_id"))
            places_digest.update(_interleaved(tokens, "char_start", "char_end", "n_tokens", "turn"))
            if batch.turns:
                places_digest.update("".join(map(repr, filter(None, batch.turns.to_pylist()))).encode())
            if row_selection.narrows:
                rows_digest.update(_interleaved(rows, "prompt_id", "pos_start", "pos"))
                n_unmatched += len(batch.texts) - len(rows["prompt_id"].unique())
            n_tokens += len(tokens)
            n_rows += len(rows)
            longest = max(longest, int(lengths.max()))
            n_truncated += int((lengths < batch.tokenized.lengths).sum())
    if not n_rows:
        raise Error("No prompt has a token to keep. Check --role and --span.")
    if n_unmatched:
        notify(f"{n_unmatched:,} prompts have no token to keep, so they have no rows.")
    if n_truncated:
        notify(f"{n_truncated:,} prompts were cut to {longest} tokens; their rows have truncated = true.")
    completions.report(list(planning.scored))
    token_ids, scored = ids_digest.hexdigest(), completions.digest.hexdigest() if planning.scored else None
    kept = content_id([rows_digest.hexdigest(), row_selection.skip_special]) if row_selection.narrows else None
    identity = [
        token_ids,
        places_digest.hexdigest(),
        str(row_selection.choice),
        kept,
        sorted(vocabulary.seen.items()),
        scored,
    ]
    return Plan(content_id(identity), token_ids, n_tokens, n_rows, longest, scored, kept)


def _check_open_ended(tokenize: Tokenize, tokenized: Tokenized) -> None:
    if tokenize.after and (tokenized.offsets[tokenized.bounds[1:] - 1, 1] == 0).any():
        raise Error(
            f"The tokenizer ends each prompt with {tokenize.tokenizer.decode(tokenize.after)!r}, so nothing can "
            "follow one. Add --no-add-special-tokens, or leave out --score and --generate."
        )


def _interleaved(table: pa.Table, *names: str) -> memoryview:
    columns = [table[name].fill_null(-1) if table[name].null_count else table[name] for name in names]
    return np.column_stack([column.to_numpy() for column in columns]).data


def _batches(folder: Path, tokenize: Tokenize, planning: PlanSettings) -> Generator[_Batch]:
    schema, span, side = (
        pq.read_schema(folder / "prompts.parquet"),
        planning.row_selection.span,
        folder / TOKENIZED_FILE,
    )
    scored = {name: _column(schema, name, "text") for name in planning.scored}
    spanned = [_column(schema, name) for name in span.columns] if span else []
    given = (
        [_column(schema, planning.ids_column, "list of integer")] if planning.ids_column and not side.exists() else []
    )
    names = list(dict.fromkeys(["text", *scored.values(), *spanned, *given]))

    def batch_of(group: _Group, settled: TokenizedReader | None = None) -> _Batch:
        first, columns = group
        texts, turns = columns["text"], None
        if settled:
            tokenized, turns = settled.read(len(texts))
        elif given:
            for i, ids in enumerate(columns[given[0]]):
                check_ids(name_prompt(first + i, texts[i]), ids)
            tokenized = tokenize.placed(texts, columns[given[0]])
        else:
            tokenized = tokenize(texts)
        completions = {name: columns[column] for name, column in scored.items()}
        return _Batch(first, texts, tokenized, turns, completions, [columns[name] for name in spanned])

    with pq.ParquetFile(folder / "prompts.parquet") as prompts:
        if side.exists():
            with pa.OSFile(str(side)) as file:
                settled = TokenizedReader(file)
                yield from (batch_of(group, settled) for group in _grouped(prompts, names))
        else:
            yield from map_ahead(batch_of, _grouped(prompts, names), tokenize.n_threads)


def _grouped(prompts: pq.ParquetFile, names: list[str]) -> Iterator[_Group]:
    """A group ends with the prompt that brings it to `_BATCH_CHARS`."""
    held: dict[str, list[Any]] = {name: [] for name in names}
    first = n_prompts = n_chars = 0
    for batch in prompts.iter_batches(256, columns=names, use_threads=False):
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
    own = schema.names[2:]
    if not (name := find_column(own, wanted) or find_column(own, f"user_{wanted}")):
        raise Error(f"The prompts have no column {wanted!r}. Their other columns: {listing(own)}.")
    if kind and kind_of(schema.field(name).type) not in (kind, "null"):
        raise Error(f"Column {wanted!r} holds {kind_of(schema.field(name).type)} values, not {kind}. Convert it.")
    return name


def _first_true(flags: NDArray) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def _lengths(batch: _Batch, limits: PlanSettings) -> NDArray:
    """How many of each prompt's tokens the model reads."""
    full = batch.tokenized.lengths
    limit = limits.max_tokens or limits.context or int(full.max())
    if (i := _first_true(full == 0)) is not None:
        raise Error(f"{batch.name(i)} is empty to this tokenizer: it gives no tokens. Remove it.")
    if (i := _first_true(full > limit)) is not None:
        if not limits.truncate:
            raise Error(
                f"{batch.name(i)} has {full[i]:,} tokens, and the limit is {limit:,}. "
                "Shorten it, keep its start with --truncate, or cut it up with --window."
            )
        if limits.scored or limits.n_generated:
            raise Error(f"{batch.name(i)} would be cut, and then nothing follows from it. Shorten it.")
    lengths: NDArray = np.minimum(full, limit)
    if limits.context and (i := _first_true(lengths + limits.n_generated - 1 > limits.context)) is not None:
        raise Error(
            f"{batch.name(i)} has {lengths[i]:,} tokens, and the model reads at most "
            f"{limits.context:,}, so it cannot go on for {limits.n_generated:,}. Lower --generate."
        )
    return lengths


def _tokens(batch: _Batch, lengths: NDArray, vocabulary: Vocabulary, vocab_size: int) -> pa.Table:
    read, full = batch.tokenized, batch.tokenized.lengths
    if (lengths < full).any():
        read = read.pieces(read.bounds[:-1], read.bounds[:-1] + lengths)
    prompt_ids = np.arange(batch.first, batch.first + len(lengths)).repeat(lengths)
    if (t := _first_true(read.ids >= vocab_size)) is not None:
        raise Error(
            f"{batch.name(prompt_ids[t] - batch.first)} has token id {read.ids[t]}, and the model knows only "
            f"{vocab_size:,} tokens. Use the model's own tokenizer."
        )
    bounds, line = read.bounds.astype(np.int32), np.arange(len(read.ids), dtype=np.int32)
    text, is_special = vocabulary.describe(read.ids)
    char_start, char_end = np.ascontiguousarray(read.offsets.T)
    columns = {
        "prompt_id": prompt_ids,
        "pos": line - bounds[:-1].repeat(lengths),
        "pos_from_end": (bounds[1:] - 1).repeat(lengths) - line,
        "token_id": read.ids,
        "token": text,
        "char_start": _null_if_negative(char_start),
        "char_end": _null_if_negative(char_end),
        "is_special": _booleans(is_special),
        "n_tokens": full.astype(np.int32).repeat(lengths),
        "truncated": _booleans((lengths < full).repeat(lengths)),
        "role": pa.nulls(len(line), pa.string()),
        "turn": pa.nulls(len(line), pa.int32()),
    }
    return pa.table(columns, schema=TOKENS)


def _booleans(flags: NDArray) -> pa.Array:
    """Packed by NumPy, which is many times faster at it than Arrow."""
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, pa.py_buffer(np.packbits(flags, bitorder="little"))])


def _null_if_negative(values: NDArray) -> pa.Array:
    known = _booleans(values >= 0).buffers()[1] if values.min() < 0 else None
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [known, pa.py_buffer(values)])


def _with_roles(tokens: pa.Table, batch: _Batch) -> pa.Table:
    """A token has the role of the message that it overlaps. The rest are the template's, in the turn before them."""
    if not batch.turns or not (turns := batch.turns.flatten()):
        return tokens
    owners = batch.first + batch.turns.value_parent_indices().to_numpy()
    starts, ends, numbers = (turns.field(name).to_numpy() for name in ("start", "end", "turn"))
    inside, message = expand_ranges(*overlapping(tokens, owners, starts, ends))
    own = np.full(len(tokens), -1)
    np.maximum.at(own, inside, message)
    latest = np.maximum.accumulate(own)
    is_before = (latest < 0) | (owners[latest] != tokens["prompt_id"].to_numpy())
    role = pa.concat_arrays([pa.array(["template"]), turns.field("role")]).take(own + 1)
    turn = _null_if_negative(np.where(is_before, -1, numbers[latest]))
    return pa.table([*tokens.columns[:-2], role, turn], schema=TOKENS)


def _rows(tokens: pa.Table, first_row: int, starts: NDArray, ends: NDArray) -> pa.Table:
    """`starts` and `ends` are lines of `tokens`."""
    kept = tokens if len(ends) == len(tokens) else tokens.take(ends)
    numbers = np.arange(first_row, first_row + len(ends))
    return pa.table([numbers, tokens["pos"].to_numpy()[starts], *kept.columns], schema=ROWS)
