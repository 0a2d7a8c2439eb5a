"""Tokenising a dataset, and choosing the rows to keep, before any model runs."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from actdb.ingest.completions import Completions
from actdb.ingest.keeping import Keeping
from actdb.ingest.overlap import overlapping
from actdb.ingest.rendering import TOKENIZED_FILE
from actdb.ingest.sources import find_column
from actdb.ingest.tokenizing import Tokenize, Tokenized, check_ids, check_size, name_prompt
from actdb.ingest.vocabulary import Vocabulary
from actdb.ingest.work import spans
from actdb.store.columns import kind_of
from actdb.store.errors import Error, listing, notify
from actdb.store.files import content_id
from actdb.store.index import COMPLETIONS, ROWS, TOKENS, IndexWriter
from actdb.store.records import Plan

_BATCH_CHARS = 1 << 17


@dataclass(frozen=True)
class Planning:
    """All that decides a plan, but for the prompts and the tokenizer."""

    keeping: Keeping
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
    tokenized: list[Tokenized]
    completions: dict[str, list[Any]]
    span_columns: list[list[Any]]


def stage_plan(folder: Path, tokenizer: Any, planning: Planning) -> Plan:
    """Write `tokens.parquet`, `rows.parquet` and any `completions.parquet` beside a folder's `prompts.parquet`."""
    vocabulary, keeping = Vocabulary(tokenizer), planning.keeping
    tokenize = Tokenize(tokenizer, add_special_tokens=planning.add_special_tokens)
    completions = Completions(tokenize, planning.context, planning.vocab_size)
    ids_digest, places_digest, rows_digest = (xxhash.xxh3_128() for _ in range(3))
    n_tokens = n_rows = longest = n_truncated = n_unmatched = 0
    with ExitStack() as stack:
        tokens_file = stack.enter_context(IndexWriter(folder / "tokens.parquet", TOKENS))
        rows_file = stack.enter_context(IndexWriter(folder / "rows.parquet", ROWS))
        if planning.scored:
            completions_file = stack.enter_context(IndexWriter(folder / "completions.parquet", COMPLETIONS))
        for batch in _batches(folder, tokenize, planning):
            tokens = _with_roles(_tokens(batch, vocabulary, planning), batch)
            if planning.scored or planning.n_generated:
                _check_open_ended(tokenize, batch)
            if planning.scored:
                ids = [one.ids for one in batch.tokenized]
                completions_file.write(completions.tokenize(batch.first, batch.texts, ids, batch.completions))
            pos = tokens["pos"].to_numpy()
            starts, ends = keeping.rows(tokens, batch.texts, batch.span_columns)
            numbers = np.arange(n_rows, n_rows + len(ends))
            rows = pa.table([numbers, pos[starts], *tokens.take(ends).columns], schema=ROWS)
            tokens_file.write(tokens)
            rows_file.write(rows)
            ids_digest.update(_interleaved(tokens, "pos", "token_id"))
            places_digest.update(_interleaved(tokens, "char_start", "char_end", "n_tokens", "turn"))
            places_digest.update("".join(repr(one.turns) for one in batch.tokenized if one.turns).encode())
            rows_digest.update(_interleaved(rows, "prompt_id", "pos_start", "pos"))
            n_tokens += len(tokens)
            n_rows += len(rows)
            longest = max(longest, int(pos.max()) + 1)
            n_truncated += int(tokens["truncated"].to_numpy()[pos == 0].sum())
            n_unmatched += len(batch.texts) - len(rows["prompt_id"].unique())
    if not n_rows:
        raise Error("No prompt has a token to keep. Check --role and --span.")
    if n_unmatched:
        notify(f"{n_unmatched:,} prompts have no token to keep, so they have no rows.")
    if n_truncated:
        notify(f"{n_truncated:,} prompts were cut to {longest} tokens; their rows have truncated = true.")
    completions.report(list(planning.scored))
    token_ids, scored = ids_digest.hexdigest(), completions.digest.hexdigest() if planning.scored else None
    kept = content_id([rows_digest.hexdigest(), keeping.skip_special]) if keeping.narrows else None
    identity = [
        token_ids,
        places_digest.hexdigest(),
        str(keeping.choice),
        kept,
        sorted(vocabulary.seen.items()),
        scored,
    ]
    return Plan(content_id(identity), token_ids, n_tokens, n_rows, longest, scored, kept)


def _check_open_ended(tokenize: Tokenize, batch: _Batch) -> None:
    if tokenize.after and any(one.offsets and not one.offsets[-1][1] for one in batch.tokenized):
        raise Error(
            f"The tokenizer ends each prompt with {tokenize.tokenizer.decode(tokenize.after)!r}, so nothing can "
            "follow one. Add --no-add-special-tokens, or leave out --score and --generate."
        )


def _interleaved(table: pa.Table, *names: str) -> bytes:
    return np.column_stack([table[name].fill_null(-1).to_numpy() for name in names]).tobytes()


def _batches(folder: Path, tokenize: Tokenize, planning: Planning) -> Iterator[_Batch]:
    schema, span, side = pq.read_schema(folder / "prompts.parquet"), planning.keeping.span, folder / TOKENIZED_FILE
    scored = {name: _column(schema, name, "text") for name in planning.scored}
    spanned = [_column(schema, name) for name in span.columns] if span else []
    given = (
        [_column(schema, planning.ids_column, "list of integer")] if planning.ids_column and not side.exists() else []
    )
    names = list(dict.fromkeys(["text", *scored.values(), *spanned, *given]))
    settled = (Tokenized(*line) for line in _lines(side, ["ids", "offsets", "turns"])) if side.exists() else None
    for first, lines in _grouped(_lines(folder / "prompts.parquet", names)):
        columns = dict(zip(names, map(list, zip(*lines, strict=True)), strict=True))
        texts = columns["text"]
        if settled:
            tokenized = [next(settled) for _ in texts]
        elif given:
            for i, ids in enumerate(columns[given[0]]):
                check_ids(name_prompt(first + i, texts[i]), ids)
            tokenized = tokenize.placed(texts, columns[given[0]])
        else:
            tokenized = tokenize(texts)
        completions = {name: columns[column] for name, column in scored.items()}
        yield _Batch(first, texts, tokenized, completions, [columns[name] for name in spanned])


def _lines(path: Path, names: list[str]) -> Iterator[tuple[Any, ...]]:
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(256, columns=names):
            yield from zip(*(batch[name].to_pylist() for name in names), strict=True)


def _grouped(lines: Iterator[tuple[Any, ...]]) -> Iterator[tuple[int, list[tuple[Any, ...]]]]:
    group: list[tuple[Any, ...]] = []
    first = n_chars = 0
    for line in lines:
        size = sum(len(cell) for cell in line if isinstance(cell, str | list))
        check_size(first + len(group), line[0], size)
        group.append(line)
        n_chars += size
        if n_chars >= _BATCH_CHARS:
            yield first, group
            first, group, n_chars = first + len(group), [], 0
    if group:
        yield first, group


def _column(schema: pa.Schema, wanted: str, kind: str | None = None) -> str:
    own = schema.names[2:]
    if not (name := find_column(own, wanted) or find_column(own, f"user_{wanted}")):
        raise Error(f"The prompts have no column {wanted!r}. Their other columns: {listing(own)}.")
    if kind and kind_of(schema.field(name).type) not in (kind, "null"):
        raise Error(f"Column {wanted!r} holds {kind_of(schema.field(name).type)} values, not {kind}. Convert it.")
    return name


def _tokens(batch: _Batch, vocabulary: Vocabulary, limits: Planning) -> pa.Table:
    first, texts, encoded = batch.first, batch.texts, [one.ids for one in batch.tokenized]
    full = np.array([len(ids) for ids in encoded])
    limit = limits.max_tokens or limits.context or int(full.max())
    for i in np.flatnonzero(full == 0):
        raise Error(f"{name_prompt(first + i, texts[i])} is empty to this tokenizer: it gives no tokens. Remove it.")
    for i in () if limits.truncate else np.flatnonzero(full > limit):
        raise Error(
            f"{name_prompt(first + i, texts[i])} has {full[i]:,} tokens, and the limit is {limit:,}. "
            "Shorten it, keep its start with --truncate, or cut it up with --window."
        )
    for i in np.flatnonzero(full > limit) if limits.scored or limits.n_generated else ():
        raise Error(f"{name_prompt(first + i, texts[i])} would be cut, and then nothing follows from it. Shorten it.")
    lengths = np.minimum(full, limit)
    for i in np.flatnonzero(lengths + limits.n_generated - 1 > (limits.context or np.inf)):
        raise Error(
            f"{name_prompt(first + i, texts[i])} has {lengths[i]:,} tokens, and the model reads at most "
            f"{limits.context:,}, so it cannot go on for {limits.n_generated:,}. Lower --generate."
        )
    prompt = np.repeat(np.arange(len(texts)), lengths)
    pos = np.arange(len(prompt)) - (lengths.cumsum() - lengths)[prompt]
    ids = np.fromiter(chain.from_iterable(ids[:limit] for ids in encoded), np.int64, len(prompt))
    for t in np.flatnonzero(ids >= limits.vocab_size):
        raise Error(
            f"{name_prompt(first + prompt[t], texts[prompt[t]])} has token id {ids[t]}, and the model knows only "
            f"{limits.vocab_size:,} tokens. Use the model's own tokenizer."
        )
    pairs = chain.from_iterable((one.offsets or [(-1, -1)] * len(one.ids))[:limit] for one in batch.tokenized)
    offsets = np.fromiter(chain.from_iterable(pairs), np.int32, 2 * len(ids)).reshape(-1, 2).T
    text, is_special = vocabulary.describe(ids)
    columns = [first + prompt, pos, lengths[prompt] - 1 - pos, ids, text]
    columns += [*(pa.array(own, mask=own < 0) for own in offsets), is_special, full[prompt], (full > limit)[prompt]]
    return pa.table([*columns, pa.nulls(len(ids), pa.string()), pa.nulls(len(ids), pa.int32())], schema=TOKENS)


def _with_roles(tokens: pa.Table, batch: _Batch) -> pa.Table:
    """A token has the role of the message that it overlaps. The rest are the template's, in the turn before them."""
    lines = [turn | {"prompt": i} for i, one in enumerate(batch.tokenized, batch.first) for turn in one.turns]
    if not lines:
        return tokens
    turns = pa.Table.from_pylist(lines)
    owners, starts, ends = (turns[name].to_numpy() for name in ("prompt", "start", "end"))
    inside, message = spans(*overlapping(tokens, owners, starts, ends))
    own = np.full(len(tokens), -1)
    np.maximum.at(own, inside, message)
    latest = np.maximum.accumulate(own)
    is_before = (latest < 0) | (owners[latest] != tokens["prompt_id"].to_numpy())
    role = turns["role"].take(pa.array(own, mask=own < 0)).fill_null("template")
    turn = turns["turn"].take(pa.array(latest, mask=is_before)).cast(pa.int32())
    return pa.table([*tokens.columns[:-2], role, turn], schema=TOKENS)
