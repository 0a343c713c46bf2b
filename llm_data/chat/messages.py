"""Messages in the one form that the rest of the package reads: OpenAI's, with text as content."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from llm_data.record.fields import Role

Message: TypeAlias = dict[str, Any]
Schema: TypeAlias = dict[str, Any]

ROLES = {
    "system": Role.SYSTEM,
    "developer": Role.SYSTEM,
    "user": Role.USER,
    "assistant": Role.ASSISTANT,
    "tool": Role.TOOL,
    "function": Role.TOOL,
    "ipython": Role.TOOL,
}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ENCODER = json.JSONEncoder(skipkeys=True, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))


def plain(value: Any) -> Any:
    """A copy made of JSON's types alone, with arrays as lists and any other object as its text.

    A template is foreign code, and must not be handed objects with methods of their own.
    """
    return value if type(value) is str else json.loads(_ENCODER.encode(value))


def clone(message: Message) -> Message:
    """A copy of a message that has been checked already."""
    return {key: plain(value) for key, value in message.items()}


def copy_messages(messages: Iterable[Mapping[str, Any]]) -> list[Message]:
    """Checked copies. Content becomes a string, reasoning is ``reasoning_content``, and empty fields go."""
    if type(messages) is not list and (
        isinstance(messages, str | Mapping) or not isinstance(messages, Iterable)
    ):
        raise TypeError(f"Expected a list of messages, got a {type(messages).__name__}: {messages!r:.80}")
    return [_copy_message(message, index) for index, message in enumerate(messages)]


def _copy_message(given: Mapping[str, Any], index: int) -> Message:
    if (
        type(given) is dict
        and len(given) == 2
        and type(given.get("role")) is type(given.get("content")) is str
    ):
        return dict(given)  # nearly every message, at every turn
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise TypeError(f"Message {index} must be a dict with a 'role' and 'content', got {given!r:.80}")
    if "content" not in given and not given.get("tool_calls"):
        raise ValueError(f"Message {index} has no 'content'; its keys are {list(given)}")
    message = {
        key: plain(value)
        for key, value in given.items()
        if value is not None and key not in (*REASONING_FIELDS, "content", "tool_calls")
    }
    message["content"] = _text(given.get("content"), index)
    if reasoning := next((given[key] for key in REASONING_FIELDS if given.get(key)), None):
        message["reasoning_content"] = _text(reasoning, index)
    if given.get("tool_calls"):
        message["tool_calls"] = [_copy_call(call, index) for call in given["tool_calls"]]
    return message


def _text(content: Any, index: int) -> str:
    if content is None or isinstance(content, str):
        return str(plain(content or ""))
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise TypeError(f"Message {index}: content must be text or a list of text parts, got {content!r:.80}")


def _copy_call(call: Any, index: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise TypeError(f"Message {index}: a tool call needs a function with a name, got {call!r:.80}")
    copied = tool_call(function["name"], function.get("arguments") or {})
    return dict(plain(copied | ({"id": call["id"]} if call.get("id") is not None else {})))


def tool_call(name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
