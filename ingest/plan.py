"""Tokenising a dataset, and choosing the rows to keep, before any model runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from actdb.ingest.options import TokenChoice
from actdb.store.encodings import NDArray
from actdb.store.errors import Error, notify
from actdb.store.files import content_id
from actdb.store.index import ROWS, TOKENS, IndexWriter
from actdb.store.records import Plan

MAX_PROMPT_CHARS = 4 << 20
_BATCH_CHARS = 1 << 17


@dataclass(frozen=True)
class Limits:
    max_tokens: int | None
    truncate: bool
    vocab_size: int


def stage_plan(folder: Path, tokenizer: Any, choice: TokenChoice, limits: Limits) -> Plan:
    """Write `tokens.parquet` and `rows.parquet` beside a folder's `prompts.parquet`."""
    vocabulary = _Vocabulary(tokenizer)
    ids_digest, offsets_digest = xxhash.xxh3_128(), xxhash.xxh3_128()
    n_tokens = n_rows = longest = n_truncated = 0
    with (
        IndexWriter(folder / "tokens.parquet", TOKENS) as tokens_file,
        IndexWriter(folder / "rows.parquet", ROWS) as rows_file,
    ):
        for first, texts in _text_batches(folder / "prompts.parquet"):
            tokens = _tokenize(first, texts, tokenizer, vocabulary, limits)
            pos = tokens["pos"].to_numpy()
            kept = tokens.filter(_kept(tokens, choice))
            starts = np.zeros(len(kept), np.int32) if choice.pooling else kept["pos"]
            tokens_file.write(tokens)
            rows_file.write(pa.table([np.arange(n_rows, n_rows + len(kept)), starts, *kept.columns], schema=ROWS))
            ids_digest.update(_interleaved(tokens, "pos", "token_id"))
            offsets_digest.update(_interleaved(tokens, "char_start", "char_end", "n_tokens"))
            n_tokens, n_rows, longest = (
                n_tokens + len(tokens),
                n_rows + len(kept),
                max(longest, int(pos.max()) + 1),
            )
            n_truncated += int(tokens["truncated"].to_numpy()[pos == 0].sum())
    if n_truncated:
        notify(f"{n_truncated:,} prompts were cut to {limits.max_tokens} tokens; their rows have truncated = true.")
    identity = [
        ids_digest.hexdigest(),
        offsets_digest.hexdigest(),
        str(choice),
        sorted(vocabulary.seen.items()),
    ]
    return Plan(content_id(identity), ids_digest.hexdigest(), n_tokens, n_rows, longest)


def _interleaved(table: pa.Table, *names: str) -> bytes:
    return np.column_stack([table[name].fill_null(-1).to_numpy() for name in names]).tobytes()


def _text_batches(path: Path) -> Iterator[tuple[int, list[str]]]:
    texts: list[str] = []
    first = n_chars = 0
    with pq.ParquetFile(path) as file:
        for text in chain.from_iterable(b["text"].to_pylist() for b in file.iter_batches(256, columns=["text"])):
            if len(text) > MAX_PROMPT_CHARS:
                raise Error(
                    f"{_name(first + len(texts), text)} has {len(text):,} characters, "
                    f"and the limit is {MAX_PROMPT_CHARS:,}. Split it."
                )
            texts.append(text)
            n_chars += len(text)
            if n_chars >= _BATCH_CHARS:
                yield first, texts
                first, texts, n_chars = first + len(texts), [], 0
    if texts:
        yield first, texts


def _name(prompt_id: int | np.integer[Any], text: str) -> str:
    return f"Prompt {prompt_id} ({text[:40]!r}{'...' * (len(text) > 40)})"


def _tokenize(first: int, texts: list[str], tokenizer: Any, vocabulary: "_Vocabulary", limits: Limits) -> pa.Table:
    encoded = tokenizer(texts, return_offsets_mapping=tokenizer.is_fast, return_attention_mask=False, verbose=False)
    full = np.array([len(ids) for ids in encoded["input_ids"]])
    limit = limits.max_tokens or int(full.max())
    for i in np.flatnonzero(full == 0):
        raise Error(f"{_name(first + i, texts[i])} is empty to this tokenizer: it gives no tokens. Remove it.")
    for i in () if limits.truncate else np.flatnonzero(full > limit):
        raise Error(
            f"{_name(first + i, texts[i])} has {full[i]:,} tokens, and the limit is {limit:,}. "
            "Shorten it, or keep its start with --truncate."
        )
    lengths = np.minimum(full, limit)
    prompt = np.repeat(np.arange(len(texts)), lengths)
    pos = np.arange(len(prompt)) - (lengths.cumsum() - lengths)[prompt]
    ids = np.fromiter(chain.from_iterable(ids[:limit] for ids in encoded["input_ids"]), np.int32, len(prompt))
    for t in np.flatnonzero(ids >= limits.vocab_size):
        raise Error(
            f"{_name(first + prompt[t], texts[prompt[t]])} has token id {ids[t]}, and the model knows only "
            f"{limits.vocab_size:,} tokens. Use the model's own tokenizer."
        )
    offsets = [pa.nulls(len(ids), pa.int32())] * 2
    if tokenizer.is_fast:
        pairs = chain.from_iterable(spans[:limit] for spans in encoded["offset_mapping"])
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


class _Vocabulary:
    """The text of each token id, decoded when it is first seen."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        marked = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        unknown = {tokenizer.unk_token_id} - {tokenizer.bos_token_id, tokenizer.eos_token_id}
        self._special = list((marked | set(tokenizer.all_special_ids)) - unknown)
        self.seen: dict[int, str] = {}

    def describe(self, ids: NDArray) -> tuple[pa.Array, NDArray]:
        distinct, inverse = np.unique(ids, return_inverse=True)
        for i in set(distinct.tolist()) - self.seen.keys():
            text = self._tokenizer.decode([i], clean_up_tokenization_spaces=False)
            # SentencePiece drops the space of a text's first token.
            spaced = (self._tokenizer.convert_ids_to_tokens(i) or "").startswith("▁") and not text.startswith(" ")
            self.seen[i] = " " * spaced + text
        return pa.array([self.seen[i] for i in distinct.tolist()]).take(inverse), np.isin(ids, self._special)
