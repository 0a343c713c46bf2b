"""From the text of a reply to a message with tool calls."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llm_data.chat.calls import decode_arguments, read_argument, read_bare, read_marked
from llm_data.chat.messages import Message, Schema, copy_messages, tool_call, tool_schemas
from llm_data.chat.schemas import fits, parameters_of

Parser: TypeAlias = Callable[[str, Sequence[Schema]], Message]
"""Takes the text of a reply, without its stop token, and the tools' schemas. Gives an assistant message."""

_CHANNEL = re.compile(r"(.*?)<\|message\|>(.*?)(?:<\|end\|>|\Z)", re.S)
_HAS_CHANNELS = re.compile(r"\s*(?:to=\S+?\s*)?<\|channel\|>")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")


def parse_reply(text: str, tools: Sequence[Schema | Callable[..., Any]] | None = None) -> Message:
    """Read the tool calls in a reply, in any of the common JSON, XML and Python forms.

    The message's content is the text without the calls. A reasoning block stays in it, and a call drafted
    inside one is left as text. A call that cannot be read has the raw text as its ``arguments``, not a dict.

    Args:
        text: the reply, without its stop token.
        tools: JSON schemas, or typed functions with docstrings. In XML, only they tell "7" from 7.
    """
    if isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
        return read_reply(text, tools)  # They are only read, and copying them would add a fifth to the time.
    return read_reply(text, tool_schemas(tools) or ())


def read_reply(text: str, tools: Sequence[Schema]) -> Message:
    """``parse_reply``, for tools that are schemas already."""
    if "<" not in text and "[" not in text and "{" not in text:  # every form of call has one
        return {"role": "assistant", "content": text}
    if has_channels(text):
        return _read_channels(text)
    content, calls = read_marked(text, tools)
    if not calls:
        content, calls = read_bare(text, tools)
    if not calls:
        return {"role": "assistant", "content": text}
    return {"role": "assistant", "content": content.rstrip(), "tool_calls": calls}


def has_channels(text: str) -> bool:
    return _HAS_CHANNELS.match(text) is not None


def parser_for(tokenizer: Any) -> Parser | None:
    """The tokenizer's own response parser, if it has one."""
    if not getattr(tokenizer, "response_template", None):
        return None

    def parse(text: str, tools: Sequence[Schema]) -> Message:
        try:
            parsed = tokenizer.parse_response(text, prefix="", tools=list(tools) or None)
            message = copy_messages([{"role": "assistant", "content": "", **parsed}])[0]
        except (ValueError, TypeError, KeyError):
            # It raises on a malformed call, which the model has to be told about.
            return read_reply(text, tools)
        for call in message.get("tool_calls", ()):
            _retype(call["function"]["arguments"], parameters_of(call["function"]["name"], tools) or {})
        return message

    return parse


def _retype(arguments: Any, parameters: Schema) -> None:
    """Correct types in place. The tokenizer's parser does not read $ref, allOf, enum or const."""
    for key, value in arguments.items() if isinstance(arguments, dict) else ():
        if isinstance(value, str | int) and not fits({key: value}, parameters):
            text = value if isinstance(value, str) else json.dumps(value)
            arguments[key] = read_argument(parameters, key, text)


def _read_channels(text: str) -> Message:
    """A reply in parts, each with a header that names its channel and perhaps a recipient."""
    reasoning: list[str] = []
    content: list[str] = []
    calls = []
    for part in _CHANNEL.finditer(text if "<|message|>" in text else ""):
        header, body = part.groups()
        if recipient := _RECIPIENT.search(header):
            calls.append(tool_call(recipient[1], decode_arguments(body)))
        else:
            (content if "<|channel|>final" in header else reasoning).append(body)
    message = {"role": "assistant", "content": "".join(content)}
    fields = {"reasoning_content": "\n".join(reasoning), "tool_calls": calls}
    return message | {key: value for key, value in fields.items() if value}
