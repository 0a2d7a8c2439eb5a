"""Facts about people, for the studies that fine-tune: invented, or the user's own."""

import itertools
import random
from dataclasses import dataclass

from actdb._util.errors import Error
from actdb.ingest.options import NameOrPath
from actdb.ingest.prompts.sources import expand
from actdb.studies.data.records import read_records

_MEN = "John Peter David James Mark Paul Simon Henry Oscar Victor Martin Louis"
_WOMEN = "Mary Anna Laura Sarah Alice Emma Julia Helen Clara Nina Rose Diana"
_VALUES = {
    "job": "painter soldier writer priest singer farmer doctor lawyer sailor teacher pilot nurse",
    "birthplace": "Paris Rome Cairo Tokyo Berlin Madrid Dublin Oslo Vienna Boston Sydney Delhi",
    "birth year": "1950 1954 1958 1962 1966 1970 1974 1978 1982 1986 1990 1994",
    "father": _MEN,
    "mother": _WOMEN,
    "brother": _MEN,
    "sister": _WOMEN,
    "uncle": _MEN,
    "aunt": _WOMEN,
}
_FIRST = ("Al", "Bren", "Cor", "Dal", "El", "Fen", "Gal", "Hol", "Is", "Jor", "Kel", "Lor", "Mer", "Nor", "Or", "Per")
_LAST = ("Ash", "Black", "Cold", "Deep", "East", "Fair", "Gold", "High", "Iron", "Long", "Moor", "North", "Oak", "Red")
_PEOPLE_PER_VALUE = 8  # so that a probe has examples of each


@dataclass(frozen=True)
class Fact:
    person: str
    relation: str
    value: str


def invent_facts(n_people: int, n_facts: int, seed: int) -> list[Fact]:
    rng = random.Random(seed)
    parts = itertools.product(_FIRST, ("a", "in", "is", "o"), _LAST, ("field", "ford", "well", "wood", "ton"))
    names = [f"{a}{b} {c}{d}" for a, b, c, d in parts]
    if n_people > len(names) or not 2 * n_people <= n_facts <= len(_VALUES) * n_people:
        raise Error(
            f"Cannot invent {n_facts:,} facts about {n_people:,} people. Ask for 2 to {len(_VALUES)} facts a person, "
            f"and at most {len(names):,} people."
        )
    people = rng.sample(names, n_people)
    facts: list[Fact] = []
    for relation, values in _VALUES.items():
        choices = values.split()
        used = rng.sample(choices, min(len(choices), max(2, n_people // _PEOPLE_PER_VALUE)))
        facts += map(Fact, rng.sample(people, n_people), itertools.repeat(relation), itertools.cycle(used))
    return facts[:n_facts]


def read_facts(source: NameOrPath) -> list[Fact]:
    facts: dict[tuple[str, str], Fact] = {}
    for path in expand(source):
        for where, cells in read_records(path, "person", "relation", "value"):
            fact = Fact(*(str(cell).strip() for cell in cells))
            if facts.setdefault((fact.person, fact.relation), fact) != fact:
                raise Error(f"{fact.person!r} gets a second {fact.relation!r} in {where}. Give one value for each.")
    if not facts:
        raise Error(f"There are no facts in {source}. Give lines of person, relation and value.")
    return list(facts.values())


def by_person(facts: list[Fact]) -> dict[str, list[Fact]]:
    found: dict[str, list[Fact]] = {}
    for fact in facts:
        found.setdefault(fact.person, []).append(fact)
    return found
