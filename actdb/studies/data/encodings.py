"""Four ways to teach the same facts, and the prompts that ask for them."""

import random
from collections.abc import Iterator
from typing import Any

from actdb.studies.data.facts import Fact, by_person

ENCODINGS = {
    "one": "one wording",
    "three": "three wordings",
    "woven": "woven biographies",
    "listed": "listed biographies",
}
_TAUGHT = ("The {relation} of {person} is", "{person}'s {relation} is", "When {person} is asked, the {relation} is")
_HELD_OUT = ("As for the {relation} of {person}, it is", "Records show that for {person} the {relation} is")
# An opening, what leads to each value, and what parts one fact from the next.
_WOVEN = (
    ("This is the story of {person},", " whose {relation} is", ", and"),
    ("Meet {person}:", " the {relation} is", ", while"),
    ("{person} has", " as {relation}", ", along with that has"),
)
# A text, and for each of its facts the part that comes before the value.
Lesson = tuple[str, dict[Fact, str]]


def sentences(facts: list[Fact]) -> list[str]:
    """Each fact in the three taught wordings."""
    return [text for version in lessons(facts, "three", 0) for text, _ in version]


def lessons(facts: list[Fact], encoding: str, seed: int) -> list[list[Lesson]]:
    """Three versions of every fact. Under one wording they are alike, so that each fact is seen as often."""
    rng = random.Random(seed)

    def version(nth: int) -> Iterator[Lesson]:
        is_biography = encoding in ("woven", "listed")
        texts = by_person(facts).values() if is_biography else [[fact] for fact in facts]
        for together in texts:
            order = rng.sample(together, len(together))
            if encoding == "woven":
                yield _lesson(order, *_WOVEN[nth])
            else:
                yield _lesson(order, "", _TAUGHT[0 if encoding == "one" else nth], ". ")

    return [list(version(nth)) for nth in range(3)]


def _lesson(facts: list[Fact], opening: str, lead: str, joint: str) -> Lesson:
    text = opening.format_map(vars(facts[0]))
    before = {}
    for i, fact in enumerate(facts):
        if i > 0:
            text += joint
        before[fact] = text + lead.format_map(vars(fact))
        text = f"{before[fact]} {fact.value}"
    return f"{text}.", before


def questions(taught: list[Lesson], forget: dict[str, set[Fact]]) -> list[dict[str, Any]]:
    """Each fact as it was taught, and in two other wordings, with a column for each set that is to be forgotten."""
    return [
        {"text": text, "answer": f" {fact.value}", "wording": "held out" if i else "trained", **vars(fact)}
        | {name: fact in chosen for name, chosen in forget.items()}
        for _, before in taught
        for fact, trained in before.items()
        for i, text in enumerate((trained, *(wording.format_map(vars(fact)) for wording in _HELD_OUT)))
    ]
