"""An episode's rows, back to its messages and tools.

The ids are the record, and a row's turns say where each message lies in them. So a message is the text of its
turn, and a reply is read by the parser that read it when it was sampled, from the row that trains it. That
keeps reasoning which the template left out of later rows. An untrained reply with only calls has no turn, so
the markup between turns is searched for those.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from llm_data.chat.calls import read_bare
from llm_data.chat.codec import unescape
from llm_data.chat.markers import TOOL
from llm_data.chat.message_markup import is_function, markup_of, writes_schemas, written_schemas
from llm_data.chat.messages import Message, Schema
from llm_data.chat.parsing import Parser, parser_for
from llm_data.chat.processor import tokenizer_of
from llm_data.chat.reasoning import REASONING_TAG, split_reasoning, unclosed_tag, without_empty_block
from llm_data.chat.replies import ReplyReader
from llm_data.chat.spans import Piece
from llm_data.chat.template import template_for
from llm_data.chat.transcript import Transcript
from llm_data.record.fields import Finish, Role
from llm_data.record.images import ImageError, PromptImage, row_images
from llm_data.record.trajectories import Trajectories

TOOLS_KEY = "tools"
"""The entry of ``info`` that holds the schemas which an episode's ids do not."""


class Conversation(NamedTuple):
    messages: list[Message]
    """A reply that the episode does not train has ``"weight": 0``."""
    tools: list[Schema] | None


class _Turn(NamedTuple):
    role: str
    before: str
    """The markup since the turn before."""
    text: str
    ids: list[int]
    finish: Finish
    is_trained: bool


def tools_info(transcript: Transcript) -> dict[str, Any]:
    """What to add to an episode's ``info`` so that its tools can be recovered. Usually nothing."""
    tools = transcript._reader.tools
    return {TOOLS_KEY: tools} if tools and not writes_schemas(transcript._template) else {}


def recorded_tools(info: Any) -> list[Schema] | None:
    """The schemas that ``tools_info`` added. A user's own entry of that name may hold anything."""
    tools = info.get(TOOLS_KEY) if isinstance(info, dict) else None
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        return None
    return tools if tools and all(is_function(tool.get("function", tool)) for tool in tools) else None


class EpisodeReader:
    """Reads episodes that were made with one tokenizer. The arguments are those of ``to_chats``."""

    def __init__(
        self,
        tokenizer: Any,
        tools: list[Schema] | None,
        options: Mapping[str, Any] | None,
        parser: Parser | None,
    ) -> None:
        self._tools = tools
        self._parser = parser or parser_for(tokenizer_of(tokenizer))
        # A tokenizer may have a second template for tools.
        self._plain = template_for(tokenizer, None, options)
        self._with_tools = template_for(tokenizer, [TOOL], options)
        self._vocab_size = len(tokenizer_of(tokenizer))
        self._offered: dict[str, list[Schema] | None] = {}

    def read(self, episode: Trajectories) -> list[Conversation]:
        """The conversation of rows in their order. There are several if an agent replaced its history."""
        conversations: list[Conversation] = []
        has_results = bool((episode.turns.role == Role.TOOL).any())
        for row in episode:
            turns = self._turns(row)
            tools = self._tools_of(turns, row.info[0])
            template = self._with_tools if tools else self._plain
            said = {m["content"] for one in conversations for m in one.messages if m["role"] == "assistant"}
            reader = _RowReader(ReplyReader(template, self._parser, tools, frozenset()), has_results, said)
            messages = reader.read(turns, row_images(row.columns())[0])
            # Where an agent tried a reply twice, the row continues the try that it shows.
            newest_first = conversations[::-1]
            for known in sorted(newest_first, key=lambda known: not _shows_end(messages, known.messages)):
                # Such a template shows the system message only in a row whose prompt ends with a user's.
                is_late = markup_of(template).moves_system and known.messages[0]["role"] != "system"
                whole = [m for m in messages[:1] if is_late and m["role"] == "system"] + known.messages
                if tools in (None, known.tools) and (new := _continuation(whole, messages)) is not None:
                    known.messages[:] = whole + new
                    break
            else:
                conversations.append(Conversation(messages, tools))
        for conversation in conversations:
            _pair_calls(conversation.messages)
        return conversations

    def _turns(self, row: Trajectories) -> list[_Turn]:
        """The row's turns, and then an empty one with the markup that ends the row."""
        ids, mask, decode = row.tokens.ids.tolist(), row.tokens.mask.tolist(), self._plain.codec.decode
        if max(ids, default=0) >= self._vocab_size:
            raise ValueError(
                f"token id {max(ids)} is not among the tokenizer's {self._vocab_size}: is it the right one?"
            )
        recorded = list(
            zip(*(row.turns.get(name).tolist() for name in ("role", "start", "stop", "finish")), strict=True)
        )
        roles = {role for role, *_ in recorded}
        if Role.OTHER in roles or roles <= {Role.ASSISTANT}:
            raise ValueError(
                "its turns do not say who wrote each message. Those of a collector, a Transcript or"
                " tokenize_chats do, for the roles system, user, assistant and tool."
            )
        turns, at = [], 0
        for role, start, stop, finish in recorded:
            texts = decode(ids[at:start]), decode(ids[start:stop])
            turns.append(
                _Turn(Role(role).name.lower(), *texts, ids[start:stop], Finish(finish), any(mask[start:stop]))
            )
            at = stop
        return [*turns, _Turn("", decode(ids[at:]), "", [], Finish.UNKNOWN, False)]

    def _tools_of(self, turns: list[_Turn], info: Any) -> list[Schema] | None:
        """The schemas in ``info``, or else those that the prompt shows."""
        if tools := recorded_tools(info):
            return tools
        if not self._with_tools.shows_tools:
            return self._tools
        # Tools come before or after a system or user message, and a token there may hold some of each.
        sides = ("system", "user")
        text = unescape(
            "".join(
                turn.before * (turn.role in sides or last.role in sides) + "\0"
                for last, turn in pairwise([turns[0], *turns])
            )
        )
        if text not in self._offered:
            self._offered = {
                text: self._shown_tools(text, unescape("".join(t.before + t.text for t in turns)))
            }
        return self._offered[text]

    def _shown_tools(self, markup: str, whole: str) -> list[Schema] | None:
        known, written = markup_of(self._with_tools), written_schemas(markup)
        if not written and not known.offers_tools(markup):
            return None
        for tools in (self._tools, written):
            if tools and known.has_tools(whole, tools):
                return tools
        problem = (
            "are not the given ones" if self._tools else "are in a form that does not keep their schemas"
        )
        raise ValueError(f"the tools in its prompt {problem}. Pass those that it was played with as tools=.")


class _RowReader:
    """The messages that one row shows. ``said`` holds the contents of the replies in earlier rows."""

    def __init__(self, replies: ReplyReader, has_results: bool, said: set[str]) -> None:
        self._replies, self._template, self._markup = replies, replies.template, markup_of(replies.template)
        self._uses_tools, self._said = has_results or bool(replies.tools), said

    def read(self, turns: list[_Turn], images: list[PromptImage]) -> list[Message]:
        messages: list[Message] = []
        before = turns[0].before
        for turn, following in pairwise(turns):
            last = messages[-1]["role"] if messages else ""
            messages += (hidden := self._hidden_replies(last, before, turn.role))
            if turn.role == "assistant":
                reply, before = self._reply("assistant" if hidden else last, before, turn, following.before)
                if hidden and following.role == "tool" and "tool_calls" not in reply:
                    reply = messages.pop() | reply  # the template writes a reply's content after its calls
                messages.append(reply)
                continue
            text = unescape(turn.text)
            start, stop = self._markup.content(turn.role, before, text, following.before)
            content, before = text[start:stop], text[stop:] + following.before
            if turn.role == "tool" and self._markup.quotes_results:
                content = json.loads(f'"{content}"')
            at = 0 if turn.role == "system" and self._markup.moves_system else len(messages)
            messages.insert(at, {"role": turn.role, "content": self._markup.parts(content, images)})
        if images:
            raise ImageError("its images cannot be placed in its messages. Pass the processor that made it.")
        return messages + self._hidden_replies(messages[-1]["role"], before, "")

    def _reply(self, after_role: str, before: str, turn: _Turn, after: str) -> tuple[Message, str]:
        """The message, and what it leaves of the markup ``after`` its turn."""
        before = self._markup.split_turns(before)[-1]
        start = self._markup.reply_start(after_role, before)
        if start is None and turn.is_trained and after_role == "user":
            raise self._template.error("did not write these rows. Pass the tokenizer and template that did.")
        begun = "" if start is None else _without_closed_reasoning(before[start:])  # an open tag or a prefill
        if turn.finish == Finish.UNKNOWN and not turn.is_trained:  # its turn may hold its content alone
            text = self._markup.split_turns(turn.text + after)[0]
            after = after[max(len(text) - len(turn.text), 0) :]
        else:
            text = self._replies.decode(turn.ids, Piece(before, []), turn.finish)[0]
            text = self._markup.without_headers(text, leading=start is None)
        if turn.finish == Finish.STOP and (tag := unclosed_tag(begun + text)) and tag in begun:
            begun = begun.partition(tag)[2].lstrip()  # the model answered inside the template's open block
        message = self._parsed(begun + text, self._uses_tools)
        return message | ({} if turn.is_trained else {"weight": 0}), after

    def _hidden_replies(self, after_role: str, markup: str, next_role: str) -> list[Message]:
        """The replies that lie wholly in the markup between two turns. A role is "" at the row's edge."""
        *closed, last = self._markup.split_turns(markup)
        in_opening = after_role in ("", "system")  # where a template writes turns and sample calls of its own
        found = []
        for at, text in enumerate([*closed, last] if next_role in ("tool", "") else closed):
            if in_opening and not (self._markup.reply_header and self._markup.reply_header in text):
                continue
            start = self._markup.reply_start(after_role, text)
            message = self._parsed(body := _without_closed_reasoning(text[start:]), True)
            is_reply = start or (at == 0 and next_role and self._markup.is_left_open(after_role))
            if "tool_calls" in message:
                # Some templates write later calls with no header, and then nothing marks off a content.
                found.append(message | {"weight": 0} | ({"content": ""} if start is None else {}))
            elif is_reply and body and at < len(closed) and not in_opening:
                if message["content"] not in self._said:
                    shown = f"{unescape(body)!r:.80}"
                    raise ValueError(f"the untrained reply {shown} is unreadable. Pass parser=.")
                found.append(message | {"weight": 0})
        return found

    def _parsed(self, text: str, expects_calls: bool) -> Message:
        """The reply with its reasoning in its own field, since the tags around it are the template's."""
        message = self._replies._parse(text := unescape(text))
        if (calls := message.get("tool_calls")) and not expects_calls:
            # With no sign of tools, bare JSON is an answer, and so is a broken call.
            is_whole = all(isinstance(call["function"]["arguments"], dict) for call in calls)
            if not (is_whole and self._template.most_calls) or read_bare(text, ())[1]:
                message = {"role": "assistant", "content": text}
        reasoning, message["content"] = split_reasoning(message["content"])
        return message | {"reasoning_content": reasoning} if reasoning else message


def _without_closed_reasoning(begun: str) -> str:
    """The start of a reply without the empty block, or the lone closing tag, that turns reasoning off."""
    begun = without_empty_block(begun)
    tag = REASONING_TAG.match(begun.lstrip())
    if tag and tag[0][1] == "/":
        begun = begun.lstrip()[tag.end() :].lstrip()
    return begun if begun.strip() else ""


def _continuation(known: Sequence[Message], row: list[Message]) -> list[Message] | None:
    """What a later row adds to ``known``, or None if it holds another conversation.

    A template may rewrite or drop old replies and drop the system message, so only the others are compared.
    """
    old = list(_given(known))
    shown = list(_given(row))
    if len(shown) < len(old) or any(
        known[a]["content"] != row[b]["content"] for a, b in zip(old, shown, strict=False)
    ):
        return None
    systems = [[m["content"] for m in messages if m["role"] == "system"][:1] for messages in (known, row)]
    start = shown[len(old) - 1] + 1 if old else 0
    # Skip the row's copies of the replies that end ``known``.
    for _ in range(len(known) - 1 - old[-1] if old else 0):
        if start < len(row) and row[start]["role"] == "assistant":
            if row[start].get("weight") != 0:
                return None  # a second try at the same reply
            start += 1
    return row[start:] if systems[1] in ([], systems[0]) else None


def _shows_end(row: list[Message], known: list[Message]) -> bool:
    """Whether the row has the last message of ``known`` in the same place."""

    def said(message: Message) -> tuple[Any, ...]:
        return message["content"], [call["function"] for call in message.get("tool_calls", ())]

    return len(row) >= len(known) and said(row[len(known) - 1]) == said(known[-1])


def _given(messages: Sequence[Message]) -> Iterator[int]:
    return (at for at, message in enumerate(messages) if message["role"] in ("user", "tool"))


def _pair_calls(messages: list[Message]) -> None:
    """Give calls the ids that a ``Transcript`` gives, and each result those of the call in its place."""
    waiting: list[dict[str, Any]] = []
    for position, message in enumerate(messages):
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            for number, call in enumerate(waiting):
                call["id"] = f"c{position % 10**5:05}{number % 1000:03}"
        elif message["role"] == "tool" and waiting:
            call = waiting.pop(0)
            message |= {"name": call["function"]["name"], "tool_call_id": call["id"]}
