"""Finished conversations to ``Trajectories``, with no need for generation markers in the template."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from math import nan
from typing import Any, NamedTuple

from llm_data.chat.codec import Encoded
from llm_data.chat.images import Fetch, image_urls
from llm_data.chat.message_markup import writes_schemas
from llm_data.chat.messages import Schema, copy_messages, tool_schemas
from llm_data.chat.placing import ShownImage, find_images, shown_images
from llm_data.chat.rows import EpisodeRows, join_episodes, new_id
from llm_data.chat.spans import Piece, Span, cut_pieces
from llm_data.chat.template import Template, template_for
from llm_data.chat.written import chat_rows
from llm_data.record.fields import Finish
from llm_data.record.trajectories import Trajectories

_EPISODES_AT_ONCE, _CHUNKS_AHEAD = 32, 8


class _Draft(NamedTuple):
    """An episode that only has to be tokenised."""

    rows: list[tuple[str, list[Span]]]
    images: list[ShownImage]
    template: Template
    fields: dict[str, Any]
    info: Any


def tokenize_chats(
    chats: Iterable[Any],
    tokenizer: Any,
    *,
    tools: Sequence[Schema | Callable[..., Any]] | None = None,
    template_options: Mapping[str, Any] | None = None,
    fetch: Fetch | None = None,
) -> Trajectories:
    """What ``llm_data.tokenize_chats`` does once it has read its source into ``Chat`` objects."""
    episodes = []
    for chunk, encoded in _encoded(_drafts(chats, tokenizer, tool_schemas(tools), template_options, fetch)):
        for draft in chunk:
            rows: list[Sequence[Piece]] = [
                cut_pieces(text, next(encoded), spans) for text, spans in draft.rows
            ]
            episodes.append(EpisodeRows(rows, draft.fields, info=draft.info))
            if draft.images and (processor := draft.template.processor):
                ids = ([token for piece in row for token in piece.ids] for row in rows)
                episodes[-1].images = [find_images(row, draft.images, processor) for row in ids]
    return join_episodes(episodes)


def _encoded(drafts: Iterator[_Draft]) -> Iterator[tuple[list[_Draft], Iterator[Encoded]]]:
    """Chunks of drafts with their rows' ids. The tokenizer frees the GIL, so it runs beside rendering."""
    started: deque[tuple[list[_Draft], Iterator[Encoded]]] = deque()
    with ThreadPoolExecutor(_CHUNKS_AHEAD) as pool:
        while chunk := list(islice(drafts, _EPISODES_AT_ONCE)):
            rows = [(text, _reply_edges(spans)) for draft in chunk for text, spans in draft.rows]
            run = pool.map if len(chunk) == _EPISODES_AT_ONCE else map  # a few chats are not worth a thread
            started.append((chunk, chain.from_iterable(run(chunk[0].template.codec.encode_rows, [rows]))))
            if len(started) > _CHUNKS_AHEAD:
                yield started.popleft()
        yield from started


def whole_chat_ids(messages: Iterable[Mapping[str, Any]], tokenizer: Any) -> list[int]:
    """The ids of a conversation as the template renders it, with special tokens in its text kept plain."""
    template, copies = template_for(tokenizer, None, None), copy_messages(messages)
    if image_urls(copies):
        raise ValueError("The conversation has an image, but this model is given only text")
    prepared = [template.prepare(message) for message in copies]
    return template.codec.encode(template.render(prepared, template.variables(None), prompt=False), None).ids


def _drafts(
    chats: Iterable[Any],
    tokenizer: Any,
    tools: list[Schema] | None,
    options: Mapping[str, Any] | None,
    fetch: Fetch | None,
) -> Iterator[_Draft]:
    templates: dict[bool, Template] = {}  # a tokenizer may have a second template for tools
    for number, chat in enumerate(chats):
        sides = (
            [(chat.messages, nan)] if chat.rejected is None else [(chat.messages, 1.0), (chat.rejected, 0.0)]
        )
        group = {"group_id": new_id(), "group_size": len(sides), "finish": Finish.STOP}
        if chat.is_rejected:
            group["rejected"] = True
        try:
            schemas = tool_schemas(chat.tools) or tools
            if bool(schemas) not in templates:
                templates[bool(schemas)] = template_for(tokenizer, schemas, options)
            template = templates[bool(schemas)]
            variables, info = template.variables(schemas), chat.info
            if schemas and not writes_schemas(template):  # then an export cannot read them from the ids
                info = {"tools": schemas} | info
            for messages, reward in sides:
                prepared = [template.prepare(message, at, fetch) for at, message in enumerate(messages)]
                rows = chat_rows(template, prepared, variables)
                fields = group | {"episode_id": new_id(), "reward": reward}
                images = shown_images(prepared) if template.processor else []
                yield _Draft(rows, images, template, fields, info or None)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{chat.place or f'Chat {number}'}: {error}") from error


def _reply_edges(spans: list[Span]) -> list[int]:
    """No token may cross these: a model starts its reply at a token's edge."""
    return [edge for span in spans if span.sample for edge in (span.start, span.stop)]
