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
from actdb.ingest.dataset import find_column
from actdb.ingest.options import TokenChoice
from actdb.ingest.vocabulary import Vocabulary
from actdb.store.columns import kind_of
from actdb.store.encodings import NDArray
from actdb.store.errors import Error, listing, notify
from actdb.store.files import content_id
from actdb.store.index import COMPLETIONS, ROWS, TOKENS, IndexWriter
from actdb.store.records import Plan

MAX_PROMPT_CHARS = 4 << 20
_BATCH_CHARS = 1 << 17


@dataclass(frozen=True)
class Planning:
    """All that decides a plan, but for the prompts and the tokenizer."""

    choice: TokenChoice
    max_tokens: int | None
    truncate: bool
    context: int | None
    vocab_size: int
    ids_column: str | None
    scored: tuple[str, ...]
    n_generated: int


def stage_plan(folder: Path, tokenizer: Any, planning: Planning) -> Plan:
    """Write `tokens.parquet`, `rows.parquet` and any `completions.parquet` beside a folder's `prompts.parquet`."""
    vocabulary, choice = Vocabulary(tokenizer), planning.choice
    if (planning.scored or planning.n_generated) and not planning.ids_column:
        _check_open_ended(tokenizer)
    completions = Completions(tokenizer, planning.context, planning.vocab_size)
    ids_digest, offsets_digest = xxhash.xxh3_128(), xxhash.xxh3_128()
    n_tokens = n_rows = longest = n_truncated = 0
    with ExitStack() as stack:
        tokens_file = stack.enter_context(IndexWriter(folder / "tokens.parquet", TOKENS))
        rows_file = stack.enter_context(IndexWriter(folder / "rows.parquet", ROWS))
        if planning.scored:
            completions_file = stack.enter_context(IndexWriter(folder / "completions.parquet", COMPLETIONS))
        for first, (texts, *others) in _batches(folder / "prompts.parquet", planning):
            ids, offsets = _encode(first, texts, others.pop() if planning.ids_column else None, tokenizer)
            tokens = _tokens(first, texts, ids, offsets, vocabulary, planning)
            if planning.scored:
                columns = dict(zip(planning.scored, others, strict=True))
                completions_file.write(completions.tokenize(first, texts, ids, columns))
            pos = tokens["pos"].to_numpy()
            kept = tokens.filter(_kept(tokens, choice))
            starts = np.zeros(len(kept), np.int32) if choice.pooling else kept["pos"]
            tokens_file.write(tokens)
            rows_file.write(pa.table([np.arange(n_rows, n_rows + len(kept)), starts, *kept.columns], schema=ROWS))
            ids_digest.update(_interleaved(tokens, "pos", "token_id"))
            offsets_digest.update(_interleaved(tokens, "char_start", "char_end", "n_tokens"))
            n_tokens += len(tokens)
            n_rows += len(kept)
            longest = max(longest, int(pos.max()) + 1)
            n_truncated += int(tokens["truncated"].to_numpy()[pos == 0].sum())
    if n_truncated:
        notify(f"{n_truncated:,} prompts were cut to {longest} tokens; their rows have truncated = true.")
    completions.report(list(planning.scored))
    token_ids, scored = ids_digest.hexdigest(), completions.digest.hexdigest() if planning.scored else None
    identity = [token_ids, offsets_digest.hexdigest(), str(choice), sorted(vocabulary.seen.items()), scored]
    return Plan(content_id(identity), token_ids, n_tokens, n_rows, longest, scored)


def _check_open_ended(tokenizer: Any) -> None:
    whole, bare = (tokenizer("a", add_special_tokens=added)["input_ids"] for added in (True, False))
    if bare and whole[-1] != bare[-1]:
        raise Error(
            f"The tokenizer ends each prompt with {tokenizer.decode(whole[-1:])!r}, so nothing can follow one. "
            "Name a --tokenizer that does not, or leave out --score and --generate."
        )


def _interleaved(table: pa.Table, *names: str) -> bytes:
    return np.column_stack([table[name].fill_null(-1).to_numpy() for name in names]).tobytes()


def _batches(path: Path, planning: Planning) -> Iterator[tuple[int, list[list[Any]]]]:
    """Yield (first prompt, columns): the texts, the completions, and last any token ids."""
    lines: list[tuple[Any, ...]] = []
    first = n_chars = 0
    with pq.ParquetFile(path) as file:
        names = ["text", *(_column(file.schema_arrow, name, "text") for name in planning.scored)]
        names += [_column(file.schema_arrow, planning.ids_column, "list of integer")] if planning.ids_column else []
        batches = file.iter_batches(256, columns=sorted(set(names)))
        for line in chain.from_iterable(zip(*(b[n].to_pylist() for n in names), strict=True) for b in batches):
            if (size := sum(len(cell or "") for cell in line)) > MAX_PROMPT_CHARS:
                raise Error(
                    f"{_name(first + len(lines), line[0])} has {size:,} characters, "
                    f"and the limit is {MAX_PROMPT_CHARS:,}. Split it."
                )
            lines.append(line)
            n_chars += size
            if n_chars >= _BATCH_CHARS:
                yield first, [list(column) for column in zip(*lines, strict=True)]
                first, lines, n_chars = first + len(lines), [], 0
    if lines:
        yield first, [list(column) for column in zip(*lines, strict=True)]


def _column(schema: pa.Schema, wanted: str, kind: str) -> str:
    own = schema.names[2:]
    if not (name := find_column(own, wanted) or find_column(own, f"user_{wanted}")):
        raise Error(f"The prompts have no column {wanted!r}. Their other columns: {listing(own)}.")
    if kind_of(schema.field(name).type) not in (kind, "null"):
        raise Error(f"Column {wanted!r} holds {kind_of(schema.field(name).type)} values, not {kind}. Convert it.")
    return name


def _encode(first: int, texts: list[str], given: list[Any] | None, tokenizer: Any) -> tuple[list[list[int]], Any]:
    """Each prompt's token ids, and their character offsets if those are known."""
    if given is None:
        found = tokenizer(texts, return_offsets_mapping=tokenizer.is_fast, return_attention_mask=False, verbose=False)
        return found["input_ids"], found.get("offset_mapping")
    for i, ids in enumerate(given):
        if not ids or None in ids or min(ids) < 0:
            raise Error(f"{_name(first + i, texts[i])} has the token ids {ids!r:.60}. Give numbers, 0 or more.")
    return given, None


def _name(prompt_id: int | np.integer[Any], text: str) -> str:
    return f"Prompt {prompt_id} ({text[:40]!r}{'...' * (len(text) > 40)})"


def _tokens(
    first: int, texts: list[str], encoded: list[list[int]], spans: Any, vocabulary: Vocabulary, limits: Planning
) -> pa.Table:
    full = np.array([len(ids) for ids in encoded])
    limit = limits.max_tokens or limits.context or int(full.max())
    for i in np.flatnonzero(full == 0):
        raise Error(f"{_name(first + i, texts[i])} is empty to this tokenizer: it gives no tokens. Remove it.")
    for i in () if limits.truncate else np.flatnonzero(full > limit):
        raise Error(
            f"{_name(first + i, texts[i])} has {full[i]:,} tokens, and the limit is {limit:,}. "
            "Shorten it, or keep its start with --truncate."
        )
    for i in np.flatnonzero(full > limit) if limits.scored or limits.n_generated else ():
        raise Error(f"{_name(first + i, texts[i])} would be cut, and then nothing follows from it. Shorten it.")
    lengths = np.minimum(full, limit)
    for i in np.flatnonzero(lengths + limits.n_generated - 1 > (limits.context or np.inf)):
        raise Error(
            f"{_name(first + i, texts[i])} has {lengths[i]:,} tokens, and the model reads at most "
            f"{limits.context:,}, so it cannot go on for {limits.n_generated:,}. Lower --generate."
        )
    prompt = np.repeat(np.arange(len(texts)), lengths)
    pos = np.arange(len(prompt)) - (lengths.cumsum() - lengths)[prompt]
    ids = np.fromiter(chain.from_iterable(ids[:limit] for ids in encoded), np.int64, len(prompt))
    for t in np.flatnonzero(ids >= limits.vocab_size):
        raise Error(
            f"{_name(first + prompt[t], texts[prompt[t]])} has token id {ids[t]}, and the model knows only "
            f"{limits.vocab_size:,} tokens. Use the model's own tokenizer."
        )
    offsets = [pa.nulls(len(ids), pa.int32())] * 2
    if spans:
        pairs = chain.from_iterable(own[:limit] for own in spans)
        offsets = list(np.fromiter(chain.from_iterable(pairs), np.int32, 2 * len(ids)).reshape(-1, 2).T)
    text, is_special = vocabulary.describe(ids)
    columns = [first + prompt, pos, lengths[prompt] - 1 - pos, ids, text, *offsets, is_special]
    return pa.table([*columns, full[prompt], (full > limit)[prompt]], schema=TOKENS)


def _kept(tokens: pa.Table, choice: TokenChoice) -> NDArray:
    """Which tokens name a row. A pooled row goes by its last token."""
    pos, from_end = tokens["pos"].to_numpy(), tokens["pos_from_end"].to_numpy()
    if choice.kind != "positions":
        return np.full(len(pos), True) if choice.kind == "all" else from_end < choice.count
    farthest = max(choice.positions, key=lambda p: max(p, -1 - p))
    for t in np.flatnonzero((from_end == 0) & (pos < max(farthest, -1 - farthest))):
        raise Error(
            f"Prompt {tokens['prompt_id'][t]} has {pos[t] + 1} tokens, so it has no position {farthest}. "
            "Choose other --tokens, or remove the prompt."
        )
    return np.isin(pos, choice.positions) | np.isin(-1 - from_end, choice.positions)
