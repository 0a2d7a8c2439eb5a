"""How an edit is written: `op:key=value:key=value`, such as `zero:heads=9.6,9.9:positions=-1`."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Self

from actdb._util.errors import Error, check_choice, listing
from actdb.ingest.dictionaries import PlacedEncoder
from actdb.ingest.parsing import split_words

_PLACE_KEYS = ("heads", "neurons", "site", "layers", "dims", "positions")
_KEYS = {
    "zero": (*_PLACE_KEYS, "direction", "dictionary", "features"),
    "mean": (*_PLACE_KEYS, "direction", "from", "where", "dictionary", "features"),
    "resample": (*_PLACE_KEYS, "direction", "from", "where", "align", "seed", "dictionary", "features"),
    "patch": (*_PLACE_KEYS, "direction", "from", "where", "align", "pair", "after", "dictionary", "features"),
    "steer": (*_PLACE_KEYS, "vector", "scale", "component", "dictionary", "features"),
    "set": ("dictionary", "features", "value", "site", "layers", "positions"),
    "reconstruct": ("dictionary", "site", "layers", "positions"),
}
_NOT_OF_FEATURES = {"heads", "neurons", "dims", "direction", "vector", "component"}
# A colon before `key=`, unless it is in quotes or part of a SQL cast.
_SEPARATOR = re.compile(r"(?<!:):\s*(?=\w+\s*=)(?=(?:[^']*'[^']*')*[^']*$)")
_POSITION_RANGE = re.compile(r"(-?\d{1,9})(?:-(-?\d{1,9}))?")
_MOST_POSITIONS = 1 << 20


@dataclass(frozen=True)
class Edit:
    op: str
    settings: dict[str, str]
    dictionary: PlacedEncoder | None = field(default=None, compare=False)  # once the one that it names is found

    @classmethod
    def parse(cls, text: object) -> Self:
        if not isinstance(text, str):
            raise Error(f"An edit cannot be {text!r:.60}. Give text, such as 'zero:heads=9.6,9.9'.")
        op, *pairs = (piece.strip() for piece in _SEPARATOR.split(text))
        if op not in _KEYS:
            raise Error(f"Edit {text!r} does not begin with one of {listing(_KEYS)}. Write it as: zero:heads=9.6,9.9")
        settings: dict[str, str] = {}
        for pair in pairs:
            key, _, value = map(str.strip, pair.partition("="))
            if key not in _KEYS[op]:
                raise Error(f"Edit {text!r} has the key {key!r}. The keys of {op}: {listing(_KEYS[op])}.")
            if key in settings or not value:
                raise Error(f"Edit {text!r} must give {key} one value. Separate a list with commas.")
            settings[key] = value
        if op in ("set", "reconstruct") or {"dictionary", "features"} & settings.keys():
            _check_feature_keys(text, op, settings)
        elif op == "steer" and "vector" not in settings:
            raise Error(f"Edit {text!r} names nothing to steer by. Add a saved vector or probe: vector=NAME")
        check_choice("align", settings.get("align", "left"), ["left", "right"])
        return cls(op, settings)

    def __str__(self) -> str:
        return ":".join([self.op, *(f"{key}={value}" for key, value in self.settings.items())])

    def at(self, **place: object) -> "Edit":
        """This edit with further settings, such as the head that a sweep is trying."""
        return replace(self, settings=self.settings | {key: str(value) for key, value in place.items()})

    def number(self, key: str, default: float, *, whole: bool = False) -> float:
        text = self.settings.get(key, str(default))
        pattern = r"\d{1,18}" if whole else r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
        if not re.fullmatch(pattern, text) or not math.isfinite(float(text)):
            raise Error(f"{key} cannot be {text!r}. Give a {'whole number, 0 or more' if whole else 'number'}.")
        return int(text) if whole else float(text)

    def positions(self) -> tuple[list[int], list[str]]:
        """The numbered positions, and the other words: prompt, after, or columns."""
        numbers: set[int] = set()
        words: set[str] = set()
        for word in split_words(self.settings.get("positions", "all")) or [""]:
            if word == "all":
                words.update(("prompt", "after"))
            elif word == "last":
                numbers.add(-1)
            elif match := _POSITION_RANGE.fullmatch(word):
                first, last = int(match[1]), int(match[2] or match[1])
                if not 0 <= last - first < _MOST_POSITIONS or (first < 0) != (last < 0):
                    raise Error(f"{word!r} is no range of positions. Write one as 0-4, or from the end as -3--1.")
                numbers.update(range(first, last + 1))
            else:
                words.add(word)
        return sorted(numbers), sorted(words)


def _check_feature_keys(text: str, op: str, settings: dict[str, str]) -> None:
    needed = {"dictionary": "NAME", "features": "12", "value": "5"}
    if missing := [key for key in needed if key in _KEYS[op] and key not in settings]:
        raise Error(f"Edit {text!r} lacks its {missing[0]}. Add, for example: {missing[0]}={needed[missing[0]]}")
    if clashing := _NOT_OF_FEATURES & settings.keys():
        raise Error(f"Edit {text!r} is of a dictionary. Leave out {min(clashing)}, or put it in a second edit.")
