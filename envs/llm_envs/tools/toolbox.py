"""Running a reply's tool calls. Whatever goes wrong becomes a message, from which the model can learn."""

import asyncio
import enum
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args, get_type_hints

from llm_data.chat.functions import function_schema
from llm_data.chat.images import image_part
from llm_data.chat.messages import Message, Schema, add_image, add_text, result_parts
from llm_data.chat.schemas import fits
from llm_data.extras import require
from llm_data.unicode import valid_text
from llm_envs.threads.calling import call, describe


class _BadCall(Exception):
    """The model's mistake, in words for the model."""


class Toolbox:
    """Functions with type hints and Google-style docstrings, sync or async.

    A result may be or hold images, as PIL images or the bytes of image files. Audio, video or an unreadable
    image is not the model's mistake, so it raises.

    Args:
        functions: the tools, known to the model by their names.
        timeout: the most seconds for one call. An async tool is then cancelled; a sync one cannot be, and is
            left to finish in its thread.
        max_chars: results have their text cut to this length, and say so.
    """

    schemas: list[Schema]
    """The tools' JSON schemas, to show the model."""

    def __init__(
        self, functions: Sequence[Callable[..., Any]], *, timeout: float = 30.0, max_chars: int = 16_000
    ) -> None:
        if not timeout > 0 or max_chars < 1:
            raise ValueError(f"timeout and max_chars must be positive, got {timeout} and {max_chars}")
        self.schemas = [_schema(function) for function in functions]
        self._timeout, self._max_chars = timeout, max_chars
        self._tools: dict[str, tuple[Callable[..., Any], Schema, dict[str, Any]]] = {}
        for function, schema in zip(functions, self.schemas, strict=True):
            name = schema["function"]["name"]
            if name in self._tools:
                raise ValueError(f"Two tools are named {name!r}")
            enums = {
                key: found for key, hint in get_type_hints(function).items() if (found := _members(hint))
            }
            self._tools[name] = function, schema["function"]["parameters"], enums

    async def run(self, calls: Sequence[Mapping[str, Any]]) -> list[Message]:
        """Run ``calls``, a reply's ``tool_calls``, at once. Gives a tool message for each, in order."""
        if len(calls) == 1:
            return [await self._answer(calls[0])]
        return await asyncio.gather(*map(self._answer, calls))

    async def _answer(self, tool_call: Mapping[str, Any]) -> Message:
        name, arguments = tool_call["function"]["name"], tool_call["function"]["arguments"]
        deadline = asyncio.timeout(self._timeout)
        try:
            function, arguments = self._checked(name, arguments)
            async with deadline:
                result = await call(function, **arguments)
        except _BadCall as error:
            result = f"Error: {error}"
        except Exception as error:
            late = f"{name} did not finish in {self._timeout:g} seconds."
            result = f"Error: {late if deadline.expired() else describe(error)}"
        message, room = {"role": "tool", "name": name, "content": ""}, self._max_chars
        for part in [str(result)] if type(result) is int else result_parts(result):
            if isinstance(part, str):
                add_text(message, valid_text(part[: max(room, 0)]))
                room -= len(part)
            else:
                add_image(message, await call(image_part, part))
        if room < 0:
            add_text(message, f"\n[{-room} more characters were cut]")
        return message | ({"tool_call_id": tool_call["id"]} if "id" in tool_call else {})

    def _checked(self, name: str, arguments: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
        if not isinstance(arguments, dict) and (not name or name in self._tools):
            raise _BadCall(f"the call is cut off or malformed, so it was not run: {arguments!s:.200}")
        if name not in self._tools:
            raise _BadCall(f"there is no tool named {name!r}. The tools are: {', '.join(self._tools)}.")
        function, parameters, enums = self._tools[name]
        properties = parameters["properties"]
        if unknown := [key for key in arguments if key not in properties]:
            raise _BadCall(f"{name} has no argument {unknown[0]!r}. It takes: {', '.join(properties)}.")
        if missing := [key for key in parameters.get("required", ()) if key not in arguments]:
            raise _BadCall(f"{name} needs the argument {missing[0]!r}.")
        for key, value in arguments.items():
            if not fits(value, properties[key]):
                expected = {word: rule for word, rule in properties[key].items() if word != "description"}
                raise _BadCall(f"{key!r} must fit {json.dumps(expected)}, but is {json.dumps(value):.200}.")
        if enums:
            arguments = {key: _as_members(value, enums.get(key, {})) for key, value in arguments.items()}
        return function, arguments


def _members(hint: Any) -> dict[Any, enum.Enum]:
    """The members of each ``Enum`` in a type hint, by value."""
    if isinstance(hint, enum.EnumType):
        members: list[enum.Enum] = list(hint)
        return {member.value: member for member in members}
    return {value: member for part in get_args(hint) for value, member in _members(part).items()}


def _as_members(value: Any, members: dict[Any, enum.Enum]) -> Any:
    """The model writes an ``Enum``'s value, and the function expects its member."""
    if isinstance(value, dict):
        return {key: _as_members(item, members) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_members(item, members) for item in value]
    return members.get(value, value)


def _schema(function: Callable[..., Any]) -> Schema:
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        raise TypeError(f"A tool is a function or a method, not {function!r:.80}")
    helpers = require("transformers.utils.chat_template_utils", "transformers")
    try:
        return function_schema(function)
    except (helpers.DocstringParsingException, helpers.TypeHintParsingException) as error:
        raise ValueError(
            f"The tool {function.__name__} needs type hints, and a docstring with an 'Args:' section: {error}"
        ) from None
