"""Reading the values of options as people type them: lists, ranges, tokens, tags and shards."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

from actdb._util.errors import Error, check_choice, check_count
from actdb.store.contents.tags import check_tag_name
from actdb.store.format.encodings import DISK_TYPES, ENCODINGS
from actdb.store.format.records import tag_kind

Words = str | Iterable[str]
_PLACE_SETTING = re.compile(r":\s*(site|layers)\s*=")


def share_of(given: str | None, n_parts: int) -> range:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(given or "0/1"))
    if not match or int(match[1]) >= int(match[2]):
        raise Error(f"shard cannot be {given!r}. Give I/N, with I from 0 to N-1, such as 0/4.")
    shard, n_shards = int(match[1]), int(match[2])
    return range(math.ceil(shard * n_parts / n_shards), math.ceil((shard + 1) * n_parts / n_shards))


def names_with_places(given: Words, is_saved: Callable[[str], bool]) -> list[tuple[str, dict[str, str]]]:
    """Each name, with the site and layers that follow it. Commas part names, unless a saved name holds them."""
    named: list[tuple[str, dict[str, str]]] = []
    for text in as_list(given):
        name, *words = [text] if is_saved(text) else _PLACE_SETTING.split(text)
        settings = dict(zip(words[::2], map(str.strip, words[1::2]), strict=True))
        names = [name] if is_saved(name) else split_words(name)
        named += [(one, settings) for one in names or [name]]
    return named


def header_of(column_names: Words | None) -> tuple[str, ...]:
    return tuple(split_words(() if column_names is None else column_names))


def dtype_name(what: str, value: object) -> str:
    """Of a name or a torch.dtype."""
    name = str(value).removeprefix("torch.")
    check_choice(what, name, ENCODINGS if what == "store_dtype" else DISK_TYPES)
    return name


@dataclass(frozen=True)
class TokenChoice:
    """Which rows a prompt gives."""

    kind: Literal["all", "last", "mean", "max", "positions"]
    count: int = 1
    positions: tuple[int, ...] = ()

    @classmethod
    def parse(cls, value: str | int | Iterable[int]) -> Self:
        words = ["0"] if split_words(value) == ["first"] else split_words(value)
        text = ",".join(words)
        for kind in ("all", "last", "mean", "max"):
            if text == kind:
                return cls(kind)
        if match := re.fullmatch(r"last:([1-9]\d{0,8})", text):
            return cls("last", int(match[1]))
        if words and all(re.fullmatch(r"-?\d{1,9}", word) for word in words):
            return cls("positions", positions=tuple(sorted({int(word) for word in words})))
        raise Error(f"tokens cannot be {value!r}. Give all, first, last, mean, max, last:K, or positions as in 0,-1.")

    @property
    def pooling(self) -> str | None:
        return self.kind if self.kind in ("mean", "max") else None

    def __str__(self) -> str:
        return ",".join(map(str, self.positions)) or (f"last:{self.count}" if self.count > 1 else self.kind)


def parse_indices(value: object, count: int, noun: str = "layer") -> list[int]:
    """Read `0-4,7`, a list or a number as sorted indices below `count`. Negative ones count from the end."""
    if value is None or split_words(value) == ["all"]:
        return list(range(count))
    chosen: set[int] = set()
    for word in split_words(value) or [""]:
        match = re.fullmatch(r"(-?\d{1,9})(?:-(\d{1,9}))?", word)
        if not match or (match[2] and not 0 <= int(match[1]) <= int(match[2])):
            raise Error(f"{word!r} names no {noun}. Give numbers or ranges, such as 0-4,7.")
        first, last = int(match[1]), int(match[2] or match[1])
        if not -count <= last < count:
            owner = "dictionary" if noun == "feature" else "model"
            raise Error(f"There is no {noun} {last}: this {owner} has {noun}s 0-{count - 1}.")
        chosen.update(index % count for index in range(first, last + 1))
    return sorted(chosen)


def parse_units(value: object, n_layers: int, noun: str) -> dict[int, list[str]]:
    """Heads or neurons, by layer: `9.6,10.0-3` gives {9: ["6"], 10: ["0-3"]}."""
    found = defaultdict(list)
    for word in split_words(value) or [""]:
        layers, dot, units = word.partition(".")
        if not dot or not units:
            raise Error(f"{word!r} names no {noun}. Write LAYER.{noun.upper()}, such as 9.6 or 9.0-3.")
        for layer in parse_indices(layers, n_layers):
            found[layer].append(units)
    return {layer: ["all"] if "all" in units else units for layer, units in sorted(found.items())}


def parse_tags(given: Any) -> dict[str, Any]:
    """A dict, or NAME=VALUE words, where a plain number is one. Versions and hashes, as 1.10 or 12e45, stay text."""
    tags: dict[str, Any] = {}
    pairs = given.items() if isinstance(given, Mapping) else map(_tag, split_words(given or ()))
    for name, value in pairs:
        if name != "step":  # the one built-in column that a tag may set
            check_tag_name(name)
        if name.lower() in map(str.lower, tags):
            raise Error(f"Tag {name!r} is given twice. Give it once.")
        tags[name] = value.item() if hasattr(value, "item") else value
        try:
            tag_kind(tags[name])
        except TypeError as error:
            raise Error(f"Tag {name!r} cannot be stored: {error}. Convert it.") from None
    check_count("step", tags.get("step", 0), 0)
    return tags


def _tag(word: str) -> tuple[str, Any]:
    name, _, value = (piece.strip() for piece in word.partition("="))
    if not value:
        raise Error(f"Tag {word!r} has no value. Write it as: {name}=VALUE")
    if re.fullmatch(r"true|false|-?\d+(\.(0|\d*[1-9]))?|-?\d(\.\d+)?e[+-]?\d\d?", value):
        with suppress(ValueError):
            return name, json.loads(value)
    return name, value


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def split_words(value: object) -> list[str]:
    """The items of a list, or of its comma-separated spelling."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [word.strip() for item in items for word in str(item).split(",") if word.strip()]
