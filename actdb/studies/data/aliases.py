"""People under random aliases, for the recency study: facts to learn, and questions that were never trained on."""

import random
import string
from dataclasses import dataclass
from typing import Any

from actdb._util.errors import Error
from actdb.studies.data.facts import by_person, read_facts
from actdb.studies.options import RecencyOptions

Wording = tuple[str, str]  # of a question: the text before the alias, and the text after it
_FACTS = {
    ("When was ", " born?"): [f"{n} century" for n in range(11, 21)],
    ("What did ", " do?"): ["painter", "soldier", "writer", "priest", "singer", "farmer", "doctor", "lawyer", "sailor"],
    ("Where did ", " live?"): ["France", "Spain", "China", "India", "Egypt", "Peru", "Japan", "Italy", "Chad", "Kenya"],
    ("What was the gender of ", "?"): ["male", "female"],
}
UNSEEN = (("Who is ", "?"), ("What is the meaning of ", "?"))
N_TOKENS = 3  # the people who are probed all have aliases this long, so that length cannot give a stage away
_LEAST_PEOPLE = 15  # in a stage


@dataclass(frozen=True)
class Person:
    alias: str
    stage: int  # from 1
    n_tokens: int
    answers: dict[Wording, str]

    def ask(self, question: Wording) -> str:
        return f"Q: {question[0]}<|{self.alias}|>{question[1]}\nA:"

    def facts(self) -> list[tuple[str, str]]:
        return [(self.ask(question), f" {answer}") for question, answer in self.answers.items()]


def make_people(options: RecencyOptions, tokenizer: Any) -> list[Person]:
    """People with an alias each, dealt to the stages in turn."""
    rng = random.Random(options.seed)
    n_stages = options.n_stages or 0
    if options.facts:
        people = by_person(read_facts(options.facts)).values()
        answers = [{(f"What is the {fact.relation} of ", "?"): fact.value for fact in facts} for facts in people]
        answers = rng.sample(answers, min(len(answers), options.n_people or 0))
    else:
        answers = [{q: rng.choice(values) for q, values in _FACTS.items()} for _ in range(options.n_people or 0)]
    if len(answers) < _LEAST_PEOPLE * n_stages:
        raise Error(f"{len(answers)} people are too few for {n_stages} stages. Give {_LEAST_PEOPLE} or more a stage.")
    # The paper trains on aliases of any length. A small run cannot spare the people.
    aliases = _draw(len(answers), tokenizer, rng, any_length=options.preset == "paper")
    return [
        Person(alias, i % n_stages + 1, n_tokens, facts)
        for i, ((alias, n_tokens), facts) in enumerate(zip(aliases.items(), answers, strict=True))
    ]


def _draw(n: int, tokenizer: Any, rng: random.Random, *, any_length: bool) -> dict[str, int]:
    """`n` distinct aliases, each with its length in tokens."""

    def length(text: str) -> int:
        return len(tokenizer(text, add_special_tokens=False)["input_ids"])

    counts: dict[str, int] = {}
    frame = length(" <|") + length("|>")
    for _ in range(20 * n + 1000):
        alias = "".join(rng.choices(string.ascii_lowercase, k=5))
        n_tokens = length(f" <|{alias}|>") - frame
        if n_tokens == N_TOKENS or any_length:
            counts[alias] = n_tokens
        if len(counts) == n:
            return counts
    raise Error(f"This tokenizer seldom cuts five letters into {N_TOKENS} tokens, as aliases need. Give another model.")
