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
from actdb._util.spelling import option
from actdb._util.threads import map_ahead
from actdb.ingest.plans.completions import Completions
from actdb.ingest.plans.row_selection import RowSelection
from actdb.ingest.plans.spans import overlapping
from actdb.ingest.plans.vocabulary import Vocabulary
from actdb.ingest.prompts.columns import find_column
from actdb.ingest.prompts.tokenized_file import TOKENIZED_FILE, TokenizedReader
from actdb.ingest.tokenizing import (
    MAX_PROMPT_CHARS,
    BatchTokenizer,
    Tokenized,
    check_ids,
    check_size,
    name_prompt,
    settings_restored,
)
from actdb.store.format.columns import kind_of
from actdb.store.format.index import COMPLETIONS, ROWS, TOKENS, IndexWriter
from actdb.store.format.records import Plan
from actdb.store.local import content_id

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


@dataclass(frozen=True)
class _Batch:
    first: int  # its first prompt's id
    texts: list[str]
    tokenized: Tokenized
    turns: pa.Array | None  # each chat's messages
    completions: dict[str, list[Any]]
    span_columns: list[list[Any]]  # the cells of `Span.columns`

    def name(self, i: int) -> str:
        return name_prompt(self.first + i, self.texts[i])


def stage_plan(folder: Path, tokenizer: Any, settings: PlanSettings) -> Plan:
    """Write `tokens.parquet`, `rows.parquet` and any `completions.parquet` beside a folder's `prompts.parquet`."""
    vocabulary = Vocabulary(tokenizer)
    row_selection = settings.row_selection
    # Token ids and kept rows are hashed apart from offsets and roles, since only they are part of a recipe.
    ids_digest, offsets_digest, rows_digest = xxhash.xxh3_128(), xxhash.xxh3_128(), xxhash.xxh3_128()
    n_tokens = n_rows = longest = n_truncated = n_unmatched = 0
    with settings_restored(tokenizer), ExitStack() as stack:
        tokenize = BatchTokenizer(tokenizer, add_special_tokens=settings.add_special_tokens)
        completions = Completions(tokenize, settings.context, settings.vocab_size)
        tokens_file = stack.enter_context(IndexWriter(folder / "tokens.parquet", TOKENS))
        rows_file = stack.enter_context(IndexWriter(folder / "rows.parquet", ROWS))
        if settings.scored:
            completions_file = stack.enter_context(IndexWriter(folder / "completions.parquet", COMPLETIONS))
        for batch in stack.enter_context(closing(_batches(folder, tokenize, settings))):
            lengths = _lengths(batch, settings)
            tokens = _with_roles(_tokens(batch, lengths, vocabulary, settings.vocab_size), batch)
            if settings.scored or settings.n_generated:
                _check_open_ended(tokenize, batch.tokenized)
            if settings.scored:
                ids = batch.tokenized.lists()
                completions_file.write(completions.tokenize(batch.first, batch.texts, ids, batch.completions))
            starts, ends = row_selection.rows(tokens, batch.texts, batch.span_columns)
            rows = _rows(tokens, n_rows, starts, ends)
            tokens_file.write(tokens)
            rows_file.write(rows)
            ids_digest.update(_interleaved(tokens, "pos", "token_id"))
            offsets_digest.update(_interleaved(tokens, "char_start", "char_end", "n_tokens", "turn"))
            if batch.turns:
                offsets_digest.update("".join(map(repr, filter(None, batch.turns.to_pylist()))).encode())
            if row_selection.narrows:
                rows_digest.update(_interleaved(rows, "prompt_id", "pos_start", "pos"))
                n_unmatched += len(batch.texts) - len(rows["prompt_id"].unique())
            n_tokens += len(tokens)
            n_rows += len(rows)
            longest = max(longest, int(lengths.max()))
            n_truncated += int((lengths < batch.tokenized.lengths).sum())
    if not n_rows:
        raise Error(f"No prompt has a token to keep. Check what {option('role')} and {option('span')} ask for.")
    if n_unmatched:
        notify(f"{n_unmatched:,} prompts have no token to keep, so they have no rows.")
    if n_truncated:
        notify(f"{n_truncated:,} prompts were cut to {longest} tokens; their rows have truncated = true.")
    completions.report(list(settings.scored))
    token_ids = ids_digest.hexdigest()
    scored = completions.digest.hexdigest() if settings.scored else None
    kept = content_id([rows_digest.hexdigest(), row_selection.skip_special]) if row_selection.narrows else None
    identity = [
        token_ids,
        offsets_digest.hexdigest(),
        str(row_selection.choice),
        kept,
        sorted(vocabulary.seen.items()),
        scored,
    ]
    return Plan(content_id(identity), token_ids, n_tokens, n_rows, longest, scored, kept)


def _check_open_ended(tokenize: BatchTokenizer, tokenized: Tokenized) -> None:
    """Refuse prompts whose last token the tokenizer added, such as EOS. Such a token's offsets are (0, 0)."""
    if tokenize.suffix and (tokenized.offsets[tokenized.bounds[1:] - 1, 1] == 0).any():
        raise Error(
            f"The tokenizer ends each prompt with {tokenize.tokenizer.decode(tokenize.suffix)!r}, so nothing can "
            f"follow one. Add {option('add_special_tokens', False)}, or leave out {option('score')} and "
            f"{option('generate')}."
        )


def _interleaved(table: pa.Table, *names: str) -> memoryview:
    """Those columns' bytes, line by line, so that their hash does not depend on where the batches were cut."""
    columns = [table[name].fill_null(-1) if table[name].null_count else table[name] for name in names]
    return np.column_stack([column.to_numpy() for column in columns]).data


def _batches(folder: Path, tokenize: BatchTokenizer, settings: PlanSettings) -> Generator[_Batch]:
    """The prompts with their tokens: those made when they were read, or a column of ids, or else new ones."""
    schema = pq.read_schema(folder / "prompts.parquet")
    span = settings.row_selection.span
    is_tokenized = (folder / TOKENIZED_FILE).exists()
    scored = {name: _column(schema, name, "text") for name in settings.scored}
    span_names = [_column(schema, name) for name in span.columns] if span else []
    needed = ["text", *scored.values(), *span_names]
    ids_name = None
    if settings.ids_column and not is_tokenized:
        ids_name = _column(schema, settings.ids_column, "list of integer")
        needed.append(ids_name)
    names = list(dict.fromkeys(needed))

    def batch_of(group: _Group, reader: TokenizedReader | None = None) -> _Batch:
        first, columns = group
        texts = columns["text"]
        turns = None
        if reader:
            tokenized, turns = reader.read(len(texts))
        elif ids_name:
            for i, ids in enumerate(columns[ids_name]):
                check_ids(name_prompt(first + i, texts[i]), ids)
            tokenized = tokenize.with_offsets(texts, columns[ids_name])
        else:
            tokenized = tokenize(texts)
        completions = {name: columns[column] for name, column in scored.items()}
        return _Batch(first, texts, tokenized, turns, completions, [columns[name] for name in span_names])

    with pq.ParquetFile(folder / "prompts.parquet") as prompts:
        if is_tokenized:
            with pa.OSFile(str(folder / TOKENIZED_FILE)) as file:
                reader = TokenizedReader(file)
                yield from (batch_of(group, reader) for group in _grouped(prompts, names))
        else:
            yield from map_ahead(batch_of, _grouped(prompts, names), tokenize.n_threads)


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


def _first_true(flags: NDArray) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def _lengths(batch: _Batch, settings: PlanSettings) -> NDArray:
    """How many of each prompt's tokens the model reads."""
    full = batch.tokenized.lengths
    limit = settings.max_tokens or settings.context or int(full.max())
    if (i := _first_true(full == 0)) is not None:
        raise Error(f"{batch.name(i)} is empty to this tokenizer: it gives no tokens. Remove it.")
    if (i := _first_true(full > limit)) is not None:
        if not settings.truncate:
            raise Error(
                f"{batch.name(i)} has {full[i]:,} tokens, and the limit is {limit:,}. "
                f"Shorten it, keep its start with {option('truncate', True)}, or cut it up with {option('window')}."
            )
        if settings.scored or settings.n_generated:
            raise Error(f"{batch.name(i)} would be cut, and then nothing follows from it. Shorten it.")
    lengths: NDArray = np.minimum(full, limit)
    n_read = lengths + settings.n_generated - 1  # the last generated token is never fed back
    if settings.context and (i := _first_true(n_read > settings.context)) is not None:
        raise Error(
            f"{batch.name(i)} has {lengths[i]:,} tokens, and the model reads at most "
            f"{settings.context:,}, so it cannot go on for {settings.n_generated:,}. "
            f"Lower {option('generate')}."
        )
    return lengths


def _tokens(batch: _Batch, lengths: NDArray, vocabulary: Vocabulary, vocab_size: int) -> pa.Table:
    """The batch's lines of `tokens.parquet`, with each prompt cut to its length."""
    read = batch.tokenized
    full = read.lengths
    if (lengths < full).any():
        read = read.slices(read.bounds[:-1], read.bounds[:-1] + lengths)
    prompt_ids = np.arange(batch.first, batch.first + len(lengths)).repeat(lengths)
    if (t := _first_true(read.ids >= vocab_size)) is not None:
        raise Error(
            f"{batch.name(prompt_ids[t] - batch.first)} has token id {read.ids[t]}, and the model knows only "
            f"{vocab_size:,} tokens. Use the model's own tokenizer."
        )
    bounds = read.bounds.astype(np.int32)
    line = np.arange(len(read.ids), dtype=np.int32)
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
    """As `pa.array(flags)`. NumPy packs the bits, since it is many times faster at that than Arrow."""
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, pa.py_buffer(np.packbits(flags, bitorder="little"))])


def _null_if_negative(values: NDArray) -> pa.Array:
    validity = _booleans(values >= 0).buffers()[1] if values.min() < 0 else None
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, pa.py_buffer(values)])


def _with_roles(tokens: pa.Table, batch: _Batch) -> pa.Table:
    """A token has the role of the message that it overlaps. The rest are the template's, in the turn before them."""
    if not batch.turns:
        return tokens
    messages = batch.turns.flatten()
    if not messages:
        return tokens
    prompt_of_message = batch.first + batch.turns.value_parent_indices().to_numpy()
    starts, ends, turn_numbers = (messages.field(name).to_numpy() for name in ("start", "end", "turn"))
    lines, message_of_line = expand_ranges(*overlapping(tokens, prompt_of_message, starts, ends))
    # Each token's message, or -1. A token that overlaps two goes to the later.
    message = np.full(len(tokens), -1)
    np.maximum.at(message, lines, message_of_line)
    latest = np.maximum.accumulate(message)
    before_any_message = (latest < 0) | (prompt_of_message[latest] != tokens["prompt_id"].to_numpy())
    role = pa.concat_arrays([pa.array(["template"]), messages.field("role")]).take(message + 1)
    turn = _null_if_negative(np.where(before_any_message, -1, turn_numbers[latest]))
    return pa.table([*tokens.drop_columns(["role", "turn"]).columns, role, turn], schema=TOKENS)


def _rows(tokens: pa.Table, first_row: int, starts: NDArray, ends: NDArray) -> pa.Table:
    """The batch's lines of `rows.parquet`. `starts` and `ends` are each row's first and last line of `tokens`."""
    kept = tokens if len(ends) == len(tokens) else tokens.take(ends)
    numbers = np.arange(first_row, first_row + len(ends))
    return pa.table([numbers, tokens["pos"].to_numpy()[starts], *kept.columns], schema=ROWS)
