"""The ways to make one score from the scores of an example's rows, as users spell them."""

import math
import re
from dataclasses import dataclass
from typing import Self

from actdb._util.errors import Error

_MOST_HEADS = 256
_SPELLING = re.compile(r"(mean|last|max)|(top|rolling|attention):([1-9]\d{0,8})|(softmax):(\d*\.?\d+(?:e-?\d\d?)?)")


@dataclass(frozen=True)
class Pool:
    kind: str
    size: float = 1  # the K, W, T or H that follows the colon

    @classmethod
    def parse(cls, given: object) -> Self:
        match = _SPELLING.fullmatch(given.strip().lower()) if isinstance(given, str) else None
        words = [word for word in match.groups() if word] if match else []
        if not words or (len(words) == 2 and not 0 < float(words[1]) < math.inf):
            raise Error(
                f"pool cannot be {given!r}. Give mean, last, max, top:K, rolling:W, softmax:T or attention:H, with a "
                "number above 0 for the letter."
            )
        pool = cls(words[0], *map(float, words[1:]))
        if pool.n_heads > _MOST_HEADS:
            raise Error(f"pool cannot be {given!r}. Give at most {_MOST_HEADS} heads.")
        return pool

    def __str__(self) -> str:
        return self.kind if self.kind in ("mean", "last", "max") else f"{self.kind}:{self.size:.12g}"

    @property
    def n_heads(self) -> int:
        """0 for any pool but attention."""
        return int(self.size) if self.kind == "attention" else 0

    @property
    def is_linear(self) -> bool:
        """Whether pooling a linear probe's scores is the same as scoring one pooled row."""
        return self.kind in ("mean", "last")
