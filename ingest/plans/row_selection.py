"""Choosing the rows of a run: the stretches of each prompt that count, and the tokens of each stretch."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.errors import Error, listing
from actdb.ingest.options import IngestOptions, TokenChoice, split_words
from actdb.ingest.plans.spans import overlapping
from actdb.ingest.tokenizing import name_prompt

_MOVED = (
    "Templates, chats and windows move the text, so offsets into it would miss. "
    "Give --span column=NAME or regex=PATTERN."
)


@dataclass(frozen=True)
class Span:
    """Where in each prompt: at a column's value, at a regex's matches, or between two offsets."""

    kind: str
    value: str

    @classmethod
    def parse(cls, given: object) -> Self:
        kind, _, value = str(given).partition("=")
        if kind not in ("column", "regex", "chars") or not value or (kind == "chars" and len(split_words(value)) != 2):
            raise Error(f"span cannot be {given!r}. Give column=NAME, regex=PATTERN or chars=START,END.")
        try:
            re.compile(value if kind == "regex" else "")
        except re.error as error:
            raise Error(f"{value!r} is not a regular expression ({error}). Mend it.") from None
        return cls(kind, value)

    @property
    def columns(self) -> list[str]:
        """Those that it reads. An offset is a number or a column of them."""
        offsets = [word for word in split_words(self.value) if not word.isdecimal()]
        return {"column": [self.value], "regex": [], "chars": offsets}[self.kind]

    def find(self, name: str, text: str, cells: list[Any]) -> list[tuple[int, int]]:
        if self.kind == "regex":
            return [match.span(match.re.groupindex.get("span", 0)) for match in re.finditer(self.value, text)]
        if self.kind == "column":
            values = cells[0] if isinstance(cells[0], list) else cells
            return [place for value in values if value is not None for place in _occurrences(str(value), text)]
        given = iter(cells)
        start, end = (int(word) if word.isdecimal() else next(given) for word in split_words(self.value))
        if start is None or end is None:
            return []
        if type(start) is not int or type(end) is not int or not 0 <= start < end <= len(text):
            raise Error(
                f"{name} has {len(text):,} characters, so it has no span from {start!r} to {end!r}. "
                "Give whole numbers counted from 0, with the end left out."
            )
        return [(start, end)]


def _occurrences(value: str, text: str) -> list[tuple[int, int]]:
    """Whole words where there are any, so that "Al" is not found in "Also"."""
    places, start = [], text.find(value) if value else -1
    while start >= 0:
        places.append((start, start + len(value)))
        start = text.find(value, start + 1)

    def cuts_word(at: int) -> bool:
        return 0 < at < len(text) and text[at - 1 : at + 1].isalnum()

    return [place for place in places if not any(map(cuts_word, place))] or places


@dataclass(frozen=True)
class RowSelection:
    choice: TokenChoice
    roles: tuple[str, ...]
    span: Span | None
    skip_special: bool
    skip_unmatched: bool

    @classmethod
    def of(cls, options: IngestOptions) -> Self:
        # With no vectors, a row for each prompt divides the work.
        choice = TokenChoice.parse(options.tokens if options.kept_sites else "last")
        span = None if options.span is None else Span.parse(options.span)
        if span and span.kind == "chars" and (options.template or options.chat or options.window):
            raise Error(_MOVED)
        return cls(choice, tuple(split_words(options.role or ())), span, options.skip_special, options.skip_unmatched)

    @property
    def narrows(self) -> bool:
        return bool(self.roles or self.span or self.skip_special)

    def rows(self, tokens: pa.Table, texts: list[str], columns: list[list[Any]]) -> tuple[NDArray, NDArray]:
        """The lines of `tokens` at which each row starts and ends. Only a pooled row has several."""
        if self.choice.kind == "all" and not self.narrows:
            return np.arange(len(tokens)), np.arange(len(tokens))
        prompts = tokens["prompt_id"].to_numpy()
        counts, opens = self._stretches(tokens, texts, columns)
        lines = np.flatnonzero(counts)
        if self.narrows and not self.skip_unmatched:
            n_counted = np.bincount(prompts[lines] - prompts[0], minlength=len(texts))
            if not n_counted.all():
                missed = int(n_counted.argmin())
                raise Error(
                    f"{name_prompt(prompts[0] + missed, texts[missed])} has no {self._wanted(tokens)}. "
                    "Mend it, or leave such prompts out with --skip-unmatched."
                )
        firsts = np.flatnonzero(np.diff(opens.cumsum()[lines], prepend=-1))
        sizes = np.diff(firsts, append=len(lines))
        stretch = np.repeat(np.arange(len(firsts)), sizes)
        place = np.arange(len(lines)) - firsts[stretch]
        from_end, choice = sizes[stretch] - 1 - place, self.choice
        if choice.kind == "positions":
            farthest = max(choice.positions, key=lambda p: max(p, -1 - p))
            for i in np.flatnonzero(sizes <= max(farthest, -1 - farthest)):
                raise Error(
                    f"Prompt {prompts[lines[firsts[i]]]} has {sizes[i]} tokens{' in a stretch' * self.narrows}, so it "
                    f"has no position {farthest}. Choose other --tokens, or remove the prompt."
                )
            kept = np.isin(place, choice.positions) | np.isin(-1 - from_end, choice.positions)
        else:
            kept = (from_end < choice.count) | (choice.kind == "all")
        return lines[firsts if choice.pooling else kept], lines[kept]

    def _stretches(self, tokens: pa.Table, texts: list[str], columns: list[list[Any]]) -> tuple[NDArray, NDArray]:
        """Whether each token counts, and whether a new stretch opens at it."""
        counts, opens = np.full(len(tokens), True), tokens["pos"].to_numpy() == 0
        if self.roles:
            if tokens["role"].null_count:
                raise Error("--role needs chats, and these prompts are not. Give lists of messages, or add --chat.")
            counts &= pc.is_in(tokens["role"], pa.array(self.roles)).to_numpy()
            opens |= np.diff(tokens["turn"].fill_null(-1).to_numpy(), prepend=0) != 0
            opens[1:] |= ~counts[:-1]
        if self.span:
            if self.span.kind == "chars" and not tokens["role"].null_count:
                raise Error(_MOVED)
            found = [
                (prompt, *place)
                for prompt, (text, *cells) in enumerate(
                    zip(texts, *columns, strict=True), tokens["prompt_id"][0].as_py()
                )
                for place in self.span.find(name_prompt(prompt, text), text, cells)
                if place[0] < place[1]
            ]
            first, stop = overlapping(tokens, *np.array(found, np.int64).reshape(-1, 3).T)
            lines, owners = expand_ranges(first, stop)
            counts &= np.isin(np.arange(len(tokens)), lines)
            # Spans that share a token are one stretch.
            opens[np.setdiff1d(first[first < stop], lines[lines != first[owners]])] = True
        if self.skip_special:
            counts &= ~tokens["is_special"].to_numpy()
        return counts, opens

    def _wanted(self, tokens: pa.Table) -> str:
        present = listing(sorted(filter(None, pc.unique(tokens["role"]).to_pylist())))
        role = f" of role {listing(self.roles)} (the roles here: {present})" * bool(self.roles)
        span = f" in span {self.span.kind}={self.span.value}" if self.span else ""
        return f"token{role}{span}{' that is not special' * self.skip_special}"
