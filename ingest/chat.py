"""Rendering messages through a tokenizer's chat template, and finding each message in the result."""

import os
import re
from itertools import pairwise
from typing import Any

import jinja2

from actdb.store.errors import Error, first_line, listing, notify

MAX_MESSAGES = 2_000
_MARK = re.compile("\ue000\\d+\ue001")
Message = dict[str, Any]


class Chat:
    """Templates seldom say which text is whose, so a chat is rendered again with a mark in place of each message."""

    def __init__(self, tokenizer: Any, system: str | None, end: str) -> None:
        if not tokenizer.chat_template:
            raise Error(
                "The tokenizer has no chat template. Use an instruction-tuned model, name its --tokenizer, or "
                "lay out the text yourself with --template."
            )
        if "strftime_now" in str(tokenizer.chat_template):
            notify("This chat template may write today's date into each prompt. Such a run cannot resume tomorrow.")
        self._tokenizer, self._system, self._end = tokenizer, system, end
        self._left_out: set[str] = set()

    def render(self, given: str | list[Message]) -> tuple[str, list[dict[str, Any]]]:
        """The text, and the start, end, role and turn of each message that shows in it."""
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else _checked(given)
        if self._system is not None:
            if messages[0]["role"] == "system":
                raise Error("it has a system message of its own. Leave out --system.")
            messages.insert(0, {"role": "system", "content": self._system})
        text = self._text(messages)
        places = self._all_at_once(messages, text) or [self._alone(messages, i, text) for i in range(len(messages))]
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

    def _text(self, messages: list[Message]) -> str:
        end = self._end if self._end != "auto" else "closed" if messages[-1]["role"] == "assistant" else "reply"
        try:
            flags = {"add_generation_prompt": end == "reply", "continue_final_message": end == "continue"}
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **flags))
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise Error(f"the chat template refuses it ({first_line(error)}). Change its messages.") from None

    def _marked(self, messages: list[Message], turns: range) -> str:
        return self._text([m | {"content": _mark(i)} if i in turns else m for i, m in enumerate(messages)])

    def _all_at_once(self, messages: list[Message], text: str) -> list[tuple[int, int] | None] | None:
        """For templates that copy each message, or trim it."""
        marked = self._marked(messages, range(len(messages)))
        if _MARK.findall(marked) != list(map(_mark, range(len(messages)))):
            return None
        for shown in ([m["content"] for m in messages], [m["content"].strip() for m in messages]):
            first, *between = _MARK.split(marked)
            if text == first + "".join(map(str.__add__, shown, between)):
                places: list[tuple[int, int] | None] = []
                start = len(first)
                for content, after in zip(shown, between, strict=True):
                    places.append((start, start + len(content)))
                    start += len(content) + len(after)
                return places
        return None

    def _alone(self, messages: list[Message], turn: int, text: str) -> tuple[int, int] | None:
        """For templates that rewrite: a message's text is what changes when it alone is replaced."""
        marked = self._marked(messages, range(turn, turn + 1))
        if marked == text:
            return None
        before, found, after = marked.partition(_mark(turn))
        start, end = len(os.path.commonprefix([before, text])), len(text) - len(after)  # noqa: RUF071 (not paths)
        if not found or not text.endswith(after) or start > end:
            raise _unclear(f"message {turn}")
        # The template may have taken part of the message into its own frame, as with a reply's reasoning.
        if start < len(before) and "".join(text[start:end].split()) not in "".join(messages[turn]["content"].split()):
            raise _unclear(f"message {turn}")
        return start, end


def _mark(turn: int) -> str:
    return f"\ue000{turn}\ue001"


def _unclear(what: str) -> Error:
    return Error(f"its chat template does not let the text of {what} be told apart. Render it, and give the text.")


def _checked(given: list[Message]) -> list[Message]:
    if len(given) > MAX_MESSAGES:
        raise Error(f"it has {len(given):,} messages, and the limit is {MAX_MESSAGES:,}. Split it.")
    # A table gives every message the keys of all the others, as None.
    messages = [{key: value for key, value in (one or {}).items() if value not in (None, [])} for one in given]
    for turn, message in enumerate(messages):
        if not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise Error(f"message {turn} has the keys {listing(message)}. Give it a 'role' and a 'content', as text.")
        for key in (key for key, value in message.items() if isinstance(value, list | dict)):
            raise Error(f"message {turn} has a nested {key!r}, which is not read. Render the chat, and give the text.")
    return messages
