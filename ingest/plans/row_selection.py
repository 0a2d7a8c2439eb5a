"""Choosing the rows of a run.

A stretch is a whole prompt or, if the user names roles, spans or words, one message, span or word of it. The choice
of tokens (all, last, mean, ...) applies to each stretch.
"""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.errors import Error, listing
from actdb._util.spelling import option
from actdb.ingest.options import IngestOptions
from actdb.ingest.parsing import TokenChoice, split_words
from actdb.ingest.plans.spans import overlapping
from actdb.ingest.tokenizing import BadPrompt, name_prompt

_Ranges = tuple[NDArray, NDArray]


def _offsets_would_miss() -> Error:
    return Error(
        "Templates, chats and windows move the text, so offsets into it would miss. "
        f"Give {option('span', 'column=NAME')} or {option('span', 'regex=PATTERN')}."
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
        if kind == "regex":
            try:
                re.compile(value)
            except (re.error, RecursionError, OverflowError) as error:
                raise Error(f"{value!r} is not a regular expression ({error}). Mend it.") from None
        return cls(kind, value)

    @property
    def columns(self) -> list[str]:
        """The prompts' columns that it reads. An offset is either a number or a column's name."""
        if self.kind == "column":
            return [self.value]
        if self.kind == "chars":
            return [word for word in split_words(self.value) if not word.isdecimal()]
        return []

    def find(self, name: str, text: str, cells: list[Any]) -> list[tuple[int, int]]:
        """Its character ranges in one prompt. `cells` are its values of `columns`, or a regex's matches."""
        if self.kind == "regex":
            return list(cells[0])
        if self.kind == "column":
            values = cells[0] if isinstance(cells[0], list) else cells
            return [place for value in values if value is not None for place in _occurrences(str(value), text)]
        given = iter(cells)
        start, end = (int(word) if word.isdecimal() else next(given) for word in split_words(self.value))
        if start is None or end is None:
            return []
        if type(start) is not int or type(end) is not int or not 0 <= start < end <= len(text):
            raise BadPrompt(
                f"{name} has {len(text):,} characters, so it has no span from {start!r} to {end!r}. "
                "Give whole numbers counted from 0, with the end left out."
            )
        return [(start, end)]


def _occurrences(value: str, text: str) -> list[tuple[int, int]]:
    """Whole words where there are any, so that "Al" is not found in "Also"."""
    places = []
    start = text.find(value) if value else -1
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
        # A run with no vectors still needs a row for each prompt, since its work is divided into parts by rows.
        choice = TokenChoice.parse(options.tokens if options.reads_rows else "last")
        span = None if options.span is None else Span.parse(options.span)
        if span and span.kind == "chars" and (options.template or options.wants_chats or options.window):
            raise _offsets_would_miss()
        return cls(choice, tuple(split_words(options.role or ())), span, options.skip_special, options.skip_unmatched)

    @property
    def narrows(self) -> bool:
        """Whether some tokens may be left out before the choice of tokens applies."""
        return bool(self.roles or self.span or self.skip_special)

    def rows(self, tokens: pa.Table, texts: list[str], columns: list[list[Any]], words: _Ranges | None) -> _Ranges:
        """Each row's first and last line of `tokens`. They differ only for a pooled row.

        `words` has each word's first line and the one past its last, if the prompts came split into words.
        """
        if words is not None and (self.roles or self.span):  # a treebank has words though no option says so
            clash = "role" if self.roles else "span"
            raise Error(f"Prompts that are split into words cannot take {option(clash)}. Leave it out.")
        choice, narrows = self.choice, self.narrows or words is not None
        if choice.kind == "all" and not narrows:
            return np.arange(len(tokens)), np.arange(len(tokens))
        prompts = tokens["prompt_id"].to_numpy()
        eligible, opens = self._stretches(tokens, texts, columns)
        if words is not None:
            eligible &= np.isin(np.arange(len(tokens)), expand_ranges(*words)[0])
            opens[words[0]] = True
        lines = np.flatnonzero(eligible)
        if narrows and not self.skip_unmatched:
            n_eligible = np.bincount(prompts[lines] - prompts[0], minlength=len(texts))
            if not n_eligible.all():
                missed = int(n_eligible.argmin())
                raise BadPrompt(
                    f"{name_prompt(prompts[0] + missed, texts[missed])} has no {self._describe(tokens)}. "
                    f"Mend it, or leave such prompts out with {option('skip_unmatched', True)}."
                )
        # For each stretch: where in `lines` it begins, and how many tokens it has.
        firsts = np.flatnonzero(np.diff(opens.cumsum()[lines], prepend=-1))
        sizes = np.diff(firsts, append=len(lines))
        # For each of `lines`: its stretch, and how far it is from either end of that.
        stretch = np.repeat(np.arange(len(firsts)), sizes)
        from_start = np.arange(len(lines)) - firsts[stretch]
        from_end = sizes[stretch] - 1 - from_start
        if choice.kind == "positions":
            self._check_positions(prompts[lines[firsts]], sizes, " in a stretch" if narrows else "")
            kept = np.isin(from_start, choice.positions) | np.isin(-1 - from_end, choice.positions)
        elif choice.kind == "all":
            kept = np.full(len(lines), True)
        else:
            kept = from_end < choice.count  # a pooled row, like the last, ends at the stretch's last token
        return lines[firsts if choice.pooling else kept], lines[kept]

    def _check_positions(self, prompts: NDArray, sizes: NDArray, within: str) -> None:
        """`prompts` and `sizes` have an item for each stretch."""

        def n_needed(position: int) -> int:
            return position + 1 if position >= 0 else -position

        farthest = max(self.choice.positions, key=n_needed)
        too_short = sizes < n_needed(farthest)
        if too_short.any():
            i = too_short.argmax()
            raise BadPrompt(
                f"Prompt {prompts[i]} has {sizes[i]} tokens{within}, so it has no position {farthest}. "
                f"Choose other {option('tokens')}, or remove the prompt."
            )

    def _stretches(self, tokens: pa.Table, texts: list[str], columns: list[list[Any]]) -> tuple[NDArray, NDArray]:
        """For each token: whether it is in a stretch, and whether a new stretch opens at it."""
        eligible = np.full(len(tokens), True)
        opens = tokens["pos"].to_numpy() == 0
        are_chats = not tokens["role"].null_count
        if self.roles:
            if not are_chats:
                raise Error(
                    f"{option('role')} needs chats, and these prompts are not. Give lists of messages, or add "
                    f"{option('chat', True)}."
                )
            eligible &= pc.is_in(tokens["role"], pa.array(self.roles)).to_numpy()
            # A stretch also opens where the turn changes, and after a token of another role.
            opens |= np.diff(tokens["turn"].fill_null(-1).to_numpy(), prepend=0) != 0
            opens[1:] |= ~eligible[:-1]
            # Within a turn, reasoning, content and calls may follow each other with nothing between them.
            before, after = tokens["role"][:-1], tokens["role"][1:]
            are_said = pc.and_(pc.not_equal(before, "template"), pc.not_equal(after, "template"))
            opens[1:] |= pc.and_(are_said, pc.not_equal(before, after)).to_numpy()
        if self.span:
            if self.span.kind == "chars" and are_chats:
                raise _offsets_would_miss()
            first_prompt = tokens["prompt_id"][0].as_py()
            spans = [
                (prompt, start, end)
                for prompt, (text, *cells) in enumerate(zip(texts, *columns, strict=True), first_prompt)
                for start, end in self.span.find(name_prompt(prompt, text), text, cells)
                if start < end
            ]
            prompts, starts, ends = np.array(spans, np.int64).reshape(-1, 3).T
            first, stop = overlapping(tokens, prompts, starts, ends)
            lines, span_of_line = expand_ranges(first, stop)
            eligible &= np.isin(np.arange(len(tokens)), lines)
            # Spans that share a token are one stretch, so a span that starts inside another opens none.
            inner_lines = lines[lines != first[span_of_line]]
            opens[np.setdiff1d(first[first < stop], inner_lines)] = True
        if self.skip_special:
            eligible &= ~tokens["is_special"].to_numpy()
        return eligible, opens

    def _describe(self, tokens: pa.Table) -> str:
        wanted = "token"
        if self.roles:
            present = sorted(role for role in pc.unique(tokens["role"]).to_pylist() if role)
            wanted += f" of role {listing(self.roles)} (the roles here: {listing(present)})"
        if self.span:
            wanted += f" in span {self.span.kind}={self.span.value}"
        if self.skip_special:
            wanted += " that is not special"
        return wanted
