"""Rendering messages through a tokenizer's chat template, and finding each message in the result."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import jinja2

from actdb._util.errors import Error, first_line, listing, notify
from actdb._util.spelling import option
from actdb.ingest.tokenizing import rust_backend

MAX_MESSAGES = 2_000
# A mark is a message's number between two private-use characters, which no template writes.
_MARK = re.compile("\ue000\\d+\ue001")
_MAX_CACHED_FRAMES = 256
_CharRange = tuple[int, int]
Message = dict[str, Any]
Rendered = tuple[str, list[dict[str, Any]]]


class Chat:
    """Templates seldom say which text is whose, so a chat is rendered again with a mark in place of each message."""

    def __init__(self, tokenizer: Any, system: str | None, end: str) -> None:
        if not tokenizer.chat_template:
            raise Error(
                f"The tokenizer has no chat template. Use an instruction-tuned model, give {option('tokenizer')} one "
                f"that has a template, or use {option('template')} to lay out the text yourself."
            )
        self._reads_clock = "strftime_now" in str(tokenizer.chat_template)
        if self._reads_clock:
            notify("This chat template may write today's date into each prompt. Such a run cannot resume tomorrow.")
        self._tokenizer, self._system, self._end = tokenizer, system, end
        self._left_out: set[str] = set()  # the roles that the template drops, each of which gets one notice
        self._frames: dict[object, list[str] | None] = {}

    def render(self, given: str | list[Message]) -> Rendered:
        """The text, and the start, end, role and turn of each message that shows in it."""
        messages = self._messages(given)
        return self._with_turns(messages, self._text(messages))

    def render_all(self, cells: list[Any]) -> Iterator[Rendered]:
        """As `map(self.render, cells)`, with few calls of the tokenizer, since each has a fixed cost."""
        if self._reads_clock:
            self._frames.clear()  # the date may have changed
        if rust_backend(self._tokenizer, ["apply_chat_template"]) is None:
            return map(self.render, cells)
        try:
            chats = list(map(self._messages, cells))
            ends = list(map(self._end_of, chats))
            texts = {}
            for end in set(ends):  # one call takes only chats that end in the same way
                alike = [chat for chat, its_end in zip(chats, ends, strict=True) if its_end == end]
                texts[end] = iter(self._apply(alike, end))
        except Error:
            return map(self.render, cells)  # one by one, to stop at the chat that is at fault
        return (self._with_turns(chat, next(texts[end])) for chat, end in zip(chats, ends, strict=True))

    def _messages(self, given: str | list[Message]) -> list[Message]:
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else _checked(given)
        if self._system is None:
            return messages
        if messages[0]["role"] == "system":
            raise Error(f"it has a system message of its own. Leave out {option('system')}.")
        return [{"role": "system", "content": self._system}, *messages]

    def _with_turns(self, messages: list[Message], text: str) -> Rendered:
        places = self._locate_all(messages, text)
        if not places:
            places = [self._locate_one(messages, turn, text) for turn in range(len(messages))]
        for message, place in zip(messages, places, strict=True):
            if not place and message["content"] and message["role"] not in self._left_out:
                self._left_out.add(message["role"])
                notify(f"The chat template leaves out messages of role {message['role']!r}: the model never sees them.")
        turns = [
            {"start": place[0], "end": place[1], "role": message["role"], "turn": turn}
            for turn, (message, place) in enumerate(zip(messages, places, strict=True))
            if place and place[0] < place[1]
        ]
        if any(later["start"] < earlier["end"] for earlier, later in pairwise(turns)):
            raise _unclear("the messages")
        return text, turns

    def _end_of(self, messages: list[Message]) -> str:
        if self._end != "auto":
            return self._end
        return "closed" if messages[-1]["role"] == "assistant" else "reply"

    def _text(self, messages: list[Message]) -> str:
        return str(self._apply(messages, self._end_of(messages)))

    def _apply(self, chats: list[Message] | list[list[Message]], end: str) -> Any:
        try:
            flags = {"add_generation_prompt": end == "reply", "continue_final_message": end == "continue"}
            return self._tokenizer.apply_chat_template(chats, tokenize=False, **flags)
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise Error(f"the chat template refuses it ({first_line(error)}). Change its messages.") from None

    def _marked(self, messages: list[Message], turns: range) -> str:
        return self._text([m | {"content": _mark(i)} if i in turns else m for i, m in enumerate(messages)])

    def _locate_all(self, messages: list[Message], text: str) -> list[_CharRange | None] | None:
        """Where each message is in the text, if the template only copies or trims them. Otherwise None."""
        frame = self._frame(messages)
        if frame is None:
            return None
        first, *between = frame
        contents = [message["content"] for message in messages]
        for shown in (contents, list(map(str.strip, contents))):
            if text == first + "".join(map(str.__add__, shown, between)):
                places: list[_CharRange | None] = []
                start = len(first)
                for content, after in zip(shown, between, strict=True):
                    places.append((start, start + len(content)))
                    start += len(content) + len(after)
                return places
        return None

    def _frame(self, messages: list[Message]) -> list[str] | None:
        """The template's own text before, between and after the messages, or None if it drops or reorders some.

        The template sees only marks here, so all chats of one shape share a frame.
        """
        shape = tuple(map(_shape, messages))
        if shape not in self._frames:
            if len(self._frames) == _MAX_CACHED_FRAMES:
                self._frames.clear()
            marked = self._marked(messages, range(len(messages)))
            in_order = _MARK.findall(marked) == list(map(_mark, range(len(messages))))
            self._frames[shape] = _MARK.split(marked) if in_order else None
        return self._frames[shape]

    def _locate_one(self, messages: list[Message], turn: int, text: str) -> _CharRange | None:
        """For templates that rewrite: a message's text is what changes when it alone is replaced."""
        marked = self._marked(messages, range(turn, turn + 1))
        if marked == text:
            return None
        before, found, after = marked.partition(_mark(turn))
        start = len(os.path.commonprefix([before, text]))  # noqa: RUF071 (not paths)
        end = len(text) - len(after)
        if not found or not text.endswith(after) or start > end:
            raise _unclear(f"message {turn}")
        # The template may have taken part of the message into its own frame, as with a reply's reasoning.
        if start < len(before) and _without_spaces(text[start:end]) not in _without_spaces(messages[turn]["content"]):
            raise _unclear(f"message {turn}")
        return start, end


def _mark(turn: int) -> str:
    return f"\ue000{turn}\ue001"


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _shape(message: Message) -> object:
    """A cache key for all of a message but its content."""
    if len(message) == 2:
        return (*message, message["role"])
    # Other values are compared as they are spelt, since 0.0 equals -0.0 and a template would show the sign.
    return repr(message | {"content": ""})


def _unclear(what: str) -> Error:
    return Error(f"its chat template does not let the text of {what} be told apart. Render it, and give the text.")


def _is_plain(message: Message | None) -> bool:
    """Whether it has a role and a content, both text, and nothing else."""
    if message is None or len(message) != 2:
        return False
    return isinstance(message.get("role"), str) and isinstance(message.get("content"), str)


def _checked(given: list[Message]) -> list[Message]:
    if len(given) > MAX_MESSAGES:
        raise Error(f"it has {len(given):,} messages, and the limit is {MAX_MESSAGES:,}. Split it.")
    if all(map(_is_plain, given)):
        return given
    # A table gives every message the keys of all the others, as None.
    messages = [{key: value for key, value in (one or {}).items() if value not in (None, [])} for one in given]
    for turn, message in enumerate(messages):
        if not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise Error(f"message {turn} has the keys {listing(message)}. Give it a 'role' and a 'content', as text.")
        nested = next((key for key, value in message.items() if isinstance(value, list | dict)), None)
        if nested is not None:
            raise Error(
                f"message {turn} has a nested {nested!r}, which is not read. Render the chat, and give the text."
            )
    return messages
