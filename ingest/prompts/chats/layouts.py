"""Chats and tools as OpenAI, Anthropic and ShareGPT lay them out, brought into the layout of chat templates.

That is OpenAI's: a message has a `role`, and any of `content`, `reasoning_content` and `tool_calls`.
"""

import json
from collections.abc import Iterator
from typing import Any

from actdb._util.errors import listing
from actdb.ingest.tokenizing import BadPrompt

MAX_MESSAGES = 2_000
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
Message = dict[str, Any]
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
_SHAREGPT_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}  # in any letter case
_ITEM_TYPES = ("function_call", "function_call_output", "reasoning")  # of OpenAI's Responses API
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_LONE_CALL = "\0lone call"  # marks a message that was an entry for a call alone
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "video", "videos")


def messages_of(given: list[Any]) -> list[Message]:
    if len(given) > MAX_MESSAGES:
        raise BadPrompt(f"it has {len(given):,} messages, and the limit is {MAX_MESSAGES:,}. Split it.")
    if all(map(_is_bare, given)):
        return given
    messages: list[Message] = []
    for number, one in enumerate(given):
        try:
            _add(messages, _without_blanks(one))
        except BadPrompt as error:
            raise BadPrompt(f"message {number} {error}") from None
    return messages


def reply_of(given: Any) -> list[Any]:
    """The entries that a reply adds to a chat. It is a message, a list of them, or a content: text or its parts."""
    entries = given if isinstance(given, list) else [given]
    if any(
        isinstance(one, dict) and (one.keys() & {"role", "from"} or one.get("type") in _ITEM_TYPES) for one in entries
    ):
        return entries
    return [{"role": "assistant", "content": given}]


def tools_of(given: Any) -> list[dict[str, Any]] | None:
    """Tool definitions, from a list of them or from its JSON. None if there are none."""
    tools = parsed(given, "its tools are") if isinstance(given, str) and given.strip() else given
    if isinstance(tools, dict):
        tools = [tools]
    if not tools or isinstance(tools, str):
        return None
    if not isinstance(tools, list):
        raise BadPrompt(f"its tools are {given!r:.60}. Give a list of their definitions.")
    return [_tool(parsed(tool, "a tool is") if isinstance(tool, str) else tool) for tool in tools]


def parsed(text: str, what: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # an escape may spell half a character, which no tokenizer takes
    except (ValueError, RecursionError):
        raise BadPrompt(f"{what} {text!r:.60}, which is not JSON. Mend it.") from None
    return value


def _tool(tool: Any) -> dict[str, Any]:
    if not isinstance(tool, dict):
        raise BadPrompt(f"a tool is {tool!r:.60}. Give its definition, with a name and parameters.")
    if "function" in tool or "name" not in tool:
        return tool
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in tool.items()
        if key not in ("type", "cache_control")
    }
    return {"type": "function", "function": function}


def _is_bare(message: Any) -> bool:
    """Whether it has a role and a content, both text, and nothing else."""
    if not isinstance(message, dict) or len(message) != 2:
        return False
    return isinstance(message.get("role"), str) and isinstance(message.get("content"), str)


def _without_blanks(given: Any) -> dict[str, Any]:
    """A table gives every message the keys of all the others, as None."""
    if not isinstance(given, dict | None):
        raise BadPrompt(f"holds {given!r:.60}. Give an object there, such as {{'role': 'user', 'content': 'Hi'}}.")
    return {key: value for key, value in (given or {}).items() if value not in (None, [])}


def _add(messages: list[Message], given: Message) -> None:
    """Append what one entry of a chat stands for."""
    if "role" not in given and "from" in given and "value" in given:
        given = _from_sharegpt(given)
    elif "role" not in given and given.get("type") in _ITEM_TYPES:
        given = _from_item(given)
    # OpenAI's older layout has one function_call, and gives its result the role "function".
    one_call, calls = given.pop("function_call", None), given.pop("tool_calls", None)
    calls = calls or one_call
    if calls and isinstance(calls, str):
        calls = parsed(calls, "has the calls")
    if calls:
        given["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if "reasoning_content" in given:
        given["reasoning_content"] = _joined(given["reasoning_content"])
    if given.get("role") == "function" and messages and "tool_calls" in messages[-1]:
        given["role"] = "tool"
    if "refusal" in given:
        given.setdefault("content", given["refusal"])
    media = next((key for key in _MEDIA_KEYS if given.get(key)), None)
    if media:
        raise _not_text(media)
    if not isinstance(given.get("role"), str) or not given.keys() & {"content", "tool_calls", *REASONING_KEYS}:
        raise BadPrompt(f"has the keys {listing(given)}. Give it a 'role' and a 'content', as text.")

    content = given.get("content", "")
    if given["role"] == "tool" and not isinstance(content, str) and not _are_parts(content):
        given["content"] = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        results = _take_parts(given, messages)
        messages += results
        if results and "content" not in given:
            return
    elif not isinstance(content, str):
        raise BadPrompt(f"has the content {content!r:.60}. Give text, or a list of text parts.")
    if "tool_calls" in given:
        given["tool_calls"] = list(map(_call, given["tool_calls"]))
    reasoning = next((given[key] for key in REASONING_KEYS if isinstance(given.get(key), str)), None)
    if reasoning is not None:
        given |= {"reasoning_content": reasoning, "thinking": reasoning}  # templates read one name or the other
    _append(messages, given)


def _append(messages: list[Message], message: Message) -> None:
    """Reasoning and calls that were entries of their own join the assistant's message that they belong to."""
    is_call = message.pop(_LONE_CALL, False)
    last = messages[-1] if messages else {}
    only_reasoned = "reasoning_content" in last and not last.keys() & {"content", "tool_calls"}
    if last.get("role") == message["role"] == "assistant" and (is_call or only_reasoned):
        calls = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
        if "reasoning_content" not in message:
            last |= message | ({"tool_calls": calls} if calls else {})
            return
    messages.append(message)


def _from_sharegpt(given: Message) -> Message:
    speaker, value = given.pop("from"), given.pop("value")
    if speaker == "function_call":
        return {"role": "assistant", "tool_calls": value, _LONE_CALL: True}
    return {"role": _SHAREGPT_ROLES.get(str(speaker).lower(), speaker), "content": value, **given}


def _from_item(item: Message) -> Message:
    """An item of OpenAI's Responses API that is no message."""
    if item["type"] == "function_call":
        return {"role": "assistant", "tool_calls": [item | {"id": item.get("call_id")}], _LONE_CALL: True}
    if item["type"] == "function_call_output":
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output", "")}
    return {"role": "assistant", "reasoning_content": _joined(item.get("content") or item.get("summary", ""))}


def _are_parts(content: Any) -> bool:
    """A tool's result may be a list of parts, or else any JSON of its own."""
    kinds = (*_TEXT_PARTS, *_MEDIA_KEYS, "input_image", "document")
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _take_parts(message: Message, earlier: list[Message]) -> list[Message]:
    """Leave only text parts in a message's content. Reasoning and calls go to its other keys; results are returned."""
    texts, results = [], []
    for given in message.pop("content"):
        part = {"text": given} if isinstance(given, str) else _without_blanks(given)
        kind = part.get("type")
        if kind == "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + _joined(part.get("thinking", ""))
        elif kind == "tool_use":
            call: dict[str, Any] = {"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input", {})}
            message["tool_calls"] = [*message.get("tool_calls", ()), call]
        elif kind == "tool_result":
            results.append(_result(part, earlier))
        elif kind != "redacted_thinking":  # that is encrypted, so no other model could read it
            texts.append({"type": "text", "text": _text_of(part)})
    if texts:
        message["content"] = texts
    return results


def _result(part: dict[str, Any], earlier: list[Message]) -> Message:
    call_id = part.get("tool_use_id")
    calls: Iterator[Message] = (call for message in reversed(earlier) for call in message.get("tool_calls", ()))
    name = next((call["function"]["name"] for call in calls if call.get("id") == call_id), None)
    result = {"role": "tool", "tool_call_id": call_id, "name": name, "content": _joined(part.get("content", ""))}
    return _without_blanks(result)


def _joined(content: Any) -> str:
    """Text, from text or from a list of text parts."""
    parts = content if isinstance(content, list) else [content]
    return "".join(part if isinstance(part, str) else _text_of(_without_blanks(part)) for part in parts)


def _text_of(part: dict[str, Any]) -> str:
    kind = part.get("type", "text" if "text" in part else next(iter(part), "nothing"))
    if kind not in (*_TEXT_PARTS, "refusal"):
        raise _not_text(kind)
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        raise BadPrompt(f"has a text part with the keys {listing(part)}. Give it a 'text'.")
    return text


def _not_text(kind: object) -> BadPrompt:
    return BadPrompt(f"holds {kind!r:.40}, and actdb reads only text: no images, sound or files. Remove that part.")


def _call(given: Any) -> dict[str, Any]:
    call = _without_blanks(given)
    function = _without_blanks(call.get("function", call))
    arguments = function.get("arguments", function.get("parameters", {}))
    if not isinstance(function.get("name"), str) or not isinstance(arguments, str | dict):
        raise BadPrompt(f"has the tool call {given!r:.60}. Give it a 'name', and 'arguments' as an object or as JSON.")
    if "function" in call:
        return call | {"function": function | {"arguments": arguments}}
    own = {"name": function["name"], "arguments": arguments}
    return _without_blanks({"id": call.get("id"), "type": "function", "function": own})
