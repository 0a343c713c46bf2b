"""Where each message lies in a template's text, and that text as pieces with their ids.

A row is a sequence of pieces. A piece is the content of one message, or the markup between two. Rows that
start alike share their pieces, which is why no text is tokenised again on a later turn.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from llm_data.chat.codec import Encoded
from llm_data.chat.markers import MARK, shared_length
from llm_data.chat.messages import ROLES, Message
from llm_data.chat.reasoning import split_reasoning
from llm_data.chat.sampled_columns import Patch
from llm_data.chat.template import Template
from llm_data.record.fields import Finish, Role

_LEAD = 6  # characters before a message's content that tell it from the same words elsewhere
_MOST_LEADS = 8


class SampledTokens(NamedTuple):
    """What is known of tokens that the policy wrote. A number stands for all of them."""

    log_probs: Sequence[float] | float
    versions: Sequence[int] | int
    finish: Finish
    patches: Sequence[Patch] = ()
    """Further columns, which start at the reply's first token."""


class Piece(NamedTuple):
    text: str
    ids: list[int]
    message: int = -1
    """The index of the message whose content this is, or -1 for markup."""
    role: Role = Role.OTHER
    sample: SampledTokens | None = None


def untrained(pieces: Sequence[Piece]) -> tuple[Piece, ...]:
    """The same pieces as context, with no reply among them trained."""
    return tuple([Piece(*piece[:4]) if piece.sample else piece for piece in pieces])


class Span(NamedTuple):
    """The characters of one message."""

    start: int
    stop: int
    message: int
    role: Role
    sample: SampledTokens | None = None


@dataclass(slots=True)
class Rendering:
    """Prepared messages, and the text that the template makes of them."""

    template: Template
    messages: Sequence[Message]
    render: Callable[[Sequence[Message]], str]
    text: str

    def spans(self, cursor: int, first: int, required: int, known: Mapping[int, Span]) -> list[Span]:
        """Where the messages from ``first`` on lie, in the text from ``cursor`` on.

        A template may drop what is old, but dropping a message from ``required`` on is an error.
        """
        spans, floor = [], cursor
        for index in range(first, len(self.messages)):
            message = self.messages[index]
            role = ROLES.get(message["role"], Role.OTHER)
            if index in known:
                cursor = known[index].stop
            elif place := self._search(message, cursor) or self._substitute(index):
                spans.append(Span(*place, index, role))
                cursor = max(cursor, place[1])
            elif (
                index >= required and role is not Role.ASSISTANT and (message["content"] or role is Role.TOOL)
            ):
                raise self.template.error(_dropped(message["role"], index))
        if known:
            taken = known.values()
            spans = [
                *(s for s in spans if not any(s.start < k.stop and k.start < s.stop for k in taken)),
                *taken,
            ]
        disjoint = []
        for span in sorted(spans, key=itemgetter(0, 1)):
            if span.start >= floor:
                floor = span.stop
                disjoint.append(span)
        return disjoint

    def _search(self, message: Message, cursor: int) -> tuple[int, int] | None:
        """Find the content after markup that has preceded this role before, which saves a rendering."""
        for shown in _likely_forms(message):
            places = [
                at + _LEAD
                for lead in self.template.leads.get(message["role"], ())
                if (at := self.text.find(lead + shown, max(cursor - _LEAD, 0))) >= 0
            ]
            if places:
                return min(places), min(places) + len(shown)
        return None

    def _substitute(self, index: int) -> tuple[int, int] | None:
        """Find the content by rendering with a mark in its place, whatever the template does to it."""
        messages = list(self.messages)
        if messages[index].get("tool_calls") and not messages[index]["content"]:
            return None
        messages[index] = messages[index] | {"content": MARK}
        before, found, after = self.render(messages).partition(MARK)
        if not found:
            return None
        leads = self.template.leads.setdefault(messages[index]["role"], [])
        if len(before) >= _LEAD and before[-_LEAD:] not in leads:
            leads[:] = [before[-_LEAD:], *leads][:_MOST_LEADS]
        start = shared_length(self.text, before)
        return start, max(start, len(self.text) - shared_length(self.text[::-1], after[::-1]))


def _dropped(role: str, index: int) -> str:
    if ROLES.get(role) is not Role.TOOL:
        return f"drops the {role!r} message at index {index}. Put its text in a role that the template has."
    return f"drops the tool result at index {index}. If it does not know the call before it, pass a parser."


def _likely_forms(message: Message) -> Iterator[str]:
    """How templates commonly write a content: as it is, trimmed, without its reasoning, or as JSON."""
    content = message["content"]
    if not isinstance(content, str):  # it has images, so only the template knows its text
        return
    if content or not message.get("tool_calls"):
        yield content
    if content:
        answer = split_reasoning(content)[1]
        yield from filter(None, dict.fromkeys([content.strip(), answer, answer.strip()]))
        yield json.dumps(content, ensure_ascii=False)[1:-1]


def cut_pieces(text: str, encoded: Encoded, spans: Sequence[Span]) -> list[Piece]:
    """A text and its ids, cut at the spans. A span whose edge lies inside a token grows to hold it."""
    ids, pieces, char, token = encoded.ids, [], 0, 0
    for start, stop, message, role, sample in spans:
        (first, start, crossed), (last, begun, stop) = encoded.around(start), encoded.around(stop)
        if start < crossed:
            first = encoded.around(start)[0]
        if begun < stop:
            last = encoded.around(stop)[0]
        if start > char or first > token:
            pieces.append(Piece(text[char:start], ids[token:first]))
            char, token = max(start, char), max(first, token)
        pieces.append(Piece(text[char:stop], ids[token:last], message, role, sample))
        char, token = max(stop, char), max(last, token)
    if len(text) > char or len(ids) > token:
        pieces.append(Piece(text[char:], ids[token:]))
    return pieces
