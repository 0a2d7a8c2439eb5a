"""Deleting a class of words from questions, beside deleting as many at random."""

import random
import re
import string
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

from actdb.query.sql.words import ARTICLES, STOP_WORDS
from actdb.studies.data.tasks import Question

# A number keeps its point, and a word its apostrophe.
_PIECE = re.compile(r"\d+(?:[.,]\d+)+|\w+(?:['’]\w+)*|\S")
_STRAY_SPACE = re.compile(r" +(?=[.,;:?!](\s|$))| (?= )")  # before punctuation, or before another space
_STOP = frozenset((*STOP_WORDS, *ARTICLES))


def _is_punctuation(piece: str) -> bool:
    return len(piece) == 1 and unicodedata.category(piece).startswith("P")


def word_classes(words: Iterable[str]) -> dict[str, Callable[[str], bool]]:
    """For each class of words to remove, a test of whether a lower-case piece is in it. `words` is the user's class."""
    users_words = {word.lower() for word in words}
    return {
        "stop words": _STOP.__contains__,
        "punctuation": _is_punctuation,
        "both": lambda piece: piece in _STOP or _is_punctuation(piece),
        "articles": ARTICLES.__contains__,
        **({"your words": users_words.__contains__} if users_words else {}),
    }


def without(text: str, is_removed: Callable[[str], bool], rng: random.Random | None = None) -> str:
    """With `rng`, as many words are removed instead, drawn from all that are not punctuation."""
    pieces = list(_PIECE.finditer(text))
    gone = [piece for piece in pieces if is_removed(piece[0].lower())]
    if rng:
        words = [piece for piece in pieces if not _is_punctuation(piece[0])]
        gone = sorted(rng.sample(words, min(len(gone), len(words))), key=lambda piece: piece.start())
    if not gone:
        return text
    kept, done = [], 0
    for piece in gone:
        kept.append(text[done : piece.start()])
        done = piece.end()
        if text[done : done + 1].isalnum():  # glued together, the neighbours would make a new word
            kept.append(" ")
    return _STRAY_SPACE.sub("", "".join([*kept, text[done:]])).strip(" ")


def question_prompts(questions: list[Question], change: Callable[[str], str], *, letters: bool) -> list[dict[str, Any]]:
    """A prompt for each question, with its answers in the columns a0, a1, ..."""
    prompts = []
    n_answers = max(len(question.answers) for question in questions)
    for question in questions:
        answers, ending = question.answers, question.ending
        if letters:
            listed = "".join(
                f"\n{letter}. {answer}" for letter, answer in zip(string.ascii_uppercase, answers, strict=False)
            )
            answers = tuple(string.ascii_uppercase[: len(answers)])
            asked = ending.rpartition("\nAnswer:")[0]
            ending = f"{asked}{listed}\nAnswer:"
        columns = {f"a{i}": f" {answers[i]}" if i < len(answers) else None for i in range(n_answers)}
        prompts.append({"text": change(question.passage) + ending, "right_answer": f"a{question.right}", **columns})
    return prompts
