"""A Python function's JSON schema, as a tool."""

import enum
import functools
import inspect
import operator
import typing
from collections.abc import Callable
from types import UnionType
from typing import Any

from llm_data.extras import require


def function_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """transformers' schema, from hints that every release reads rightly."""

    @functools.wraps(function)
    def stand_in() -> None: ...

    stand_in.__doc__ = inspect.getdoc(function)
    stand_in.__annotations__ = {
        name: hint if name == "return" else _spelled_out(hint)
        for name, hint in typing.get_type_hints(function).items()
    }
    schema: dict[str, Any] = require("transformers.utils", "transformers").get_json_schema(stand_in)
    return schema


def _spelled_out(hint: Any) -> Any:
    """transformers 5.17 calls an ``Enum`` or a bare ``list`` an object, so that no right call would fit."""
    if isinstance(hint, enum.EnumType):
        members: list[enum.Enum] = list(hint)
        return operator.getitem(typing.cast(Any, typing.Literal), tuple(member.value for member in members))
    if hint in (list, tuple):
        return typing.List  # noqa: UP006
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if arguments and origin in (typing.Union, UnionType, list, tuple, dict):
        generic: Any = typing.Union if origin is UnionType else origin
        return generic[tuple(map(_spelled_out, arguments))]
    return hint
