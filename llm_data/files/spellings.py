"""Messages as data sets spell them, brought to the one form that chat templates take.

That form is OpenAI's, with two choices made: ``content`` is always a string, and a tool call's
``arguments`` are an object wherever they hold valid JSON.
"""

import ast
import json
import re
import reprlib
from typing import Any

from llm_data.chat.messages import Message, tool_call

_SPEAKERS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter", "customer"),
    "assistant": ("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "chatbot", "model", "ai", "agent"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
_CALLERS = ("function_call", "tool_call")
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_ROLES |= dict.fromkeys(_CALLERS, "assistant")
_CONTENT_KEYS = ("content", "value", "text")
_BODY_KEYS = {"tool_calls", "function_call", *_CONTENT_KEYS}
_CONSUMED_KEYS = {"role", "from", *_BODY_KEYS}
# `datasets` holds a list as a NumPy array, which prints with no commas between its objects.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")|\}\s+\{""")


def is_message(value: Any) -> bool:
    """Whether ``value`` is a message, as opposed to a record or data that has a 'role' or a 'from'."""
    if not isinstance(value, dict):
        return False
    if "role" in value and "content" in value:
        return True
    return _speaker(value) in _ROLES and not _BODY_KEYS.isdisjoint(value)


def _speaker(raw: dict[str, Any]) -> str:
    return str(raw.get("role") or raw.get("from")).strip().lower()


def decoded(value: Any) -> Any:
    """The object or list that a string holds as JSON, even if encoded twice; otherwise ``value``."""
    inner = value
    while isinstance(inner, str):
        try:
            inner = json.loads(inner)
        except ValueError:
            return value
    return inner if isinstance(inner, dict | list) else value


def structured(value: Any) -> Any:
    """Like ``decoded``, and reads Python's notation too, which is how pandas writes lists to CSV."""
    value = decoded(value)
    if isinstance(value, str) and value.startswith(("[{'", "{'", "[['")):
        try:
            return ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match[1] or "}, {", value))
        except (ValueError, SyntaxError, TypeError):
            return value
    return value


def as_text(value: Any) -> str:
    """A string as it is, and a number or a boolean as JSON spells it."""
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise ValueError(f"expected text, found {reprlib.repr(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text has half of a surrogate pair at character {error.start + 1}") from None
    return value


def read_messages(value: Any) -> list[Message]:
    """Normalise one message or a list of them."""
    value = structured(value)
    if not isinstance(value, list | dict):
        raise ValueError(f"expected a list of messages or its JSON, found {reprlib.repr(value)}")
    messages = []
    for number, raw in enumerate(value if isinstance(value, list) else [value], 1):
        try:
            messages += _read_message(decoded(raw))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    return messages


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Tool schemas, each wrapped as ``{"type": "function", "function": ...}``."""
    value = structured(value) or []
    tools = [decoded(tool) for tool in (value if isinstance(value, list) else [value])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"expected a list of tool schemas or its JSON, found {reprlib.repr(value)}")
    return [_wrap_tool(tool) for tool in tools]


def _wrap_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "name" not in tool or "function" in tool:
        return tool
    schema = {"parameters" if key == "input_schema" else key: v for key, v in tool.items() if key != "type"}
    return {"type": "function", "function": schema}


def _read_message(raw: Any) -> list[Message]:
    """One message, preceded by any tool results that it carries as parts of its content."""
    if not isinstance(raw, dict) or not ("role" in raw or "from" in raw):
        raise ValueError(f"expected an object with a 'role' or a 'from', found {reprlib.repr(raw)}")
    speaker = _speaker(raw)
    if speaker not in _ROLES:
        raise ValueError(f"unknown role {speaker!r}; the roles are {', '.join(_SPEAKERS)}")
    calls = _read_calls(raw.get("tool_calls") or raw.get("function_call") or [])
    rest = {key: value for key, value in raw.items() if key not in _CONSUMED_KEYS and value is not None}
    if not calls and not any(key in raw for key in (*_CONTENT_KEYS, "reasoning_content")):
        raise ValueError(f"it has no 'content' or 'value', only {list(raw)}")
    content = next((raw[key] for key in _CONTENT_KEYS if raw.get(key) is not None), "")
    message = {"role": _ROLES[speaker], "content": "", **rest}
    results: list[Message] = []
    if speaker in _CALLERS:
        calls += _read_calls(content)
    elif message["role"] == "tool" and not isinstance(content, str) and not _are_parts(content):
        message["content"] = as_text(json.dumps(content, ensure_ascii=False))
    else:
        for part in content if isinstance(content, list) else [content]:
            results += _add_part(message, part)
    if calls:
        message["tool_calls"] = calls + message.get("tool_calls", [])
    return results if results and not message["content"] else [*results, message]


def _are_parts(content: Any) -> bool:
    """Whether a tool's result is a list of text parts, as opposed to data that the tool returned."""
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.get("type") == "text" for part in content)
    )


def _add_part(message: Message, part: Any) -> list[Message]:
    """Fold a part of typed content into ``message``. A tool result is returned: it is a turn of its own."""
    if not isinstance(part, dict):
        part = {"text": part}
    body = next(
        (part[key] for key in (*_CONTENT_KEYS, "thinking", "refusal") if part.get(key) is not None), None
    )
    match str(part.get("type", "text")).strip().lower():
        case "text" | "input_text" | "output_text" | "refusal":
            message["content"] += as_text(part if body is None else body)
        case "reasoning" | "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + as_text(body)
        case "tool_call" | "tool_use":
            message.setdefault("tool_calls", []).extend(_read_calls(part if body is None else body))
        case "tool_result":
            return _read_message({"role": "tool", "content": body, "tool_call_id": part.get("tool_use_id")})
        case kind:
            raise ValueError(f"it has content of type {kind!r}; only text, reasoning and tool use are read")
    return []


def _read_calls(value: Any) -> list[dict[str, Any]]:
    value = decoded(value)
    return [_read_call(decoded(call)) for call in (value if isinstance(value, list) else [value])]


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"expected a tool call with a 'name', found {reprlib.repr(call)}")
    arguments: Any = next(
        (function[key] for key in ("arguments", "input", "parameters") if function.get(key)), {}
    )
    # Arguments that are not JSON stay as the model wrote them: a failed call is part of the record.
    return tool_call(function["name"], decoded(arguments), call.get("id"))
