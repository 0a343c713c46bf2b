"""Finished conversations to ``Trajectories``, with no need for generation markers in the template."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import nan
from typing import Any, NamedTuple

from llm_data.chat.layout import Piece, Rendering, Sample, Span, cut_pieces
from llm_data.chat.messages import Message, Schema, copy_messages
from llm_data.chat.reasoning import closing_tag, opened_by, reasoning_of, without_empty_block
from llm_data.chat.rows import EpisodeRows, join_episodes, new_id
from llm_data.chat.template import Template, template_for, tool_schemas
from llm_data.record.fields import Finish, Role
from llm_data.record.trajectories import Trajectories

_WRITTEN = Sample(nan, -1, Finish.STOP)


class _Reply(NamedTuple):
    message: int
    context: str
    text: str


class _Row(NamedTuple):
    text: str
    messages: int
    """How many messages come before the reply that ends the row, or all if the template ends it."""
    replies: dict[int, Span]


def tokenize_chats(
    chats: Iterable[Any],
    tokenizer: Any,
    *,
    tools: Sequence[Schema | Callable[..., Any]] | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> Trajectories:
    """One episode a chat, with the mask true on each assistant message and its stop token.

    A chat is one row, with the ids of ``apply_chat_template``, unless the template rewrites earlier turns.
    Then it is several, so that each reply is trained after the context that a model would have had. An
    assistant message with ``"weight": 0`` is not trained. A preference pair becomes a group of two episodes,
    with rewards 1 and 0.

    Args:
        chats: chats from ``read_chats``, lists of messages, or dicts of "messages" and other columns.
        tokenizer: a transformers tokenizer with a chat template.
        tools: for the chats that bring none of their own.
        template_options: variables for the template, or a ``chat_template``.
    """
    shared_tools = tool_schemas(tools)
    templates: dict[bool, Template] = {}
    episodes = []
    for number, chat in enumerate(chats):
        sides, own_tools, info = _parts(chat)
        schemas = tool_schemas(own_tools) or shared_tools
        if bool(schemas) not in templates:  # a tokenizer may have a second template for tools
            templates[bool(schemas)] = template_for(tokenizer, schemas, template_options)
        group = {"group_id": new_id(), "group_size": len(sides)}
        for messages, reward in sides:
            try:
                rows = _chat_rows(templates[bool(schemas)], copy_messages(messages), schemas)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{getattr(chat, 'place', None) or f'Chat {number}'}: {error}") from error
            fields = group | {"episode_id": new_id(), "reward": reward, "finish": Finish.STOP}
            episodes.append(EpisodeRows(rows, fields, info=info or None))
    return join_episodes(episodes)


def whole_chat_ids(messages: Iterable[Mapping[str, Any]], tokenizer: Any) -> list[int]:
    """The ids of a conversation as the template renders it, with special tokens in its text kept plain."""
    template = template_for(tokenizer, None, None)
    prepared = [template.prepare(message) for message in copy_messages(messages)]
    return template.codec.encode(template.render(prepared, None, prompt=False), None).ids


def _parts(chat: Any) -> tuple[list[tuple[Any, float]], Any, Any]:
    """A chat's conversations with their rewards, its tools and its other columns."""
    if isinstance(chat, Mapping) and "messages" in chat:
        info = {key: value for key, value in chat.items() if key not in ("messages", "tools")}
        return [(chat["messages"], nan)], chat.get("tools"), info
    messages, rejected = getattr(chat, "messages", chat), getattr(chat, "rejected", None)
    sides = [(messages, nan)] if rejected is None else [(messages, 1.0), (rejected, 0.0)]
    return sides, getattr(chat, "tools", None), getattr(chat, "info", None)


def _chat_rows(
    template: Template, messages: list[Message], tools: list[Schema] | None
) -> list[Sequence[Piece]]:
    if not messages:
        raise ValueError("there are no messages")
    messages = [template.prepare(message) for message in messages]
    trained = [i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0]
    # From the last reply back, each joins the latest row if it stands there in its own context.
    rows = [_Row(template.render(messages, tools, prompt=False), len(messages), {})]
    for index in reversed(trained):
        reply = _reply(template, messages, index, tools)
        forms = (reply.text, without_empty_block(reply.text))
        text = next((text for text in forms if rows[-1].text.startswith(reply.context + text)), None)
        if text is None:
            text = reply.text
            rows.append(_Row(reply.context + text, index, {}))
        start = len(reply.context)
        rows[-1].replies[index] = Span(start, start + len(text), index, Role.ASSISTANT, _WRITTEN)
    return [_pieces(template, messages, tools, row) for row in reversed(rows) if row.replies or not trained]


def _reply(template: Template, messages: list[Message], index: int, tools: list[Schema] | None) -> _Reply:
    context, text = template.split_reply(messages[: index + 1], tools)
    reasoning = reasoning_of(messages[index]).strip()
    if reasoning and reasoning not in text:
        prompt = template.render(messages[:index], tools, prompt=True) if index else ""
        if opened := opened_by(prompt):  # it asks for reasoning, but never writes any back
            context, text = prompt, f"{reasoning}\n{closing_tag(opened)}\n\n{text.lstrip()}"
        else:
            warnings.warn(str(template.error("leaves out reasoning, so it is not trained.")), stacklevel=1)
    if not template.frame.closer and index + 1 < len(messages):
        is_call = messages[index + 1]["role"] == "tool"
        text += template.frame.before_tool if is_call else template.frame.before_user
    return _Reply(index, context, text)


def _pieces(
    template: Template, messages: list[Message], tools: list[Schema] | None, row: _Row
) -> list[Piece]:
    is_whole, shown = row.messages == len(messages), messages[: row.messages]
    text = row.text if is_whole or not shown else template.render(shown, tools, prompt=True)
    earlier = [i for i in range(min(row.replies, default=0)) if messages[i]["role"] == "assistant"]
    rendering = Rendering(template, shown, tools, not is_whole, text)
    spans = rendering.spans(0, 0, 1 + max(earlier, default=-1), row.replies)
    return cut_pieces(template.codec, row.text, spans, None)
