"""Finding the reasoning, calls and contents of an agent's chat in its text, in time linear in its length.

The chat is rendered again with a mark before and after each of those. If that, less the marks, is the chat's own text,
then the marks show where each lies. Arguments given as an object cannot hold marks, so a stand-in takes their place,
and what follows it is searched for.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from actdb.ingest.prompts.chats.layouts import REASONING_KEYS, Message

# Marks are digits, since those pass through JSON and every other way of quoting. Then come their kind and their field.
_STEM = "7319046528"
_MARK = re.compile(rf"{_STEM}([1-6])(\d{{6}})")
_OPEN, _CLOSE, _NAME_OPEN, _NAME_CLOSE, _STAND_IN_OPEN, _STAND_IN_CLOSE = "123456"
# Some templates cut a content at these tags, and so lose the mark at its start.
_AFTER_THINK_TAG = re.compile(r"</?think>\s*(?=\S)(?!</think>)")

Field = tuple[int, str, int]  # a turn, the key in its message, and for "tool_calls" which of them
Place = tuple[int, int]


def fields_of(messages: list[Message]) -> list[Field]:
    fields: list[Field] = []
    for turn, message in enumerate(messages):
        fields += [(turn, key, 0) for key in ("reasoning_content", "content") if message.get(key)]
        fields += [(turn, "tool_calls", i) for i in range(len(message.get("tool_calls", ())))]
    return fields


def locate(
    messages: list[Message], fields: Collection[Field], text: str, render: Callable[[list[Message]], str]
) -> dict[Field, Place] | None:
    """The places of those fields that show in the text. None if the marks change what the template writes."""
    for inside_spaces in (False, True):  # a template that trims must still find the spaces at the ends
        marked = [dict(message) for message in messages]
        for number, (turn, key, index) in enumerate(fields):
            _put_marks(marked[turn], key, index, number, inside_spaces)
        found = _find_marks(render(marked), text)
        if found is not None:
            places = {field: _place(found[number], text) for number, field in enumerate(fields) if number in found}
            return {field: place for field, place in places.items() if place} if all(places.values()) else None
    return None


def _mark(kind: str, number: int) -> str:
    return f"{_STEM}{kind}{number:06}"


def _put_marks(message: Message, key: str, index: int, number: int, inside_spaces: bool) -> None:
    def around(text: str) -> str:
        core = text.strip() if inside_spaces else text
        if not core:
            return text
        before, _, after = text.partition(core)
        core = _AFTER_THINK_TAG.sub(lambda tag: tag[0] + _mark(_OPEN, number), core)
        return before + _mark(_OPEN, number) + core + _mark(_CLOSE, number) + after

    value = message[key]
    if key == "reasoning_content":
        message |= {name: around(value) for name in REASONING_KEYS if isinstance(message.get(name), str)}
    elif key == "content":
        message[key] = around(value) if isinstance(value, str) else [p | {"text": around(p["text"])} for p in value]
    else:
        function = value[index]["function"]
        arguments: Any = function["arguments"]
        if isinstance(arguments, str):
            arguments = around(arguments)
        elif arguments:
            arguments = {_mark(_STAND_IN_OPEN, number): int(_mark(_STAND_IN_CLOSE, number))}
        name = _mark(_NAME_OPEN, number) + function["name"] + _mark(_NAME_CLOSE, number)
        call = value[index] | {"function": function | {"name": name, "arguments": arguments}}
        message[key] = [*value[:index], call, *value[index + 1 :]]


def _find_marks(marked: str, text: str) -> dict[int, list[tuple[str, int]]] | None:
    """For each field's number, the kinds of its marks and their offsets in `text`. None if the two do not line up."""
    # Stretches lie between stand-ins. Each has its text, and its marks with their offsets in that.
    stretches: list[tuple[list[str], list[tuple[str, int, int]]]] = [([], [])]
    first, *rest = _MARK.split(marked)
    stretches[0][0].append(first)
    length = len(first)
    for kind, number, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if kind == _STAND_IN_CLOSE:
            stretches.append(([], []))
            length = 0
        stretches[-1][1].append((kind, int(number), length))
        if kind != _STAND_IN_OPEN:
            stretches[-1][0].append(following)
            length += len(following)

    found = defaultdict(list)
    end = 0
    for i, (pieces, marks) in enumerate(stretches):
        stretch = "".join(pieces)
        if i == 0:
            start = 0
        elif i == len(stretches) - 1:
            start = len(text) - len(stretch)
        else:
            start = text.find(stretch, end)
        if start < end or not text.startswith(stretch, start):
            return None
        for kind, number, offset in marks:
            found[number].append((kind, start + offset))
        end = start + len(stretch)
    return found if end == len(text) else None


def _place(marks: list[tuple[str, int]], text: str) -> Place | None:
    """From a field's first character to its last. None if the template has cut a mark off."""

    def offsets(*kinds: str) -> list[int]:
        return [offset for kind, offset in marks if kind in kinds]

    starts, ends = offsets(_OPEN, _STAND_IN_OPEN), offsets(_CLOSE, _STAND_IN_CLOSE)
    names = list(zip(offsets(_NAME_OPEN), offsets(_NAME_CLOSE), strict=False))
    if not starts or not ends:
        return names[0] if names and not starts and not ends else None
    start, end = starts[0], ends[-1]
    if offsets(_STAND_IN_OPEN) and text.endswith('{"', 0, start) and text.startswith("}", end):
        start, end = start - len('{"'), end + len("}")  # arguments in JSON keep their braces
    if names:
        name_start, name_end = names[0]  # a template may repeat it later, above the call's result
        start, end = min(start, name_start), max(end, name_end)
    return start, end
