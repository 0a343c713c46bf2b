"""Messages and tools in the one form that the rest of the package reads: OpenAI's, with text as content."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from llm_data.extras import require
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
_TEXT_PARTS = ("text", "input_text", "output_text")
_SCALARS = frozenset({str, int, float, bool, type(None)})


def plain(value: Any) -> Any:
    """A copy made of JSON's types alone, with arrays as lists and dates and the like as their text.

    That is what ``info`` holds. And a template is foreign code, which must not be handed objects with methods
    of their own.
    """
    if type(value) in _SCALARS:
        return value
    if isinstance(value, (dict, Mapping)):  # the first is far quicker to check
        return {key if type(key) is str else str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return json.loads(json.dumps(value, default=str))  # an enum of strings or numbers becomes its value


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
    calls = [given["function_call"]] if given.get("function_call") else []  # OpenAI's older form
    calls = given.get("tool_calls") or calls
    if "content" not in given and not calls:
        raise ValueError(f"Message {index} has no 'content'; its keys are {list(given)}")
    message = {
        key: plain(value)
        for key, value in given.items()
        if value is not None and key not in (*REASONING_FIELDS, "content", "tool_calls", "function_call")
    }
    message["content"] = _text(given.get("content"), index)
    if reasoning := next((given[key] for key in REASONING_FIELDS if given.get(key)), None):
        message["reasoning_content"] = _text(reasoning, index)
    if calls:
        message["tool_calls"] = [_copy_call(call, index) for call in calls]
    return message


def _text(content: Any, index: int) -> str:
    if content is None or isinstance(content, str):
        return str(plain(content or ""))
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    raise TypeError(f"Message {index}: content must be text or a list of text parts, got {content!r:.80}")


def _is_text_part(part: Any) -> bool:
    """A part of reasoning may have a text too, which must not pass for the answer."""
    return (
        isinstance(part, Mapping)
        and isinstance(part.get("text"), str)
        and part.get("type", "text") in _TEXT_PARTS
    )


def _copy_call(call: Any, index: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise TypeError(f"Message {index}: a tool call needs a function with a name, got {call!r:.80}")
    return tool_call(plain(function["name"]), plain(function.get("arguments") or {}), plain(call.get("id")))


def tool_call(name: str, arguments: Any, call_id: Any = None) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if call_id is None else call | {"id": call_id}


def tool_schemas(tools: Sequence[Schema | Callable[..., Any]] | None) -> list[Schema] | None:
    """Schemas as they are, and functions by way of transformers' helper."""
    if not tools:
        return None
    if isinstance(tools, str | Mapping) or callable(tools):
        raise TypeError(f"tools must be a list of schemas or functions, not {tools!r:.80}")
    helper = require("transformers.utils", "transformers").get_json_schema
    return [plain(tool if isinstance(tool, Mapping) else helper(tool)) for tool in tools]
