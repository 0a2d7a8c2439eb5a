"""A tokenizer's chat template, and the forms in which it takes text parts and tool calls.

Given another form, a template may fail, or quietly write Python's spelling of a list, or quote JSON twice. So each form
is first tried on a small chat of our own.
"""

import json
from functools import cached_property
from typing import Any

import jinja2

from actdb._util.errors import Error, first_line, notify
from actdb._util.spelling import option
from actdb.ingest.prompts.chats.layouts import Message, parsed
from actdb.ingest.tokenizing import BadPrompt

Tools = list[dict[str, Any]] | None
_QUESTION: Message = {"role": "user", "content": "Which?"}
_ARGUMENTS = {"place": "Zanzibar"}
_SCHEMA = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": _SCHEMA}}]
_CALL_ID = "call00001"  # some templates insist on nine letters and digits


class ChatTemplate:
    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        self.source = str(variables.get("chat_template") or tokenizer.chat_template or "")
        if not self.source:
            raise Error(
                f"The tokenizer has no chat template. Use an instruction-tuned model, give {option('tokenizer')} one "
                f"that has a template, or use {option('template')} to lay out the text yourself."
            )
        self._tokenizer, self._variables = tokenizer, variables
        self._parts_taken: dict[str, bool] = {}  # by role
        for name in variables:
            if name != "chat_template" and name not in self.source:
                notify(f"The chat template has no variable {name!r}, so that changes nothing.")
        self.reads_clock = "strftime_now" in self.source
        if self.reads_clock and variables:
            # A variable may fix the date. Then the template works with a clock that cannot be called.
            self.reads_clock = not self._try([_QUESTION], strftime_now="")
        if self.reads_clock:
            notify("This chat template may write today's date into each prompt. Such a run cannot resume tomorrow.")

    def apply(self, chats: list[Message] | list[list[Message]], end: str, tools: Tools = None, **more: Any) -> Any:
        flags = {"add_generation_prompt": end == "reply", "continue_final_message": end == "continue"}
        try:
            return self._tokenizer.apply_chat_template(
                chats, tools=tools, tokenize=False, **flags, **self._variables, **more
            )
        except (jinja2.TemplateError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise BadPrompt(f"the chat template refuses it ({first_line(error)}). Change its messages.") from None

    def fitted(self, message: Message) -> Message:
        """The message as it is if the template takes that, and otherwise in the form that it does take."""
        fitted = dict(message)
        if isinstance(message.get("content"), list) and not self._takes_parts(message["role"]):
            fitted["content"] = "".join(part["text"] for part in message["content"])
        if "content" not in message and (self._needs_content or "tool_calls" not in message):
            fitted["content"] = ""
        if "tool_calls" in message:
            fitted["tool_calls"] = [self._fitted_call(call) for call in message["tool_calls"]]
        return fitted

    def _fitted_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str) and self._takes_objects and not self._takes_json:
            arguments = parsed(
                arguments.strip() or "{}", "this template needs a call's arguments as an object. One has"
            )
        elif isinstance(arguments, dict) and self._takes_json and not self._takes_objects:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _try(self, messages: list[Message], tools: Tools = None, **more: Any) -> str:
        try:
            return str(self.apply(messages, "closed", tools, **more))
        except BadPrompt:
            return ""

    def _takes_parts(self, role: str) -> bool:
        if role not in self._parts_taken:
            message: Message = {
                "role": role,
                "content": [{"type": "text", "text": word} for word in ("Aardvark", "Zebra")],
            }
            if role == "tool":
                arguments = _ARGUMENTS if self._takes_objects else json.dumps(_ARGUMENTS)
                result = message | {"name": "find", "tool_call_id": _CALL_ID}
                text = self._try([_QUESTION, _calling(arguments, content=""), result], _TOOLS)
            else:
                text = self._try({"user": [message], "assistant": [_QUESTION, message]}.get(role, [message, _QUESTION]))
            shows_list = "'Zebra'" in text or '"Zebra"' in text
            self._parts_taken[role] = "Aardvark" in text and "Zebra" in text and not shows_list
        return self._parts_taken[role]

    def _call_texts(self, arguments: Any) -> list[str]:
        """A call in a message with no content, and in one whose content is empty."""
        return [self._try([_QUESTION, _calling(arguments, **content)], _TOOLS) for content in ({}, {"content": ""})]

    @cached_property
    def _takes_objects(self) -> bool:
        return any("Zanzibar" in text and str(_ARGUMENTS) not in text for text in self._call_texts(_ARGUMENTS))

    @cached_property
    def _takes_json(self) -> bool:
        spelt = json.dumps(_ARGUMENTS)
        # A template that spells arguments in a way of its own may pass a string through, inside its own brackets.
        has_own_spelling = self._takes_objects and spelt not in "".join(self._call_texts(_ARGUMENTS))
        return spelt in "".join(self._call_texts(spelt)) and not has_own_spelling

    @cached_property
    def _needs_content(self) -> bool:
        """Whether a message that only calls a tool must still have a content."""
        return "Zanzibar" not in self._call_texts(_ARGUMENTS if self._takes_objects else json.dumps(_ARGUMENTS))[0]


def _calling(arguments: Any, **content: str) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "find", "arguments": arguments}}
    return {"role": "assistant", **content, "tool_calls": [call]}
