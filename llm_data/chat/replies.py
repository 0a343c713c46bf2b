"""From sampled ids to a message, and back into the template's text.

A reply goes back to the template as the text that the model wrote, whenever the template treats that like
the parsed message. Its own spacing then survives, and the row goes on.
"""

from dataclasses import dataclass
from math import nan
from operator import index
from typing import Any

from llm_data.chat.codec import unescape
from llm_data.chat.messages import Message, Schema, copy_messages, tool_call
from llm_data.chat.padding import unpadded_length
from llm_data.chat.parsing import Parser, has_channels, read_reply
from llm_data.chat.reasoning import closing_tag, split_reasoning
from llm_data.chat.spans import Piece
from llm_data.chat.template import Template
from llm_data.record.fields import Finish


@dataclass(frozen=True, slots=True)
class ReplyReader:
    """Reads the replies of one transcript."""

    template: Template
    parser: Parser | None
    """None for ``parse_reply``, applied inside the template's own markers."""
    tools: list[Schema] | None
    stop_ids: frozenset[int]
    """The user's own, beside the template's."""

    def check(
        self, ids: Any, log_probs: Any, version: Any, finish: Finish | None
    ) -> tuple[list[int], Any, Any]:
        """Copies of the ids, log-probs and versions, without any padding."""
        try:
            ids = list(map(index, _as_list(ids)))
        except TypeError:
            raise TypeError(f"A reply is a flat list of token ids, not {ids!r:.80}") from None
        if not ids or min(ids) < 0:
            raise ValueError(f"A reply needs at least one token, and no negative id; got {ids!r:.80}")
        if log_probs is not None:
            log_probs = _one_each("log-probs", log_probs, len(ids))
        if stops := self.stop_ids.intersection(ids):
            length = 1 + min(map(ids.index, stops))
        else:
            length = unpadded_length(ids, log_probs, finish, self.template)
        if not isinstance(version := _as_list(version), int):
            version = _one_each("versions", version, len(ids))[:length]
        return ids[:length], nan if log_probs is None else log_probs[:length], version

    def decode(self, ids: list[int], before: Piece, finish: Finish | None) -> tuple[str, str]:
        """The text of a reply, and apart from it the marker with which it stopped."""
        codec, last = self.template.codec, ids[-1]
        is_stop = last in self.stop_ids or finish == Finish.STOP
        if last in self.template.stop_ids or (is_stop and self._is_marker(last)):
            whole, stop = codec.decode(ids[:-1]) + codec.added[last], codec.added[last]
        else:
            whole, stop = codec.decode(ids), ""
        for closer in self.template.closers:
            if len(closer) > len(stop) and whole.endswith(closer):
                stop = closer
        text = whole.removesuffix(stop)
        if self.template.processor:
            text = self.template.escape_images(text)
        # Where the tokenizer swallowed the prompt's last space, the reply's first token brings it back.
        if (
            text[:1] == " "
            and before.text[-1:].isspace()
            and not codec.decode(before.ids[-1:])[-1:].isspace()
        ):
            text = text[1:]
        return text, stop

    def _is_marker(self, stop_id: int) -> bool:
        """Whether a token at which sampling stopped only ends the turn. A tag such as </answer> says more."""
        token = self.template.codec.added.get(stop_id, "")
        is_tag = token.startswith(("<", "[")) or stop_id in self.template.codec.special
        return is_tag and not token.startswith(("</", "[/")) and token not in self.template.reply_tags

    def read(self, opened: str, text: str, position: int) -> tuple[Message, Message]:
        """The reply as a message for users, and as one for the template.

        ``opened`` is the reasoning tag with which the prompt ended, and ``position`` the message's index.
        """
        whole = unescape(opened + text)
        if self.template.processor:  # a prefill and its continuation may spell a placeholder between them
            text = self.template.escape_images(text)
        parsed = self._parse(whole)
        calls = parsed.get("tool_calls", [])
        for number, call in enumerate(calls):
            # Some templates insist on ids of 9 characters.
            call.setdefault("id", f"c{position % 10**5:05}{number % 1000:03}")
        has_own_field = "reasoning_content" in parsed and split_reasoning(whole)[0] is None
        has_headers = has_own_field or bool(self.template.markers.answer_header)
        if opened and closing_tag(opened) not in text:
            prepared = {"role": "assistant", "content": text}
        elif has_headers or (calls and self.template.needs_call_field):
            prepared = self._prepare_parsed(parsed)
        else:
            prepared = self.template.with_reasoning_field({"role": "assistant", "content": opened + text})
        # With no tools on offer, text that looks like a call is just the answer.
        return ({"role": "assistant", "content": whole} if calls and not self.tools else parsed), prepared

    def _parse(self, text: str) -> Message:
        tools = self.tools or ()
        if self.parser is not None:
            return copy_messages([self.parser(text, tools)])[0]
        if has_channels(text):
            return read_reply(text, tools)
        reasoning, rest, is_answer = self.template.markers.unwrap(text)
        message = read_reply(rest, tools)
        if "tool_calls" in message and not is_answer:
            message["content"] = self.template.markers.remark(message["content"])
        return message | {"reasoning_content": reasoning.strip()} if reasoning else message

    def _prepare_parsed(self, parsed: Message) -> Message:
        """What the template can write of it. A malformed call goes into the history without arguments."""
        calls = []
        for call in parsed.get("tool_calls", [])[: self.template.most_calls]:
            is_whole = isinstance(call["function"]["arguments"], dict)
            calls.append(call if is_whole else call | tool_call(call["function"]["name"], {}))
        return self.template.prepare(copy_messages([parsed | {"tool_calls": calls}])[0])


def _as_list(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _one_each(name: str, values: Any, count: int) -> list[Any]:
    try:
        entries = list(_as_list(values))
    except TypeError:
        raise TypeError(f"A reply needs a list of {name}, one for each token, not {values!r:.80}") from None
    if len(entries) != count:
        raise ValueError(f"A reply of {count} tokens came with {len(entries)} {name}")
    return entries


def pair_results(messages: tuple[Message, ...], reply: int) -> tuple[Message, ...]:
    """Give a reply's calls and their results the ids and names by which a template pairs them.

    A result that names an id keeps it, and the call in its place takes that id unless another has it.
    """
    calls = [dict(call) for call in messages[reply].get("tool_calls", ())]
    paired = list(messages)
    known = {call["id"]: call for call in calls}
    for at, call in zip(range(reply + 1, len(messages)), calls, strict=False):
        if messages[at]["role"] == "tool":
            call = known.get(messages[at].get("tool_call_id"), call)
            paired[at] = {"tool_call_id": call["id"], "name": call["function"]["name"]} | messages[at]
            call["id"] = paired[at]["tool_call_id"]
    if calls:
        paired[reply] = messages[reply] | {"tool_calls": calls}
    return tuple(paired)
