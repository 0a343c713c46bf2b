"""The forms that a conversation takes in a record: which column holds what."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from llm_data.chat.messages import Message
from llm_data.files.spellings import as_text, is_message, read_messages, read_tools, structured

# Reward functions look these up, so they stay in `info` even when they also serve as the reply.
_REFERENCES = ("solution", "answer", "ground_truth", "target", "targets")
# These often hold something else, so they are a prompt only beside a reply.
_DOUBTFUL_PROMPTS = ("inputs", "user", "human")
# The usual column names of each part, the likeliest first, as `_normal` spells them.
USUAL_COLUMNS = {
    "messages": ("messages", "conversations", "conversation", "traj", "trajectory", "dialogue", "chat"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "prompt": ("instruction", "prompt", "question", "problem", "query", "input", *_DOUBTFUL_PROMPTS),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "reply", "assistant", *_REFERENCES),
    "chosen": ("chosen", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_response", "response_rejected"),
    "tools": ("tools", "functions"),
}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_SPEAKER_ENTRY = re.compile(r"""["'](role|from)["']: *["'](system|user|human|assistant|gpt)["']""")
_SPEAKER_LINE = re.compile(r"\n\n(Human|Assistant): ?")


@dataclass(frozen=True, slots=True)
class Chat:
    """One conversation of a file.

    Attributes:
        messages: The whole conversation in OpenAI form. Of a preference pair, the chosen one.
        tools: The schemas of the tools on offer, or None.
        info: The record's other columns.
        rejected: The whole rejected conversation of a preference pair, or None.
        place: Its source and record, such as "chats.jsonl, record 3 (line 4)", for error messages.
    """

    messages: list[Message]
    _: KW_ONLY
    tools: list[dict[str, Any]] | None = None
    info: dict[str, Any] = field(default_factory=dict)
    rejected: list[Message] | None = None
    place: str = field(default="", compare=False)

    @property
    def prompt(self) -> list[Message]:
        """The messages without the final reply, if there is one: what a policy is asked in RL."""
        return self.messages[:-1] if self.messages[-1]["role"] == "assistant" else self.messages[:]


class Form:
    """Reads records as chats. ``columns`` maps a part to its column, or to None to leave the part out."""

    def __init__(self, columns: Mapping[str, str | None]) -> None:
        if unknown := sorted(set(columns) - set(USUAL_COLUMNS)):
            raise ValueError(f"columns maps a part ({', '.join(USUAL_COLUMNS)}) to its column; got {unknown}")
        self._columns = tuple(columns.items())

    def fits(self, names: list[str]) -> bool:
        """Whether a table with this header holds conversations."""
        return self.count_parts(names) > 0

    def count_parts(self, names: list[str]) -> int:
        """How many parts of a conversation these columns hold. Zero if they do not make one."""
        try:
            return len(_locate(tuple(names), self._columns))
        except ValueError:
            return 0

    def read(self, record: Any, place: str = "") -> Chat:
        """The chat that ``record`` holds. A ValueError says why there is none."""
        if isinstance(record, list):
            record = {"messages": record}
        if not isinstance(record, Mapping):
            raise ValueError(f"expected an object or a list of messages, found {type(record).__name__}")
        # Tables fill the gaps of mixed records with null, or with NaN by way of pandas.
        filled = tuple(name for name, value in record.items() if value is not None and value == value)
        try:
            found = _locate(filled, self._columns)
        except ValueError as error:
            empty = [name for name in record if name not in filled]
            raise ValueError(f"{error}. It has no value in {empty}" if empty else str(error)) from None
        if _normal(reply := found.get("completion")) in _REFERENCES and _is_data(record[reply]):
            found = {part: name for part, name in found.items() if part != "completion"}

        parts = _Parts(record, found)
        messages, rejected = _conversations(parts)
        if not any(map(_says_something, messages)):
            raise ValueError("the conversation is empty")
        used = {name for name in found.values() if _normal(name) not in _REFERENCES}
        info = {name: value for name, value in record.items() if name not in used}
        return Chat(
            messages, tools=parts.read("tools", read_tools) or None, info=info, rejected=rejected, place=place
        )


class _Parts(NamedTuple):
    """A record, and which of its columns holds each part."""

    record: Mapping[str, Any]
    columns: Mapping[str, str]

    def read(self, part: str, reader: Callable[[Any], Any]) -> Any:
        """What ``reader`` makes of a part, or an empty list if the record has none."""
        try:
            return reader(self.record[self.columns[part]]) if part in self.columns else []
        except ValueError as error:
            raise ValueError(f"column {self.columns[part]!r}: {error}") from None


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip()) or len(message) > 2


def _is_data(value: Any) -> bool:
    """Whether a reference answer is for a reward function alone, as test cases or accepted spellings are."""
    items = value if isinstance(value, list) else [value]
    return isinstance(value, dict | list) and not (items and all(map(is_message, items)))


def _normal(name: Any) -> str:
    return str(name).strip().lower().replace(" ", "_").replace("-", "_")


@functools.lru_cache(maxsize=256)
def _locate(names: tuple[str, ...], columns: tuple[tuple[str, str | None], ...]) -> dict[str, str]:
    """Which of ``names`` holds each part. A file has few sets of names, hence the cache."""
    named = dict(columns)
    found = {part: name for part, name in columns if name is not None and name in names}
    for part in ("messages", "prompt", "completion", "chosen", "rejected"):
        if named.get(part) is not None and part not in found:
            raise ValueError(f"column {named[part]!r} is missing or null; the record has {list(names)}")
    if "prompt" in found:
        named.setdefault("messages", None)
    free = {_normal(name): name for name in reversed(names) if name not in found.values()}
    for part, usual in USUAL_COLUMNS.items():
        if (
            part not in named
            and _applies(part, found)
            and (hit := next((n for n in usual if n in free), None))
        ):
            found[part] = free.pop(hit)
    if ("chosen" in found) != ("rejected" in found):
        raise ValueError("a preference pair needs both 'chosen' and 'rejected'")
    is_doubtful = "prompt" not in named and _normal(found.get("prompt")) in _DOUBTFUL_PROMPTS
    if is_doubtful and "completion" not in found:
        del found["prompt"]
    if not found.keys() & {"messages", "prompt", "chosen"}:
        raise ValueError(
            f"found no conversation in the columns {list(names)}; name its column with "
            "columns={'messages': ...} or columns={'prompt': ..., 'completion': ...}"
        )
    if "chosen" in found:
        found.pop("completion", None)
    return found


def _applies(part: str, found: dict[str, str]) -> bool:
    """Whether to look for ``part`` beside those found. Next to whole messages, a prompt is just a column."""
    if part == "input":
        return _normal(found.get("prompt")) == "instruction"
    return "messages" not in found or part not in ("history", "prompt", "completion")


def _conversations(parts: _Parts) -> tuple[list[Message], list[Message] | None]:
    """Join a record's parts into its conversation, and its rejected one if it is a pair."""
    prompt = parts.read("prompt", functools.partial(_turns, "user"))
    if (addition := parts.read("input", as_text)) and prompt:
        prompt[-1]["content"] = "\n".join(filter(None, [prompt[-1]["content"], addition]))
    if prompt and not any(map(_says_something, prompt)):
        raise ValueError("the prompt is empty")
    opening = parts.read("messages", read_messages) + parts.read("history", _history) + prompt
    system = "".join(
        message["content"] for message in parts.read("system", functools.partial(_turns, "system"))
    )

    def ending_in(name: str) -> list[Message]:
        ending = parts.read(name, _side if name != "completion" else functools.partial(_turns, "assistant"))
        if name != "completion" and ending and not _opens(ending) and not opening:
            raise ValueError("the pair has no prompt, in a column or at the head of each side")
        messages: list[Message] = [dict(message) for message in _not_repeated(opening, ending)] + ending
        if system and messages and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return messages

    if "chosen" in parts.columns:
        return ending_in("chosen"), ending_in("rejected")
    return ending_in("completion"), None


def _opens(messages: list[Message]) -> bool:
    return bool(messages) and messages[0]["role"] in ("system", "user")


def _not_repeated(opening: list[Message], ending: list[Message]) -> list[Message]:
    """What goes before ``ending``. Many preference sets repeat the prompt, or its end, in each side."""
    if not opening or not _opens(ending):
        return opening
    if ending[0] in opening:
        return opening[: opening.index(ending[0])]
    is_next_turn = ending[0]["role"] == "user" and opening[-1]["role"] != "user"
    return opening if is_next_turn else []


def _turns(role: str, value: Any) -> list[Message]:
    """A column that holds either messages or the text of one message from ``role``."""
    inner = value
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        inner = structured(value)
        if isinstance(inner, str) and _SPEAKER_ENTRY.search(inner):
            raise ValueError("it looks like a list of messages, but is cut short or is not valid JSON")
    if isinstance(inner, list) and any(is_message(structured(item)) for item in inner):
        return read_messages(inner)
    return read_messages(value if is_message(value) else {"role": role, "content": _one_text(value)})


def _one_text(value: Any) -> Any:
    # A bare list of strings is a list of alternatives, which joining would turn into nonsense.
    if isinstance(value, list) and len(value) > 1 and not all(isinstance(item, dict) for item in value):
        raise ValueError(f"expected text or messages, found a list of {len(value)} values")
    return value


def _side(value: Any) -> list[Message]:
    """One side of a pair: a reply, messages, or a transcript of 'Human:' and 'Assistant:' paragraphs."""
    if isinstance(value, str) and value.startswith("\n\nHuman:"):
        pieces = _SPEAKER_LINE.split(value)[1:]
        return read_messages(
            [{"from": a, "value": b} for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
        )
    inner = structured(value)
    return _turns("assistant", inner if is_message(inner) else value)


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier turns: pairs of an instruction and its reply, or messages."""
    value = structured(value) or []
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        return [message for a, b in value for message in _turns("user", a) + _turns("assistant", b)]
    return read_messages(value)
