"""Tokenising the completions that a run scores."""

import re
from collections import Counter
from typing import Any

import pyarrow as pa
import xxhash

from actdb._util.errors import Error, notify
from actdb.ingest.tokenizing import Tokenize
from actdb.store.format.index import COMPLETIONS


class Completions:
    """A completion has the tokens that it has after its prompt, since alone it may get others."""

    def __init__(self, tokenize: Tokenize, context: int | None, vocab_size: int) -> None:
        self._tokenize, self._context, self._vocab_size = tokenize, context, vocab_size
        self.digest = xxhash.xxh3_128()
        self._counts: Counter[tuple[str, str]] = Counter()

    def tokenize(self, first: int, texts: list[str], ids: list[list[int]], columns: dict[str, list[Any]]) -> pa.Table:
        """Lines in order of prompt, then column. An empty cell gets none."""
        cells = [(i, name, column[i]) for i in range(len(texts)) for name, column in columns.items() if column[i]]
        joined = self._tokenize([texts[i] + completion for i, _, completion in cells]).lists() if cells else []
        lines = []
        for (i, name, completion), both in zip(cells, joined, strict=True):
            # A chat's tokens, and given ones, may lack what the tokenizer puts around a text.
            whole = both[: len(both) - len(self._tokenize.after)]
            whole = whole if whole[:1] == ids[i][:1] else whole[len(self._tokenize.before) :]
            own = whole[len(ids[i]) :]
            if whole[: len(ids[i])] != ids[i] or not own:
                own = self._tokenize([completion], bare=True).ids.tolist()
                self._counts[name, "apart"] += 1
            self._check(f"Completion {name!r} of prompt {first + i}", len(ids[i]), own)
            self._counts[name, "all"] += 1
            self._counts[name, "glued"] += bool(re.fullmatch("[A-Za-z]{2}", texts[i][-1] + completion[0]))
            lines.append({"prompt_id": first + i, "name": name, "token_ids": own})
            self.digest.update(repr(lines[-1]).encode())
        return pa.Table.from_pylist(lines, COMPLETIONS)

    def _check(self, what: str, n_before: int, ids: list[int]) -> None:
        if not ids or max(ids) >= self._vocab_size:
            raise Error(f"{what} gives no tokens that this model knows. Empty the cell, or use the model's tokenizer.")
        if self._context and n_before + len(ids) - 1 > self._context:
            raise Error(
                f"{what} ends at token {n_before + len(ids):,}, and the model reads at most {self._context:,}. "
                "Shorten it or the prompt."
            )

    def report(self, names: list[str]) -> None:
        for name in names:
            if not (n := self._counts[name, "all"]):
                raise Error(f"Column {name!r} is empty, so there is nothing to score. Fill it in, or name another.")
            if self._counts[name, "glued"] == n:
                notify(f"Each completion in {name!r} goes on within its prompt's last word. A new word needs a space.")
            elif apart := self._counts[name, "apart"]:
                notify(
                    f"{apart:,} completions in {name!r} would change their prompts' last tokens, so they were "
                    "tokenised alone. If a prompt ends in a space, move that to the completion."
                )
