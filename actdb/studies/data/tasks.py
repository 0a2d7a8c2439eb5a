"""Questions with a few possible answers: generated, or read from files in MMLU's or BABILong's layout."""

import random
import string
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actdb._util.errors import Error
from actdb.ingest.options import NameOrPath
from actdb.ingest.prompts.formats.delimited import read_rows
from actdb.ingest.prompts.formats.text_file import TextFile, naming_file, plain_name
from actdb.ingest.prompts.sources import expand
from actdb.studies.data.records import read_records

_MOST_ANSWERS = len(string.ascii_uppercase)
_MMLU_CELLS = 6  # a question, four choices and a letter
_NAMES = ["Mary", "John", "Anna", "Peter", "Laura", "David", "Sarah", "James"]
_PLACES = ["kitchen", "garden", "office", "garage", "bedroom", "cellar"]
_THINGS = ["key", "book", "apple", "ball", "cup", "letter", "lamp", "coat"]
_SUBJECTS = ["The wind", "A dog", "The old clock", "A neighbour", "The radio", "A small bird", "The river"]
_DOINGS = ["was quiet", "made a noise", "could be heard", "was still there", "did not stop"]
_TIMES = ["for a while", "in the morning", "at the end of the day", "once again", "after the rain"]


@dataclass(frozen=True)
class Question:
    passage: str  # what words are removed from
    answers: tuple[str, ...]
    right: int  # its place in `answers`
    ending: str  # what follows the passage, and stays whole


def generated_choices(n: int, seed: int) -> list[Question]:
    """Every choice is in the passage, so that repeating a word from it is not enough."""
    rng = random.Random(seed)
    questions = []
    for _ in range(n):
        things, places = rng.sample(_THINGS, 4), rng.sample(_PLACES, 4)
        right = rng.randrange(4)
        facts = " ".join(f"The {thing} is in the {place}." for thing, place in zip(things, places, strict=True))
        questions.append(
            Question(
                facts,
                tuple(places),
                right,
                f"\nQuestion: Where is the {things[right]}?\nAnswer: The {things[right]} is in the",
            )
        )
    return questions


def generated_stories(n: int, n_filler: int, seed: int) -> list[Question]:
    """Three people each go somewhere, among sentences that say nothing of them."""
    rng = random.Random(seed)
    questions = []
    for _ in range(n):
        names, places = rng.sample(_NAMES, 3), rng.sample(_PLACES, 3)
        right = rng.randrange(3)
        sentences = [f"{name} went to the {place}." for name, place in zip(names, places, strict=True)]
        sentences += [f"{rng.choice(_SUBJECTS)} {rng.choice(_DOINGS)}, {rng.choice(_TIMES)}." for _ in range(n_filler)]
        rng.shuffle(sentences)
        questions.append(
            Question(
                " ".join(sentences),
                tuple(places),
                right,
                f"\nQuestion: Where is {names[right]}?\nAnswer: {names[right]} went to the",
            )
        )
    return questions


def read_choices(source: NameOrPath) -> list[Question]:
    """CSV lines of a question, four choices and a letter; or records of `question`, `choices` and `answer`."""
    questions = []
    for path in expand(source):
        is_csv = plain_name(path).suffix.lower() in (".csv", ".tsv")
        records = _read_mmlu_csv(path) if is_csv else read_records(path, "question", "choices", "answer")
        for where, (question, choices, answer) in records:
            if not isinstance(choices, list) or not 1 < len(choices) <= _MOST_ANSWERS or not all(choices):
                raise Error(f"The choices in {where} are {choices!r:.60}. Give 2 to {_MOST_ANSWERS} texts.")
            if not str(question).strip():
                raise Error(f"The question in {where} is empty. Fill it in or remove it.")
            keys = [*string.ascii_uppercase[: len(choices)], *map(str, range(len(choices)))]
            key = str(answer).strip().upper()
            if key not in keys:
                raise Error(f"The answer in {where} is {answer!r:.40}. Give a choice's letter, or its number from 0.")
            answers = tuple(str(choice).strip() for choice in choices)
            questions.append(Question(str(question), answers, keys.index(key) % len(choices), "\nAnswer:"))
    return questions


def read_stories(source: NameOrPath) -> list[Question]:
    """Records of `input`, `question` and `target`. The possible answers are all the targets of a file."""
    questions = []
    for path in expand(source):
        records = [
            (str(text), str(question).strip(), str(target).strip())
            for _, (text, question, target) in read_records(path, "input", "question", "target")
        ]
        targets = tuple(sorted({target for _, _, target in records}))
        if not 1 < len(targets) <= _MOST_ANSWERS:
            raise Error(
                f"{path} has {len(targets):,} different targets. Give one task a file, with 2 to {_MOST_ANSWERS}."
            )
        questions += [
            Question(text, targets, targets.index(target), f"\nQuestion: {question}\nAnswer:")
            for text, question, target in records
        ]
    return questions


def _read_mmlu_csv(path: Path) -> Iterator[tuple[str, list[Any]]]:
    """As `read_records`, for MMLU's CSV files. They need have no header, so each delimiter is tried."""
    file = TextFile(path, "utf-8")
    faults = []
    for delimiter in ",;\t|":
        try:
            with naming_file(file):
                rows = list(read_rows(file, delimiter))
        except Error as error:
            faults.append(error)
            continue
        if any(len(cells) >= _MMLU_CELLS for _, cells in rows[:2]):
            for line, cells in rows:
                if len(cells) < _MMLU_CELLS or any(cells[_MMLU_CELLS:]):
                    raise Error(
                        f"Line {line} of {path} has {len(cells)} cells. Give a question, four choices and a letter."
                    )
                is_header = line == rows[0][0] and cells[5].strip().lower() == "answer"
                if not is_header:
                    yield f"line {line} of {path}", [cells[0], cells[1:5], cells[5]]
            return
    raise faults[0] if faults else Error(f"{path} does not start with a question, four choices and a letter. Mend it.")
