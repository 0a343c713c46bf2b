"""Reading a request's JSON, so that each field is used, known to be harmless, or refused by name."""

import json
from collections.abc import Collection, Iterator
from typing import Any, NoReturn, TypeAlias

from llm_data.chat.messages import Schema
from llm_envs.policies.protocol import Sampling
from llm_envs.serving.protocol import Cause, Refusal

Json: TypeAlias = dict[str, Any]
Event: TypeAlias = Json | str
"""A server-sent event's data. A ``type`` in it is also the event's name."""

_KINDS = {str: "a string", int: "an integer", float: "a number", bool: "true or false"}
_KINDS |= {list: "a list", dict: "an object"}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_MOST_STOPS = 16


def invalid(place: str, problem: str) -> NoReturn:
    raise Refusal(Cause.INVALID, f"'{place}' {problem}.", place)


def unsupported(place: str, value: Any, advice: str = "") -> NoReturn:
    shown = json.dumps(value)
    text = (
        f"This endpoint cannot honour '{place}', which is {shown[:80]}{'...' * (len(shown) > 80)}. {advice}"
    )
    raise Refusal(Cause.UNSUPPORTED, text.rstrip(), place)


def typed(value: Any, place: str, *kinds: type) -> Any:
    if type(value) not in kinds and not (type(value) is int and float in kinds):
        wanted = " or ".join(_KINDS[kind] for kind in kinds)
        invalid(place, f"is required, as {wanted}" if value is None else f"must be {wanted}")
    return value


def text_at(owner: Json, key: str, place: str) -> str:
    """A required string. This runs for every message, so the place is formatted only on an error."""
    text = owner.get(key)
    return text if type(text) is str else typed(text, f"{place}.{key}", str)


def objects(values: Any, place: str) -> Iterator[tuple[Json, str]]:
    """Each object of a list, with its place."""
    for index, value in enumerate(typed(values, place, list)):
        at = f"{place}[{index}]"
        yield value if type(value) is dict else typed(value, at, dict), at


class Fields:
    """An object whose fields are taken one by one. Null counts as absent."""

    def __init__(self, given: Json, ignored: Collection[str] = (), prefix: str = "") -> None:
        self._ignored, self._prefix = ignored, prefix
        self._left = {k: v for k, v in given.items() if v is not None and prefix + k not in ignored}

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        return typed(self._left.pop(name), self._prefix + name, *kinds) if name in self._left else default

    def require(self, name: str, *kinds: type) -> Any:
        return typed(self._left.pop(name, None), self._prefix + name, *kinds)

    def part(self, name: str) -> "Fields":
        return Fields(self.take(name, dict, default={}), self._ignored, f"{self._prefix}{name}.")

    def count(self, name: str) -> int | None:
        count: int | None = self.take(name, int)
        if count is not None and count < 1:
            invalid(self._prefix + name, "must be at least 1")
        return count

    def choice(self, name: str, *allowed: Any) -> Any:
        """A field of which only these values can be honoured."""
        if (value := self._left.pop(name, None)) is not None and value not in allowed:
            unsupported(self._prefix + name, value, f"It takes {' or '.join(map(json.dumps, allowed))}.")
        return value

    def finish(self, *harmless: str) -> None:
        """Refuse all that is left, but for ``harmless``: fields that do not bear on what is sampled."""
        for name, value in self._left.items():
            if name not in harmless:
                unsupported(self._prefix + name, value)


def read_sampling(fields: Fields) -> Json:
    """The client's own settings, checked."""
    given: Json = {}
    for name, kind in (("temperature", float), ("top_p", float), ("top_k", int), ("seed", int)):
        if (value := fields.take(name, kind)) is not None:
            given[name] = 0 if name == "top_k" and value == -1 else value  # vLLM spells off as -1.
            try:
                Sampling(**{} if name == "seed" else {name: given[name]})
            except ValueError as error:
                raise Refusal(Cause.INVALID, f"{error}.", name) from None
    return given


def read_stop(fields: Fields, name: str) -> list[str]:
    given = fields.take(name, str, list, default=[])
    stop = [given] if isinstance(given, str) else given
    if len(stop) > _MOST_STOPS or not all(text and isinstance(text, str) for text in stop):
        invalid(name, f"must hold at most {_MOST_STOPS} strings, and no empty one")
    return stop


def read_effort(fields: Fields, name: str) -> Json:
    """The template's variables for a reasoning effort. A template reads the one that it knows, if any."""
    if (effort := fields.choice(name, *_EFFORTS)) is None:
        return {}
    return {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}


def tool_schema(tool: Json, place: str, parameters: str) -> Schema:
    """A flat tool definition, in the nested form that templates read."""
    function = {"name": text_at(tool, "name", place)}
    if tool.get("description") is not None:
        function["description"] = typed(tool["description"], f"{place}.description", str)
    function["parameters"] = typed(tool.get(parameters) or {}, f"{place}.{parameters}", dict)
    return {"type": "function", "function": function}


def image_part(url: Any, place: str) -> Json:
    """Every image passes through here, so the endpoint never reads a file or fetches a URL."""
    if not (isinstance(url, str) and url.startswith("data:") and ";base64," in url[:128]):
        unsupported(place, url, "It reads no file and fetches no URL: send the image's own bytes, in base64.")
    return {"type": "image_url", "image_url": {"url": url}}


def joined(parts: list[str | Json]) -> str | list[Json]:
    """A message's content, from its texts and images. Text alone is a string, however it was split."""
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def arguments_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
