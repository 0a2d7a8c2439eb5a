"""Turning texts into token ids, with each token's place in its text."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any, Self

import numpy as np
import transformers

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.errors import Error

MAX_PROMPT_CHARS = 4 << 20
# Each batch is spread over all cores. With several under way, the cores have work while Python reads one's results.
_BATCHES_AT_ONCE = 3
_SHOWN_CHARS = 40
_ID_LIMIT = 1 << 31  # token ids are stored as int32
# If a tokenizer overrides any of these, calling its Rust side directly might give other tokens.
_ENCODING_METHODS = (
    "__call__",
    "_encode_plus",
    "_convert_encoding",
    "_get_padding_truncation_strategies",
    "_switch_to_input_mode",
    "set_truncation_and_padding",
)


class BadPrompt(Error):
    """One prompt cannot be used, though others may be. Only this is passed over by `skip_bad`."""


@dataclass(frozen=True)
class Tokenized:
    """The tokens of some texts, end to end."""

    lengths: NDArray  # of each text
    ids: NDArray
    offsets: NDArray  # [tokens, 2]: start and end; (0, 0) if the tokenizer added the token, (-1, -1) if unknown

    @classmethod
    def of(cls, lengths: Iterable[int], ids: Iterable[Sequence[int]], offsets: Iterable[Any] | None = None) -> Self:
        sizes = np.fromiter(lengths, np.int64)
        n_tokens = int(sizes.sum())
        if offsets is None:
            places = np.full(2 * n_tokens, -1, np.int32)
        else:
            places = np.fromiter(chain.from_iterable(chain.from_iterable(offsets)), np.int32, 2 * n_tokens)
        return cls(sizes, np.fromiter(chain.from_iterable(ids), np.int32, n_tokens), places.reshape(-1, 2))

    @property
    def bounds(self) -> NDArray:
        """Text i has the tokens from `bounds[i]` up to `bounds[i + 1]`."""
        return np.concatenate([[0], self.lengths.cumsum()])

    def lists(self) -> list[list[int]]:
        ids = self.ids.tolist()
        return [ids[start:stop] for start, stop in pairwise(self.bounds.tolist())]

    def slices(self, starts: NDArray, stops: NDArray) -> "Tokenized":
        """Those ranges of the tokens, each as a text."""
        return self.take(expand_ranges(starts, stops)[0], stops - starts)

    def take(self, indices: NDArray, lengths: NDArray) -> "Tokenized":
        """Those tokens, as texts of those lengths."""
        return Tokenized(lengths, self.ids[indices], self.offsets.take(indices, axis=0))


def rust_backend(tokenizer: Any, methods: Iterable[str]) -> Any:
    """The Rust tokenizer inside, if those methods are transformers' own and so only pass the work on. Else None."""
    plain = transformers.PreTrainedTokenizerFast
    if not isinstance(tokenizer, plain):
        return None
    for name in methods:
        if name in vars(tokenizer) or getattr(type(tokenizer), name, None) is not getattr(plain, name, None):
            return None
    return tokenizer.backend_tokenizer


@contextmanager
def settings_restored(tokenizer: Any) -> Iterator[None]:
    """Put back any truncation and padding that the tokenizer's owner had set, since calling it turns them off."""
    backend = rust_backend(tokenizer, ())
    if backend is None:
        yield
        return
    truncation, padding, splits = backend.truncation, backend.padding, backend.encode_special_tokens
    try:
        yield
    finally:
        if truncation:
            backend.enable_truncation(**truncation)
        if padding:
            backend.enable_padding(**padding)
        if backend.encode_special_tokens != splits:
            backend.encode_special_tokens = splits


class BatchTokenizer:
    """A transformers tokenizer that gives arrays, by way of its Rust side where that is safe."""

    def __init__(self, tokenizer: Any, *, add_special_tokens: bool) -> None:
        self.tokenizer = tokenizer
        self._add_special_tokens = add_special_tokens
        # These calls also leave the Rust side as every such call needs it: without truncation or padding.
        whole = tokenizer("a", add_special_tokens=add_special_tokens)["input_ids"]
        bare = tokenizer("a", add_special_tokens=False)["input_ids"]
        start = whole.index(bare[0]) if bare else len(whole)
        # The ids that the tokenizer puts before and after every text, such as BOS and EOS.
        self.prefix: list[int] = whole[:start]
        self.suffix: list[int] = whole[start + len(bare) :]
        self._backend = rust_backend(tokenizer, _ENCODING_METHODS)
        # How many other threads may call this. A tokenizer written in Python may not be safe on any.
        self.n_threads = 0 if self._backend is None else _BATCHES_AT_ONCE

    def __call__(self, texts: list[str], *, bare: bool = False) -> Tokenized:
        """With `bare`, the texts get neither the prefix nor the suffix."""
        if bare:
            return self._encode(texts, add_special_tokens=False)
        found = self._encode(texts, add_special_tokens=self._add_special_tokens)
        return self.without_spelt_prefix(found, added=self.prefix)

    def _encode(self, texts: list[str], *, add_special_tokens: bool) -> Tokenized:
        if self._backend is not None:
            # Each text's lists are dropped as soon as they are read. Kept, they would set off the garbage collector.
            found = self._backend.encode_batch(texts, add_special_tokens=add_special_tokens)
            return Tokenized.of(map(len, found), map(attrgetter("ids"), found), map(attrgetter("offsets"), found))
        found = self.tokenizer(
            texts,
            add_special_tokens=add_special_tokens,
            return_offsets_mapping=self.tokenizer.is_fast,
            return_attention_mask=False,
            verbose=False,
        )
        return Tokenized.of(map(len, found["input_ids"]), found["input_ids"], found.get("offset_mapping"))

    def without_spelt_prefix(self, found: Tokenized, added: list[int]) -> Tokenized:
        """Drop one prefix from each text that spells it out, as a rendered chat does, so that it does not get two.

        `added` is what has already been put before each text of `found`: the prefix, or nothing.
        """
        if not self.prefix:
            return found
        bounds = found.bounds
        beginning = added + self.prefix
        # A text that is nothing but the prefix keeps it, or it would be empty.
        doubled = np.flatnonzero((found.lengths >= len(beginning)) & (found.lengths != len(self.prefix)))
        for i, token in enumerate(beginning):
            doubled = doubled[found.ids[bounds[doubled] + i] == token]
        if not len(doubled):
            return found
        starts = bounds[:-1].copy()
        starts[doubled] += len(self.prefix)
        return found.slices(starts, bounds[1:])

    def with_offsets(self, texts: list[str], given: list[list[int]]) -> Tokenized:
        """The given ids. Those of a text get offsets only if it tokenises to just those ids."""
        result = Tokenized.of(map(len, given), given)
        for found in (self(texts, bare=True), self(texts)):
            same = np.flatnonzero([a == b for a, b in zip(found.lists(), given, strict=True)])
            indices, _ = expand_ranges(result.bounds[same], result.bounds[same + 1])
            result.offsets[indices] = found.slices(found.bounds[same], found.bounds[same + 1]).offsets
        return result


def name_prompt(prompt_id: object, text: str) -> str:
    return f"Prompt {prompt_id} ({text[:_SHOWN_CHARS]!r}{'...' if len(text) > _SHOWN_CHARS else ''})"


def check_size(prompt_id: int, text: str, size: int) -> None:
    if size > MAX_PROMPT_CHARS:
        name = name_prompt(prompt_id, text)
        raise BadPrompt(f"{name} has {size:,} characters, and the limit is {MAX_PROMPT_CHARS:,}. Split it.")


def check_ids(name: str, ids: Any) -> None:
    if not ids or None in ids or min(ids) < 0 or max(ids) >= _ID_LIMIT:
        raise BadPrompt(f"{name} has the token ids {ids!r:.60}. Give numbers from the tokenizer's vocabulary.")
