"""Finding, in the history that a client sends, the replies that it was given.

A client resends its conversation as text with every request. The replies form a tree: each follows an earlier
one, or none, and the messages that the client added in between. A history continues a reply if it has the
same messages up to it, and the reply itself as the client got it. These differences do not count:

- spaces around the reply's text;
- the spelling of a call's arguments, as JSON, and the ids of calls;
- calls that the client has read out of the text;
- reasoning that is missing, or has moved between its field and a block in the text.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llm_data.chat.messages import Message, decoded
from llm_data.chat.parsing import read_reply
from llm_data.chat.reasoning import split_reasoning
from llm_envs.environments.branches import Branch
from llm_envs.hashing import stable_hash


@dataclass(eq=False, slots=True)
class Node:
    """A reply, or the root of the conversations that have one set of tools and template options."""

    digest: int
    """Of the conversation up to here. It does not depend on the order in which requests came."""
    parent: "Node | None" = None
    branch: Branch | None = None
    asked: list[Message] = field(default_factory=list)
    """The client's messages between the parent and this reply."""
    message: Message = field(default_factory=dict)
    """The reply as the client got it."""
    call_ids: list[str] = field(default_factory=list)
    """The ids that the transcript gave the reply's tool calls."""
    children: "list[Node]" = field(default_factory=list)
    is_lost: bool = False
    """Whether the client seems not to have got it."""
    echo: tuple[Message, int] | None = None
    """The form in which the client last sent it back, with its ``_likeness``. This is only a cache."""


class Place(NamedTuple):
    """The last reply that a history continues."""

    length: int
    """How many of the history's messages lead up to it, itself included."""
    likeness: int
    node: Node


def locate(root: Node, messages: Sequence[Message]) -> Place:
    """The deepest reply that ``messages`` continue. Of several with the same text, the closest match."""
    found, waiting = [], [(0, 0, root)]
    while waiting:
        start, likeness, node = waiting.pop()
        count = len(waiting)
        for child in node.children:
            end = start + len(child.asked)
            if end < len(messages) and _same_messages(messages[start:end], child.asked):
                if child.echo is None or child.echo[0] != messages[end]:
                    child.echo = messages[end], _likeness(messages[end], child.message)
                if child.echo[1]:
                    waiting.append((end + 1, likeness + child.echo[1], child))
        if len(waiting) == count:
            found.append(Place(start, likeness, node))
    return max(found, key=lambda p: (p.length, p.likeness, not p.node.is_lost, not p.node.children))


def digest(after: int, messages: Sequence[Message]) -> int:
    parts = [(m["role"], m["content"], [call["function"] for call in _calls(m)]) for m in messages]
    return stable_hash(ascii(parts), seed=after)


def with_call_ids(messages: Sequence[Message], node: Node, echoed: Message) -> list[Message]:
    """The messages after a reply, with its results under the transcript's ids, which a template may show."""
    own = dict(zip((call.get("id") for call in _calls(echoed)), node.call_ids, strict=False))
    renamed = []
    for message in messages:
        if message["role"] == "assistant":
            own = {}
        call_id = own.get(message.get("tool_call_id") or "")
        renamed.append(message | {"tool_call_id": call_id} if call_id else message)
    return renamed


def _same_messages(given: Sequence[Message], known: Sequence[Message]) -> bool:
    return given == known or all(map(_same_message, given, known))


def _same_message(given: Message, known: Message) -> bool:
    if given["role"] == known["role"] == "assistant":
        return given == known or _likeness(given, known) > 0
    return all(given.get(key) == known.get(key) for key in ("role", "content", "name"))


def _likeness(given: Message, said: Message) -> int:
    """0 if ``given`` is not this reply. Otherwise 1, and more for each detail that it has kept."""
    if given["role"] != "assistant" or not type(given["content"]) is type(said["content"]) is str:
        return 0
    if _calls(given) and not _calls(said):  # The request offered no tools, and the client read the calls.
        said = said | read_reply(said["content"], ())
    (reasoning, text), (own_reasoning, own_text) = _split(given), _split(said)
    calls, own_calls = _calls(given), _calls(said)
    if text != own_text or reasoning not in ("", own_reasoning) or len(calls) != len(own_calls):
        return 0
    pairs = list(zip(calls, own_calls, strict=True))
    if not all(_same_call(call, own) for call, own in pairs):
        return 0
    details = [given["content"] == said["content"], reasoning == own_reasoning]
    return 1 + sum(details) + 4 * any(call.get("id") == own.get("id") for call, own in pairs)


def _split(message: Message) -> tuple[str, str]:
    inline, text = split_reasoning(message["content"])
    return (message.get("reasoning_content") or inline or "").strip(), text.strip()


def _calls(message: Message) -> Sequence[dict[str, Any]]:
    return message.get("tool_calls") or ()


def _same_call(one: dict[str, Any], other: dict[str, Any]) -> bool:
    one_read, other_read = _function(one), _function(other)
    return _same_json(one_read, other_read) or ascii(one_read) == ascii(other_read)  # NaN is not itself.


def _function(call: dict[str, Any]) -> list[Any]:
    return [call["function"]["name"], decoded(call["function"]["arguments"] or {})]


def _same_json(one: Any, other: Any) -> bool:
    """As ``==``, under which 1.0 is 1, as JavaScript writes it back. But true is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same_json(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same_json, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)
