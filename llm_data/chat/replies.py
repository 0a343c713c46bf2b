"""From sampled ids to a message, and back into the template's text.

A reply goes back to the template as the text that the model wrote, whenever the template treats that like
the parsed message. Its own spacing then survives, and the row goes on.
"""

from dataclasses import dataclass
from math import nan
from operator import index
from typing import Any

from llm_data.chat.codec import unescape
from llm_data.chat.layout import Piece
from llm_data.chat.messages import Message, Schema, copy_messages, tool_call
from llm_data.chat.parsing import Parser
from llm_data.chat.reasoning import closing_tag, split_reasoning
from llm_data.chat.template import MARK, Template
from llm_data.record import Finish


@dataclass(frozen=True, slots=True)
class ReplyReader:
    template: Template
    parser: Parser
    tools: list[Schema] | None
    stop_ids: frozenset[int]
    """The user's own, beside the template's."""

    def check(self, ids: Any, log_probs: Any, versions: Any) -> tuple[list[int], tuple[Any, Any]]:
        """Copies of the ids, log-probs and versions, up to the first of ``stop_ids``."""
        try:
            ids = list(map(index, _plain(ids)))
        except TypeError:
            raise TypeError(f"A reply is a flat list of token ids, not {ids!r:.80}") from None
        if not ids or min(ids) < 0:
            raise ValueError(f"A reply needs at least one token, and no negative id; got {ids!r:.80}")
        length = next((at + 1 for at, token in enumerate(ids) if token in self.stop_ids), len(ids))
        log_probs = nan if log_probs is None else _one_each("log-probs", log_probs, len(ids))[:length]
        if not isinstance(versions, int):
            versions = _one_each("versions", versions, len(ids))[:length]
        return ids[:length], (log_probs, versions)

    def decode(self, ids: list[int], before: Piece, finish: Finish | None) -> tuple[str, str]:
        """The text of a reply, and apart from it the marker with which it stopped."""
        codec, last = self.template.codec, ids[-1]
        is_stop = last in self.stop_ids or finish is Finish.STOP
        if last in self.template.stop_ids or (is_stop and last in codec.added):
            text, stop = codec.decode(ids[:-1]), codec.added[last]
        else:
            text = codec.decode(ids)
            stop = next((stop for stop in self.template.stops if text.endswith(stop)), "")
            text = text.removesuffix(stop)
        # Where the tokenizer swallowed the prompt's last space, the reply's first token brings it back.
        if (
            text[:1] == " "
            and before.text[-1:].isspace()
            and not codec.decode(before.ids[-1:])[-1:].isspace()
        ):
            text = text[1:]
        return text, stop

    def read(self, opened: str, text: str, position: int) -> tuple[Message, Message]:
        """The reply as a message for users, and as one for the template.

        ``opened`` is the reasoning tag with which the prompt ended, and ``position`` the message's index.
        """
        whole = unescape(opened + text)
        parsed = copy_messages([self.parser(whole, self.tools or ())])[0]
        calls = parsed.get("tool_calls", [])
        for number, call in enumerate(calls):
            call.setdefault(
                "id", f"c{position % 10**5:05}{number % 1000:03}"
            )  # some templates want 9 letters
        has_own_field = "reasoning_content" in parsed and split_reasoning(whole)[0] is None
        as_parsed = self.template.needs_reasoning_field and (has_own_field or not calls)
        if opened and closing_tag(opened) not in text:
            prepared = {"role": "assistant", "content": text}
        elif (calls and self.template.needs_call_field) or (as_parsed and parsed["content"] != whole):
            prepared = self._prepare_parsed(parsed)
        else:
            prepared = self.template.with_reasoning_field({"role": "assistant", "content": opened + text})
        # With no tools on offer, text that looks like a call is just the answer.
        return ({"role": "assistant", "content": whole} if calls and not self.tools else parsed), prepared

    def prefill_text(self, message: Message, opened: str) -> str:
        """The start of a reply, as it follows a prompt that ends with ``opened``."""
        text: str = message["content"]
        if "reasoning_content" in message:
            tag = opened or "<think>\n"
            text = tag + message["reasoning_content"] + (f"\n{closing_tag(tag)}\n\n{text}" if text else "")
        return text.removeprefix(opened.rstrip()).lstrip("\n") if opened else text

    def _prepare_parsed(self, parsed: Message) -> Message:
        """Templates cannot write arguments that are no dict, so the history shows such a call without any."""
        calls = [
            call
            if isinstance(call["function"]["arguments"], dict)
            else call | tool_call(call["function"]["name"], {})
            for call in parsed.get("tool_calls", ())
        ]
        return self.template.prepare(parsed | {"tool_calls": calls} if calls else parsed)


def _plain(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _one_each(name: str, values: Any, count: int) -> list[Any]:
    values = list(_plain(values))
    if len(values) != count:
        raise ValueError(f"A reply of {count} tokens came with {len(values)} {name}")
    return values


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


def stand_in(reply: Message) -> Message:
    """A reply with a mark at its end, to show where the text after it begins."""
    if "tool_calls" not in reply:
        return {"role": "assistant", "content": MARK}
    *calls, last = reply["tool_calls"]
    is_json = isinstance(last["function"]["arguments"], str)
    marked = tool_call(last["function"]["name"], f'{{"key": "{MARK}"}}' if is_json else {"key": MARK})
    return {"role": "assistant", "content": "", "tool_calls": [*calls, last | marked]}


def text_after_stand_in(template: Template, text: str, reply: Message, stop: str) -> int:
    """Where the text begins that must follow the real reply, which ended with ``stop``."""
    position = text.find(MARK)
    if position < 0:
        raise template.error("drops the model's reply from the history, so there is nothing to append to.")
    position += len(MARK)
    endings = template.endings
    if "tool_calls" in reply:  # the rest of the call is the model's to write
        position = min(
            (at for end in endings if end and (at := text.find(end, position)) >= 0), default=position
        )
    rest = text[position:].lstrip()
    # A template may end old turns with another marker than the one that the model stops with.
    written = [stop, endings.before_user, endings.call] if stop and stop in endings[:2] else [stop]
    marker = next((marker for marker in written if marker and rest.startswith(marker)), None)
    return position if marker is None else len(text) - len(rest) + len(marker)
