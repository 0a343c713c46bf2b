"""A record's parts, joined into its conversation, or into the two of a preference pair."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from llm_data.chat.images import image_urls
from llm_data.chat.messages import Message, add_text, plain, text_of
from llm_data.files.cells import read_dialogue, read_history, read_messages, read_passage, read_turns

_LAST_WORD = re.compile(r"\s+\S*\Z")


class Parts(NamedTuple):
    """A record, and which of its columns holds each part."""

    record: Mapping[str, Any]
    columns: Mapping[str, str]

    def read(self, part: str, reader: Callable[[Any], Any]) -> Any:
        """What ``reader`` makes of a part, or an empty list if the record has none."""
        if part not in self.columns:
            return []
        value = self.record[self.columns[part]]
        if type(value) not in (str, list, dict):
            value = list(value) if isinstance(value, tuple) else _cell(value)
        try:
            return reader(value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"column {self.columns[part]!r}: {error}") from None


def _cell(value: Any) -> Any:
    """An array as a list whose images are intact, and anything else as JSON would give it."""
    return value.tolist() if getattr(value, "ndim", 0) else plain(value)


def conversations(parts: Parts) -> tuple[list[Message], list[Message] | None, int | None]:
    """The conversation, the rejected one of a pair, and where the reply starts if it was given apart."""
    opening = _opening(parts)
    if len(parts.columns) == 1 and "messages" in parts.columns:
        return opening, None, None
    reply = parts.read("completion", partial(read_turns, "assistant"))
    rejected = parts.read("rejected", partial(read_dialogue, "assistant"))
    if "chosen" in parts.columns:
        reply = parts.read("chosen", partial(read_dialogue, "assistant"))
        if not opening and not (_opens(reply) and _opens(rejected)):
            opening, reply, rejected = _shared_start(reply, rejected)
        elif reply and not _opens(reply) and opening[-len(reply) :] == reply:
            opening = opening[: -len(reply)]
    elif rejected and not reply:
        # The chosen side is the end of the messages: all that follows the user's last turn.
        start = max((i + 1 for i, message in enumerate(opening) if message["role"] == "user"), default=0)
        opening, reply = opening[:start], opening[start:]
    if "rejected" in parts.columns and not (reply and rejected):
        raise ValueError("a preference pair needs both a chosen and a rejected reply")

    system = parts.read("system", _read_system) or ""
    messages = _joined(system, opening, reply)
    if not reply:
        return messages, None, None
    start = len(without_reply(messages)) if _opens(reply) else len(messages) - len(reply)
    if not rejected:
        return messages, None, start
    other = _joined(system, [dict(message) for message in opening], rejected)
    fork = next((i for i, (a, b) in enumerate(zip(messages, other, strict=False)) if a != b), start)
    return messages, other, fork if fork < start and messages[fork]["role"] == "assistant" else start


def _read_system(value: Any) -> str:
    if image_urls(messages := read_turns("system", value)):
        raise ValueError("it must be text. Put the image in a message.")
    return "".join(map(text_of, messages))


def says_something(message: Message) -> bool:
    return type(message["content"]) is list or bool(message["content"].strip()) or len(message) > 2


def without_reply(messages: list[Message]) -> list[Message]:
    """``messages`` without the assistant messages at their end."""
    stop = len(messages)
    while stop and messages[stop - 1]["role"] == "assistant":
        stop -= 1
    return messages[:stop]


def _opening(parts: Parts) -> list[Message]:
    """All that comes before a reply which has a column of its own."""
    prompt = parts.read("prompt", partial(read_dialogue, "user"))
    if prompt:
        additions = [parts.read("input", read_passage), parts.read("context", read_passage)]
        for addition in filter(None, additions):
            add_text(prompt[-1], f"\n{addition}" if prompt[-1]["content"] else addition)
        if not any(map(says_something, prompt)):
            raise ValueError("the prompt is empty")
    # Text under another name, such as "dialogue", is a transcript to work on and not a user's message.
    name = parts.columns.get("messages")
    is_text = name == "messages" and isinstance(parts.record[name], str)
    messages = parts.read("messages", partial(read_dialogue, "user") if is_text else read_messages)
    opening: list[Message] = messages + parts.read("history", read_history) + prompt
    return opening


def _shared_start(chosen: list[Message], rejected: list[Message]) -> tuple[list[Message], ...]:
    """The prompt and the replies of TRL's two texts that both begin with the prompt."""
    texts = [text_of(side[0]) for side in (chosen, rejected) if len(side) == 1]
    shared = os.path.commonprefix(texts) if len(texts) == 2 else ""  # noqa: RUF071
    prompt = shared[: word.start()] if (word := _LAST_WORD.search(shared)) else ""
    if not prompt.strip():
        raise ValueError("the pair has no prompt, in a column or at the head of each side")
    replies = ([side[0] | {"content": side[0]["content"][len(prompt) :]}] for side in (chosen, rejected))
    return [{"role": "user", "content": prompt}], *replies


def _opens(messages: list[Message]) -> bool:
    return bool(messages) and messages[0]["role"] in ("system", "user")


def _joined(system: str, opening: list[Message], ending: list[Message]) -> list[Message]:
    """Many preference sets repeat the prompt, or its end, in each side. It is kept once."""
    if opening and _opens(ending):
        if ending[0] in opening:
            opening = opening[: opening.index(ending[0])]
        elif ending[0]["role"] != "user" or opening[-1]["role"] == "user":
            opening = []
    messages = opening + ending
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages
