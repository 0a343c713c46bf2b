"""Messages and tools in the one form that the rest of the package reads, from any common spelling.

That form is OpenAI's, with these choices made: ``content`` is a string unless it has an image, reasoning is
``reasoning_content``, a call's ``arguments`` are an object wherever they hold valid JSON, and ``"weight": 0``
means "do not train".
"""

import json
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, TypeAlias

from llm_data.chat.functions import function_schema
from llm_data.chat.images import IMAGE_TYPES, image_part, image_urls, is_image, is_image_part
from llm_data.record.fields import Role
from llm_data.unicode import valid_text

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

_CALLERS = ("function_call", "tool_call")
_ROLE_NAMES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter", "customer"),
    "assistant": ("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "chatbot", "model", "ai", "agent"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_ROLE_OF |= dict.fromkeys(_CALLERS, "assistant")
# Some templates have a role of their own under these names.
_TEMPLATE_ROLES = ("observation", "function", "ipython")
_CONTENT_KEYS = ("content", "value", "text")
_PLAIN_KEYS = ("role", "content", "name", "tool_call_id")
_BODY_KEYS = frozenset({"tool_calls", "function_call", *_CONTENT_KEYS})
_READ_KEYS = _BODY_KEYS | {"role", "from", "images", *REASONING_FIELDS}
# Trainers' switches on a message or a part of one. A false value turns its loss off, but for "masked".
_LOSS_KEYS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
_TRAIN_KEYS = frozenset({*_LOSS_KEYS, "train", "training", "trainable", "masked"})
_SPAN_KEYS = ("train_detail", "training_detail")
_MEDIA_TYPES = ("audio", "input_audio", "audio_url", "video", "video_url")
_IMAGE_MARK = "7kximagehere3qd"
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
        return (
            f"<image of {len(value)} bytes>" if is_image(value) else value.decode(errors="backslashreplace")
        )
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return json.loads(json.dumps(value, default=str))  # an enum of strings or numbers becomes its value


def clone(message: Message) -> Message:
    """A copy of a message that has been checked already."""
    return {key: value if type(value) is str else plain(value) for key, value in message.items()}


def text_of(message: Mapping[str, Any]) -> str:
    """The text of a message, without its images."""
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def add_text(message: Message, text: str) -> None:
    """Add text at the end of a message's content."""
    content = message["content"]
    if isinstance(content, str):
        message["content"] += text
    elif content[-1]["type"] == "text":
        content[-1]["text"] += text
    elif text:
        content.append({"type": "text", "text": text})


def add_image(message: Message, part: dict[str, Any]) -> None:
    if isinstance(content := message["content"], str):
        message["content"] = [{"type": "text", "text": content}] if content else []
    message["content"].append(part)


def decoded(value: Any) -> Any:
    """The object or list that a string holds as JSON, even if encoded twice; otherwise ``value``."""
    inner = value
    while isinstance(inner, str):
        try:
            inner = json.loads(inner)
        except ValueError:
            return value
    return inner if isinstance(inner, (dict, list)) else value


def as_text(value: Any) -> str:
    """A string as it is, and a number or a boolean as JSON spells it."""
    if type(value) is str:
        return valid_text(value)
    if isinstance(value, (str, int, float)):
        return as_text(plain(value)) if isinstance(value, str) else json.dumps(value)
    raise TypeError(f"content must be text or a list of typed parts, found {reprlib.repr(value)}")


def is_message(value: Any) -> bool:
    """Whether ``value`` is a message, as opposed to a record or data that has a 'role' or a 'from'."""
    if not isinstance(value, dict):
        return False
    if "role" in value and "content" in value:
        return True
    return not _BODY_KEYS.isdisjoint(value) and _role_name(value) in _ROLE_OF


def copy_messages(messages: Iterable[Mapping[str, Any]], *, from_record: bool = False) -> list[Message]:
    """Checked copies, in the one form.

    A program's own messages may have any role that its template knows. In a record of a data set, an unknown
    role is a mistake and is refused, and errors count messages from 1, as they count lines. There an image
    part may also be empty, for the record's column of images to fill.
    """
    if type(messages) is not list and (
        isinstance(messages, str | Mapping) or not isinstance(messages, Iterable)
    ):
        raise TypeError(f"Expected a list of messages, got a {type(messages).__name__}: {messages!r:.80}")
    copies: list[Message] = []
    for index, given in enumerate(messages):
        if (  # nearly every message, at every turn
            type(given) is dict
            and type(role := given.get("role")) is type(text := given.get("content")) is str
            and role in _ROLE_NAMES
            and (len(given) == 2 or all(key in _PLAIN_KEYS and type(v) is str for key, v in given.items()))
        ):
            copies.append(given.copy() if text.isascii() else given | {"content": valid_text(text)})
            continue
        place = f"message {index + 1}" if from_record else f"Message {index}"
        if not isinstance(given, Mapping) or not isinstance(given.get("role") or given.get("from"), str):
            raise TypeError(f"{place} must be a dict with a 'role' and 'content', got {given!r:.80}")
        try:
            _append(copies, given, from_record)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{place}: {error}") from None
    return copies


def _role_name(given: Mapping[str, Any]) -> str:
    return str(plain(given.get("role") or given.get("from"))).strip().lower()


def _append(copies: list[Message], given: Mapping[str, Any], from_record: bool) -> None:
    """Add one message, after any tool results that it carries as parts of its content."""
    name = _role_name(given)
    role = _ROLE_OF.get(name)
    if not from_record and given.get("role") and (role is None or name in _TEMPLATE_ROLES):
        role = plain(given["role"])
    if role is None:
        raise ValueError(f"unknown role {name!r}; the roles are {', '.join(_ROLE_NAMES)}")
    message: Message = {"role": role, "content": ""}
    for key, value in given.items():
        if value is not None and key not in _READ_KEYS:
            message[key] = plain(value)
        elif key in REASONING_FIELDS and value and "reasoning_content" not in message:
            message["reasoning_content"] = "".join(as_text(_body(part)) for part in _listed(value))
    calls = plain(given.get("tool_calls")) or plain(given.get("function_call"))
    if calls := calls and _calls(calls):
        message["tool_calls"] = calls
    elif "reasoning_content" not in message and not any(key in given for key in _CONTENT_KEYS):
        raise ValueError(f"it has no 'content' or 'value', only {list(given)}")

    if type(content := given.get("content")) is not str:
        content = next((given[key] for key in _CONTENT_KEYS if given.get(key) is not None), "")
    if hasattr(content, "tolist"):
        content = content.tolist()
    parts, results = _listed(content), []
    if "images" in given and given["images"] is not None:  # as Ollama spells them
        for image in _listed(given["images"]):
            add_image(message, image_part(image))
    if name in _CALLERS:
        message.setdefault("tool_calls", []).extend(_calls(plain(content)))
    else:
        for part in result_parts(content) if _ROLE_OF.get(name) == "tool" else parts:
            results += _add_part(message, part)
    if type(message["content"]) is list and role == "assistant":
        raise TypeError("an assistant's content must be text, since a model writes no images")
    if (
        not from_record
        and (results or type(message["content"]) is list)
        and "" in image_urls([*results, message])
    ):
        raise TypeError("an image part needs an 'image': a PIL image, bytes, a path or a URL")
    if role == "assistant" and not _is_trained(message, parts):
        message["weight"] = 0

    copies += results
    if name in _CALLERS and copies and copies[-1]["role"] == "assistant":
        # Data sets give each call of a turn as a message of its own.
        copies[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        if message.get("weight") == 0:
            copies[-1]["weight"] = 0
    elif message["content"] or not results:
        copies.append(message)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [value]


def result_parts(result: Any) -> list[Any]:
    """A tool's result as texts and unread images. Data becomes JSON, with each image in its place."""
    if isinstance(result, str):
        return [result]
    parts, images = _listed(result), []
    has_images = any(is_image(part) or is_image_part(part) for part in parts)
    if has_images or (isinstance(result, list) and result):
        texts = [_body(part) if _is_text_part(part) else part for part in parts]
        are_parts = (isinstance(text, str) or is_image(text) or is_image_part(text) for text in texts)
        if all(are_parts if has_images else map(_is_text_part, parts)):
            return texts

    def marked(value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, (list, tuple)):
            return list(map(marked, value))
        if isinstance(value, Mapping):
            kind = value.get("type")
            # A recording has a body, unlike data about one.
            if type(kind) is str and kind in _MEDIA_TYPES and (value.get("data") or value.get(kind)):
                raise TypeError(f"a tool's result must be text, images or data, not of type {kind!r}")
            return {key: marked(item) for key, item in value.items()}
        if not is_image(value):
            return value
        images.append(value)
        return _IMAGE_MARK

    text = json.dumps(plain(marked(result)), ensure_ascii=False)
    first, *rest = text.split(f'"{_IMAGE_MARK}"') if images else [text]
    return [first, *chain.from_iterable(zip(images, rest, strict=True))]


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("text", "input_text", "output_text")


def _body(part: Any) -> Any:
    if not isinstance(part, (dict, Mapping)):
        return part
    keys = (*_CONTENT_KEYS, "thinking", "refusal")
    return next((part[key] for key in keys if part.get(key) is not None), part)


def _add_part(message: Message, part: Any) -> list[Message]:
    """Fold a part of typed content into ``message``. A tool result is returned: it is a turn of its own."""
    if type(part) is str:
        add_text(message, valid_text(part))
        return []
    body = _body(part)
    match _type_of(part):
        case "text" | "input_text" | "output_text" | "refusal":
            add_text(message, as_text(body))
        case kind if kind in IMAGE_TYPES:
            is_value = isinstance(part, Mapping) and part.get("value") is not None  # LLaMA-Factory's form
            add_image(message, image_part(body if is_value else part))
        case "reasoning" | "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + as_text(body)
        case "tool_call" | "tool_use":
            message.setdefault("tool_calls", []).extend(_calls(plain(body)))
        case "tool_result":
            content = None if body is part else body
            result = {"role": "tool", "content": content, "tool_call_id": part.get("tool_use_id")}
            return copy_messages([result], from_record=True)
        case kind:
            raise TypeError(f"content must be text, images, reasoning or tool use, not of type {kind!r}")
    return []


def _type_of(part: Any) -> str:
    if not isinstance(part, (dict, Mapping)):
        return "image" if is_image(part) else "text"
    if part.get("type") is None:  # Qwen's parts have only the key that holds them
        return next((key for key in (*IMAGE_TYPES, "video", "audio") if part.get(key) is not None), "text")
    return str(part["type"]).strip().lower()


def _is_trained(message: Message, parts: Sequence[Any]) -> bool:
    """Whether the switches on a reply leave it to be trained. Those on its parts and spans must agree."""
    if not _switched_on(message):
        return False
    if len(parts) == 1 and type(parts[0]) is str and message.keys().isdisjoint(_SPAN_KEYS):
        return True
    pieces = [*parts, *(span for key in _SPAN_KEYS if key in message for span in _listed(message[key]))]
    switches = {_switched_on(piece) for piece in pieces if isinstance(piece, dict)}
    if len(switches) > 1:
        raise ValueError("only part of it is marked for training, but a reply is trained whole or not at all")
    return False not in switches


def _switched_on(fields: Mapping[str, Any]) -> bool:
    for key in _TRAIN_KEYS.intersection(fields):
        values = fields[key] if isinstance(fields[key], list) else [fields[key]]
        falses = {str(x).strip().lower() in ("0", "0.0", "false", "no") for x in values if x is not None}
        if len(falses) > 1:
            raise ValueError(f"its {key} marks only part of it, but a reply is trained whole or not at all")
        if (key != "masked") in falses:
            return False
    return True


def _calls(value: Any) -> list[dict[str, Any]]:
    return [_call(decoded(call)) for call in _listed(decoded(value))]


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise TypeError(f"a tool call needs a function with a 'name', found {reprlib.repr(call)}")
    arguments = function.get("arguments") or function.get("input") or function.get("parameters") or {}
    # Arguments that are not JSON stay as the model wrote them: a failed call is part of the record.
    return tool_call(function["name"], decoded(arguments), call.get("id"))


def tool_call(name: str, arguments: Any, call_id: Any = None) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if call_id is None else call | {"id": call_id}


def tool_schemas(tools: Sequence[Schema | Callable[..., Any]] | None) -> list[Schema] | None:
    """Schemas as they are, and functions by way of transformers' helper."""
    if not tools:
        return None
    if isinstance(tools, str | Mapping) or callable(tools):
        raise TypeError(f"tools must be a list of schemas or functions, not {tools!r:.80}")
    return [plain(tool if isinstance(tool, Mapping) else function_schema(tool)) for tool in tools]
