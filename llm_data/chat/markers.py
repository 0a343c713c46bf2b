"""The markup that a template puts around a reply, found by rendering small test conversations."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from llm_data.chat.messages import Message, tool_call
from llm_data.chat.reasoning import REASONING_TAG, before_tags

MARK = "3wymark8jqp5"
"""Stands in for some content, to show where a template puts it."""

ASK = {"role": "user", "content": "first question"}
AGAIN = {"role": "user", "content": "second question"}
REPLY = {"role": "assistant", "content": MARK}
RESULT = {"role": "tool", "name": "probe", "tool_call_id": "probe0001", "content": "some result"}
REASONED = {"role": "assistant", "content": "an answer", "reasoning_content": MARK, "thinking": MARK}
_PROPERTIES = {"key": {"type": "string", "description": "A key."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["key"]}
TOOL = {"type": "function", "function": {"name": "probe", "description": "Do.", "parameters": _PARAMETERS}}

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


def calling(*arguments: Any) -> Message:
    """A reply with one call for each of ``arguments``."""
    calls = [tool_call("probe", value, f"probe000{n}") for n, value in enumerate(arguments, 1)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


class ReplyMarkers(NamedTuple):
    """The markers around a reply. Each is "" where the template has none."""

    closer: str
    """Ends a reply at the end of a conversation."""
    call_closer: str
    """The same, for a reply that calls a tool."""
    before_user: str
    """The marker after a reply that a user answers. With no closer, it is the user's own tag."""
    before_tool: str
    answer_header: str
    """What the model must write before its answer."""
    reasoning_header: str
    """What it must write before its reasoning, unless that is one of the usual tags."""
    reasoning_closer: str
    remark_header: str
    """What it must write before text that goes with its calls."""
    remark_closer: str

    @property
    def last_closers(self) -> list[str]:
        """What may end the last reply of a conversation."""
        return [closer for closer in (self.closer, self.call_closer) if closer]

    @property
    def closers(self) -> list[str]:
        """What a model ends its reply with."""
        closers = [self.closer, self.call_closer, self.before_tool]
        if self.before_user != self.reasoning_closer and self.before_user not in self.closer:
            closers.append(self.before_user)
        return list(filter(None, dict.fromkeys(closers)))

    def unwrap(self, text: str) -> tuple[str | None, str, bool]:
        """A reply's reasoning, the rest of it, and whether that rest is headed as an answer should be."""
        reasoning = None
        if self.reasoning_header and text.lstrip().startswith(self.reasoning_header):
            rest = text.lstrip().removeprefix(self.reasoning_header)
            reasoning, _, text = rest.partition(self.reasoning_closer)
        if self.answer_header and self.answer_header in text:
            return reasoning, text.partition(self.answer_header)[2], True
        return reasoning, text, not self.answer_header

    def remark(self, text: str) -> str:
        """The text that goes with a reply's calls, without the markup around them."""
        parts = text.split(self.remark_header)[1:] if self.remark_header else ()
        return "".join(part.partition(self.remark_closer)[0] for part in parts)


def find_markers(
    probe: Callable[..., str], prompt: str, call: Message, tokens: Collection[str]
) -> ReplyMarkers:
    """``probe`` renders messages, ``prompt`` asks for a reply to ``ASK``; ``tokens`` are the added ones."""

    def marker(text: str) -> str:
        text = text.lstrip()
        tag = _TAG.match(text)
        return max((t for t in tokens if text.startswith(t)), key=len, default=tag[0] if tag else "")

    def header(text: str) -> str:
        own = text[len(prompt) :].strip() if text.startswith(prompt) else ""
        return "" if REASONING_TAG.search(own) or not _TAG.search(own) else own

    def around(text: str) -> tuple[str, str]:
        before, found, after = text.partition(MARK)
        return (header(before), marker(after)) if found and header(before) and marker(after) else ("", "")

    prompt = before_tags(prompt)
    head, _, tail = probe(ASK, REPLY).partition(MARK)
    between = probe(ASK, REPLY, AGAIN).partition(MARK)[2].partition(AGAIN["content"])[0]
    is_run = re.fullmatch(f"(?:{_TAG.pattern})+", tail.strip()) and between.lstrip().startswith(tail.strip())
    closer = tail.strip() if is_run else marker(tail)

    after_call = probe(ASK, call).partition(MARK)[2]
    if closer:
        call_closer = before_tool = (
            closer if closer in after_call else [closer, *_TAG.findall(after_call)][-1]
        )
    else:
        after_result = probe(ASK, call, RESULT).partition(MARK)[2]
        call_closer, before_tool = "", marker(after_result.removeprefix(after_call))

    # Some templates write reasoning only where it leads to a call.
    reasoned = probe(ASK, REASONED)
    if MARK not in reasoned:
        reasoned = probe(ASK, REASONED | calling({"key": "value"}))
    remarked = probe(ASK, calling({"key": "value"}) | REPLY)
    parts = header(head), *around(reasoned), *around(remarked)
    return ReplyMarkers(closer, call_closer, marker(between), before_tool, *parts)


def last_tag(closer: str) -> str:
    """The token at which a model stops, of a closer that may have several."""
    return str([closer, *_TAG.findall(closer)][-1])


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of what two texts, or two lists of ids, share at their start."""
    length = min(len(one), len(other))
    if one[:length] == other[:length]:
        return length
    return next(at for at in range(length) if one[at] != other[at])
