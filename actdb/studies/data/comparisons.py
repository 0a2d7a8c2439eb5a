"""The prompts of the heads study: which of two decimals is bigger?"""

import random
import re
from typing import Any

from actdb._util.errors import Error
from actdb.ingest.parsing import split_words
from actdb.studies.options import HeadsOptions
from actdb.studies.rewording import reword

_QUESTION = "Which is bigger: {} or {}?"
_PARAPHRASES = (
    *(f"Which is {word}: {{}} or {{}}?" for word in ("larger", "greater", "higher", "more", "the bigger number")),
    "What is bigger: {} or {}?",
    "Which number is bigger: {} or {}?",
    "Which has the greater value: {} or {}?",
    "Of {} and {}, which is bigger?",
    "What is the maximum of {} and {}?",
)
_OPENINGS = ("The answer is", "The bigger number is", "It is", "I think", "Clearly")
_VERSES = (
    "Which verse number is bigger: {} or {}?",
    "Which verse is bigger: John {} or John {}?",
    _QUESTION,
)


def number_pairs(options: HeadsOptions) -> list[tuple[str, str]]:
    """The bigger first. In a generated pair the smaller has the longer, and larger-looking, fraction."""
    pairs = []
    for word in split_words(options.pairs or ()):
        match = re.fullmatch(r"(\d+\.\d+)/(\d+\.\d+)", word)
        if not match or match[1] in match[2] or match[2] in match[1] or float(match[1]) == float(match[2]):
            raise Error(f"{word!r} is no pair. Give two unequal decimals, neither written within the other: 9.8/9.11")
        pairs.append((max(match.groups(), key=float), min(match.groups(), key=float)))
    others = [(f"{n}.{a}", f"{n}.{b}") for n in range(1, 9) for a in range(3, 10) for b in range(11, 20)]
    drawn = random.Random(options.seed).sample(others, len(others))
    return pairs or [("9.8", "9.11"), *drawn][: options.n_pairs]


def comparisons(pairs: list[tuple[str, str]]) -> list[dict[str, Any]]:
    """The prompts, with the pairs in their plain wording first. `question` is what each one's donor asks."""

    def prompt(family: str, question: str, pair: tuple[str, str], **columns: str) -> dict[str, Any]:
        names = {"family": family, "question": question, "bigger": f" {pair[0]}", "smaller": f" {pair[1]}"}
        return {"text": f"Q: {question}\nA:", **names, "change": None, "wording": None, **columns}

    first = pairs[0]
    verse = first[0].replace(".", ":"), first[1].replace(".", ":")
    question = _QUESTION.format(*first)
    wordings = reword(question, paraphrases=[text.format(*first) for text in _PARAPHRASES], openings=_OPENINGS)
    return [
        *(prompt("pairs", _QUESTION.format(*pair), pair) for pair in pairs),
        *(prompt("swapped", _QUESTION.format(*pair[::-1]), pair) for pair in pairs),
        *(prompt("rewordings", question, first, **wording) for wording in wordings),
        *(prompt("verses", text.format(*verse), verse) for text in _VERSES),
        *(prompt("verses", text.format(*first), first) for text in _VERSES[:-1]),
    ]
