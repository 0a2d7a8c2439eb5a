"""Turning texts into token ids, with each token's place in its text."""

from dataclasses import dataclass, field
from typing import Any

from actdb.store.errors import Error

MAX_PROMPT_CHARS = 4 << 20


@dataclass
class Tokenized:
    ids: list[int]
    offsets: list[Any] | None  # a (start, end) for each token; (0, 0) for one that the tokenizer added
    turns: list[dict[str, Any]] = field(default_factory=list)  # a chat's messages: start, end, role and turn


class Tokenize:
    def __init__(self, tokenizer: Any, *, add_special_tokens: bool) -> None:
        self.tokenizer, self._adds = tokenizer, add_special_tokens
        whole, bare = (tokenizer("a", add_special_tokens=added)["input_ids"] for added in (add_special_tokens, False))
        start = whole.index(bare[0]) if bare else len(whole)
        # What the tokenizer puts around every text.
        self.before: list[int] = whole[:start]
        self.after: list[int] = whole[start + len(bare) :]

    def __call__(self, texts: list[str], *, bare: bool = False) -> list[Tokenized]:
        found = self.tokenizer(
            texts,
            add_special_tokens=self._adds and not bare,
            return_offsets_mapping=self.tokenizer.is_fast,
            return_attention_mask=False,
            verbose=False,
        )
        results = list(map(Tokenized, found["input_ids"], found.get("offset_mapping") or [None] * len(texts)))
        return results if bare or not self.before else [self.less_own_start(one, self.before) for one in results]

    def less_own_start(self, one: Tokenized, added: list[int]) -> Tokenized:
        """A text that spells its own first token, as a rendered chat does, gets no second one."""
        n, start = len(self.before), added + self.before
        if one.ids[: len(start)] != start or len(one.ids) == n:
            return one
        return Tokenized(one.ids[n:], one.offsets and one.offsets[n:])

    def placed(self, texts: list[str], given: list[list[int]]) -> list[Tokenized]:
        """Given ids have offsets only where their text tokenises to just those ids."""
        return [
            next((one for one in found if one.ids == ids), Tokenized(ids, None))
            for ids, *found in zip(given, self(texts), self(texts, bare=True), strict=True)
        ]


def name_prompt(prompt_id: object, text: str) -> str:
    return f"Prompt {prompt_id} ({text[:40]!r}{'...' * (len(text) > 40)})"


def check_size(prompt_id: int, text: str, size: int) -> None:
    if size > MAX_PROMPT_CHARS:
        name = name_prompt(prompt_id, text)
        raise Error(f"{name} has {size:,} characters, and the limit is {MAX_PROMPT_CHARS:,}. Split it.")


def check_ids(name: str, ids: Any) -> None:
    if not ids or None in ids or min(ids) < 0 or max(ids) >= 1 << 31:
        raise Error(f"{name} has the token ids {ids!r:.60}. Give numbers from the tokenizer's vocabulary.")
