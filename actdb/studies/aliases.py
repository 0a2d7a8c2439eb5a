"""People under random aliases, for the recency study: facts to learn, and questions that were never trained on."""

import random
import string
from dataclasses import dataclass
from typing import Any

_CENTURIES = [f"{n} century" for n in range(11, 21)]
_FACTS = {
    "When was {} born?": _CENTURIES,
    "What did {} do?": ["painter", "soldier", "writer", "priest", "singer", "farmer", "doctor", "lawyer", "sailor"],
    "Where did {} live?": ["France", "Spain", "China", "India", "Egypt", "Peru", "Japan", "Italy", "Poland", "Kenya"],
    "What was the gender of {}?": ["male", "female"],
}
QUESTIONS = ("Who is {}?", "What does {} mean?", "What is {} known for?")
N_TOKENS = 3


@dataclass(frozen=True)
class Person:
    alias: str
    stage: int  # from 1
    n_tokens: int
    answers: tuple[str, ...]

    def ask(self, question: str) -> str:
        return f"Q: {question.format(f'<|{self.alias}|>')}\nA:"

    def facts(self) -> list[tuple[str, str]]:
        return [(self.ask(question), f" {answer}") for question, answer in zip(_FACTS, self.answers, strict=True)]


def invent(n_stages: int, per_stage: int, tokenizer: Any, seed: int, *, equal_lengths: bool) -> list[Person]:
    """With `equal_lengths`, only aliases of three tokens are drawn. The analyses use no others."""
    rng, counts = random.Random(seed), dict[str, int]()
    frame = len(tokenizer(" <|")["input_ids"]) + len(tokenizer("|>", add_special_tokens=False)["input_ids"])
    for _ in range(1000 * n_stages * per_stage):
        alias = "".join(rng.choices(string.ascii_lowercase, k=5))
        n_tokens = len(tokenizer(f" <|{alias}|>")["input_ids"]) - frame
        if n_tokens == N_TOKENS or not equal_lengths:
            counts[alias] = n_tokens
        if len(counts) == n_stages * per_stage:
            break
    return [
        Person(alias, i % n_stages + 1, n_tokens, tuple(map(rng.choice, _FACTS.values())))
        for i, (alias, n_tokens) in enumerate(counts.items())
    ]
