"""Tokenising the completions that a run scores."""

import re
from collections import Counter
from typing import Any

import pyarrow as pa
import xxhash

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, notify
from actdb.ingest.tokenizing import BadPrompt, BatchTokenizer
from actdb.store.format.index import COMPLETIONS


class Completions:
    """A completion has the tokens that it has after its prompt, since alone it may get others."""

    def __init__(self, tokenize: BatchTokenizer, context: int | None, vocab_size: int) -> None:
        self._tokenize, self._context, self._vocab_size = tokenize, context, vocab_size
        self.digest = xxhash.xxh3_128()
        # Counts for each column, for `report`.
        self._n_filled: Counter[str] = Counter()
        self._n_tokenized_alone: Counter[str] = Counter()
        self._n_mid_word: Counter[str] = Counter()

    def tokenize(
        self, first: int, texts: list[str], ids: list[list[int]], lengths: NDArray, columns: dict[str, list[Any]]
    ) -> pa.Table:
        """The lines of `completions.parquet` for the prompts from id `first` on. An empty cell gets none.

        The model reads `lengths` of the prompts' `ids`.
        """
        cells = [(i, name, column[i]) for i in range(len(texts)) for name, column in columns.items() if column[i]]
        joined = self._tokenize([texts[i] + completion for i, _, completion in cells]).lists() if cells else []
        lines = []
        for (i, name, completion), joined_ids in zip(cells, joined, strict=True):
            prompt_ids = ids[i]
            whole = joined_ids[: len(joined_ids) - len(self._tokenize.suffix)]
            if whole[:1] != prompt_ids[:1]:  # a chat's tokens, and given ones, may lack the tokenizer's prefix
                whole = whole[len(self._tokenize.prefix) :]
            completion_ids = whole[len(prompt_ids) :]
            if whole[: len(prompt_ids)] != prompt_ids or not completion_ids:
                completion_ids = self._tokenize([completion], bare=True).ids.tolist()
                self._n_tokenized_alone[name] += 1
            self._check(f"Completion {name!r} of prompt {first + i}", int(lengths[i]), completion_ids)
            self._n_filled[name] += 1
            if re.fullmatch("[A-Za-z]{2}", texts[i][-1] + completion[0]):
                self._n_mid_word[name] += 1
            lines.append({"prompt_id": first + i, "name": name, "token_ids": completion_ids})
            self.digest.update(repr(lines[-1]).encode())
        return pa.Table.from_pylist(lines, COMPLETIONS)

    def _check(self, what: str, n_before: int, ids: list[int]) -> None:
        if not ids or max(ids) >= self._vocab_size:
            raise BadPrompt(
                f"{what} gives no tokens that this model knows. Empty the cell, or use the model's tokenizer."
            )
        if self._context and n_before + len(ids) - 1 > self._context:
            raise BadPrompt(
                f"{what} ends at token {n_before + len(ids):,}, and the model reads at most {self._context:,}. "
                "Shorten it or the prompt."
            )

    def report(self, names: list[str]) -> None:
        """After the last batch: refuse an empty column, and point out likely mistakes with spaces."""
        for name in names:
            if not self._n_filled[name]:
                raise Error(f"Column {name!r} is empty, so there is nothing to score. Fill it in, or name another.")
            if self._n_mid_word[name] == self._n_filled[name]:
                notify(f"Each completion in {name!r} goes on within its prompt's last word. A new word needs a space.")
            elif self._n_tokenized_alone[name]:
                notify(
                    f"{self._n_tokenized_alone[name]:,} completions in {name!r} would change their prompts' last "
                    "tokens, so they were tokenised alone. If a prompt ends in a space, move that to the completion."
                )
