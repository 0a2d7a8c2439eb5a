"""Rendering messages through a tokenizer's chat template, and finding each message in the result."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from actdb._util.errors import Error, notify
from actdb._util.spelling import option
from actdb.ingest.prompts.chats.layouts import REASONING_KEYS, Message, messages_of, reply_of, tools_of
from actdb.ingest.prompts.chats.marks import Field, Place, fields_of, locate
from actdb.ingest.prompts.chats.template import ChatTemplate, Tools
from actdb.ingest.tokenizing import BadPrompt, rust_backend

# A mark is a message's number between two private-use characters, which no template writes.
_MARK = re.compile("\ue000\\d+\ue001")
_MAX_CACHED_FRAMES = 256
_ROLES = {"reasoning_content": "reasoning", "tool_calls": "tool_call"}  # a content has its message's role
# A user's text, a list of messages, or a dict that has either as `messages`, and a `system`, `tools` or `reply`.
Given = str | list[Any] | dict[str, Any]
Rendered = tuple[str, list[dict[str, Any]]]


@dataclass(frozen=True)
class _Conversation:
    """A chat as its template will be given it."""

    messages: list[Message]
    tools: Tools
    end: str

    @property
    def is_plain(self) -> bool:
        """Whether all that it says is one text in each message."""
        return not self.tools and all(
            isinstance(m.get("content"), str) and "tool_calls" not in m and "reasoning_content" not in m
            for m in self.messages
        )


class Chat:
    """Templates seldom say which text is whose, so a chat is rendered again with marks in its messages."""

    def __init__(self, tokenizer: Any, system: str | None, end: str, variables: dict[str, Any] | None = None) -> None:
        others = dict(variables or {})
        self._tools = tools_of(others.pop("tools", None))
        self._template = ChatTemplate(tokenizer, others)
        self._takes_batches = rust_backend(tokenizer, ["apply_chat_template"]) is not None
        self._system, self._end = system, end
        self._left_out: set[str] = set()  # what the template drops, each of which gets one notice
        self._frames: dict[object, list[str] | None] = {}

    def render(self, given: Given) -> Rendered:
        """The text, and the start, end, role and turn of each content, reasoning and call that shows in it."""
        chat = self._conversation(given)
        return self._with_turns(chat, self._text(chat, chat.messages))

    def render_all(self, cells: list[Given]) -> Iterator[Rendered]:
        """As `map(self.render, cells)`, with few calls of the tokenizer, since each has a fixed cost."""
        if self._template.reads_clock:
            self._frames.clear()  # the date may have changed
        if not self._takes_batches:
            return map(self.render, cells)
        try:
            chats = list(map(self._conversation, cells))
            texts = {}
            for end in {chat.end for chat in chats if not chat.tools}:  # one call takes only chats that end alike
                alike = [chat.messages for chat in chats if chat.end == end and not chat.tools]
                texts[end] = iter(self._template.apply(alike, end))
        except Error:
            return map(self.render, cells)  # one by one, to stop at the chat that is at fault

        def finish(chat: _Conversation) -> Rendered:
            return self._with_turns(chat, self._text(chat, chat.messages) if chat.tools else next(texts[chat.end]))

        return map(finish, chats)  # unlike a generator, this goes on after a chat that is refused

    def _conversation(self, given: Given) -> _Conversation:
        columns = given if isinstance(given, dict) else {"messages": given}
        asked = columns["messages"]
        entries = asked if isinstance(asked, list) else [{"role": "user", "content": asked}]
        reply = reply_of(columns["reply"]) if "reply" in columns else []
        messages = messages_of([*entries, *reply])
        # Files of preferences often repeat the prompt within each reply, and the model would read it twice.
        if reply and messages_of(reply[:1])[0]["role"] in ("system", "user"):
            raise BadPrompt(
                f"its reply is a whole chat. Name that column in {option('text_column')}, and leave out "
                f"{option('reply_column')}."
            )
        system = columns.get("system") or self._system
        if system is not None:
            if messages[0]["role"] == "system":
                name = "system_column" if "system" in columns else "system"
                raise BadPrompt(f"it has a system message of its own. Leave out {option(name)}.")
            messages = [*messages_of([{"role": "system", "content": system}]), *messages]
        end = self._end
        if end == "auto":
            end = "closed" if messages[-1]["role"] == "assistant" else "reply"
        chat = _Conversation(messages, tools_of(columns.get("tools")) or self._tools, end)
        return chat if chat.is_plain else _Conversation(list(map(self._template.fitted, messages)), chat.tools, end)

    def _with_turns(self, chat: _Conversation, text: str) -> Rendered:
        places = self._locate_plain(chat, text) if chat.is_plain else self._locate_fields(chat, text)
        self._point_out_omissions(chat, places)
        turns: list[dict[str, Any]] = [
            {"start": start, "end": end, "role": _ROLES.get(key) or chat.messages[turn]["role"], "turn": turn}
            for (turn, key, _), (start, end) in places.items()
            if start < end
        ]
        turns.sort(key=lambda turn: turn["start"])  # a template may move the system message
        if any(later["start"] < earlier["end"] for earlier, later in pairwise(turns)):
            raise _unclear("the messages")
        return text, turns

    def _point_out_omissions(self, chat: _Conversation, places: dict[Field, Place]) -> None:
        omitted = ["tool definitions"] if chat.tools and "tools" not in self._template.source else []
        if not chat.is_plain or len(places) < len(chat.messages):
            for turn, key, _ in set(fields_of(chat.messages)) - places.keys():
                message = chat.messages[turn]
                if key == "tool_calls":
                    omitted.append("tool calls")
                elif key == "content" and str(message[key]).strip():
                    omitted.append(f"messages of role {message['role']!r}")
                # To drop the reasoning of earlier turns is usual. Never to read it is worth a word.
                elif key != "content" and not any(_reads(self._template.source, name) for name in REASONING_KEYS):
                    omitted.append("reasoning")
        for what in sorted(set(omitted) - self._left_out):
            self._left_out.add(what)
            notify(
                f"The chat template leaves out {what}: the model never sees {'it' if what == 'reasoning' else 'them'}."
            )

    def _text(self, chat: _Conversation, messages: list[Message]) -> str:
        """The chat's text, if it had these messages."""
        return str(self._template.apply(messages, chat.end, chat.tools))

    def _marked(self, chat: _Conversation, turns: range) -> str:
        return self._text(chat, [m | {"content": _mark(i)} if i in turns else m for i, m in enumerate(chat.messages)])

    def _locate_plain(self, chat: _Conversation, text: str) -> dict[Field, Place]:
        places = self._locate_all(chat, text) or [self._locate_one(chat, i, text) for i in range(len(chat.messages))]
        return {(turn, "content", 0): place for turn, place in enumerate(places) if place}

    def _locate_fields(self, chat: _Conversation, text: str) -> dict[Field, Place]:
        def among(fields: list[Field]) -> dict[Field, Place]:
            """All at once if that works. Halving finds the few whose marks upset the template."""
            places = locate(chat.messages, fields, text, lambda messages: self._text(chat, messages))
            if places is not None:
                return places
            if len(fields) > 1:
                return among(fields[: len(fields) // 2]) | among(fields[len(fields) // 2 :])
            turn, key, _ = fields[0]
            if key != "content" or not isinstance(chat.messages[turn][key], str):
                raise _unclear(f"message {turn}")
            place = self._locate_one(chat, turn, text)
            return {fields[0]: place} if place else {}

        fields = fields_of(chat.messages)
        return among(fields) if fields else {}

    def _locate_all(self, chat: _Conversation, text: str) -> list[Place | None] | None:
        """Where each message is in the text, if the template only copies or trims them. Otherwise None."""
        frame = self._frame(chat)
        if frame is None:
            return None
        first, *between = frame
        contents = [message["content"] for message in chat.messages]
        for shown in (contents, list(map(str.strip, contents))):
            if text == first + "".join(map(str.__add__, shown, between)):
                places: list[Place | None] = []
                start = len(first)
                for content, after in zip(shown, between, strict=True):
                    places.append((start, start + len(content)))
                    start += len(content) + len(after)
                return places
        return None

    def _frame(self, chat: _Conversation) -> list[str] | None:
        """The template's own text before, between and after the messages, or None if it drops or reorders some.

        The template sees only marks here, so all chats of one shape share a frame.
        """
        shape = tuple(map(_shape, chat.messages))
        if shape not in self._frames:
            if len(self._frames) == _MAX_CACHED_FRAMES:
                self._frames.clear()
            marked = self._marked(chat, range(len(shape)))
            in_order = _MARK.findall(marked) == list(map(_mark, range(len(shape))))
            self._frames[shape] = _MARK.split(marked) if in_order else None
        return self._frames[shape]

    def _locate_one(self, chat: _Conversation, turn: int, text: str) -> Place | None:
        """For templates that rewrite: a message's text is what changes when it alone is replaced."""
        marked = self._marked(chat, range(turn, turn + 1))
        if marked == text:
            return None
        before, found, after = marked.partition(_mark(turn))
        start = len(os.path.commonprefix([before, text]))  # noqa: RUF071 (not paths)
        end = len(text) - len(after)
        if not found or not text.endswith(after) or start > end:
            raise _unclear(f"message {turn}")
        # The template may have taken part of the message into its own frame, as with a reply's reasoning.
        content = chat.messages[turn]["content"]
        if start < len(before) and _without_spaces(text[start:end]) not in _without_spaces(content):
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


def _unclear(what: str) -> BadPrompt:
    return BadPrompt(f"its chat template does not let the text of {what} be told apart. Render it, and give the text.")


def _reads(template: str, key: str) -> bool:
    return re.search(rf"""[.'"]{key}\b""", template) is not None
