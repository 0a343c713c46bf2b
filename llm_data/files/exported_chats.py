"""``to_chats`` and ``write_chats``: episodes as messages, which belong to no tokenizer or template."""

import gzip
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import isnan
from pathlib import Path
from typing import Any

from llm_data.chat.messages import Message, Schema, tool_schemas
from llm_data.chat.parsing import Parser
from llm_data.chat.recovery import TOOLS_KEY, Conversation, EpisodeReader, recorded_tools
from llm_data.durable import replacing
from llm_data.files.curating import episode_row_lists
from llm_data.files.forms import Chat
from llm_data.files.writing import Batches, Buffer, PathLike, each_batch
from llm_data.objectives.episodes import require_whole_episodes
from llm_data.record.grouping import rejected_rows, trained_per_row
from llm_data.record.trajectories import Trajectories, require_batch
from llm_data.unicode import utf8

SUFFIXES = (".jsonl", ".jsonl.gz")
Tools = Sequence[Schema | Callable[..., Any]]


def to_chats(
    batch: Trajectories,
    tokenizer: Any,
    *,
    tools: Tools | None = None,
    template_options: Mapping[str, Any] | None = None,
    parser: Parser | None = None,
) -> list[Chat]:
    """The inverse of ``tokenize_chats``: a ``Chat`` for each episode, or for each preference pair.

    Calls are in ``tool_calls`` and reasoning is in ``reasoning_content``. A reply that the episode does not
    train has ``"weight": 0``, and an episode that trains none is left out. A chat's ``info`` has the
    episode's ``reward`` and ``info``, or a pair's ``score_chosen`` and ``score_rejected``.

    Args:
        batch: Whole episodes, from a collector, a ``Transcript`` or ``tokenize_chats``.
        tokenizer: The tokenizer or processor that made them.
        tools: Their tools, if neither the prompt nor ``info["tools"]`` holds the schemas. An error says so.
        template_options: As when they were made. Only a ``chat_template`` among them is essential.
        parser: As when they were made.
    """
    return list(
        _chats(require_batch(batch), EpisodeReader(tokenizer, tool_schemas(tools), template_options, parser))
    )


def write_chats(
    batches: Batches,
    path: PathLike,
    tokenizer: Any,
    *,
    tools: Tools | None = None,
    template_options: Mapping[str, Any] | None = None,
    parser: Parser | None = None,
    json_arguments: bool = False,
) -> int:
    """Write what ``to_chats`` gives as JSON lines, and return the number of records.

    A record has OpenAI's ``messages`` and ``tools``. A pair's has TRL's ``prompt``, ``chosen`` and
    ``rejected`` in place of ``messages``.

    Args:
        batches: A batch, a replay buffer, or an iterable of batches, each of whole episodes.
        path: A name that ends in .jsonl or .jsonl.gz. It appears whole or not at all.
        tokenizer: As in ``to_chats``.
        tools: As in ``to_chats``.
        template_options: As in ``to_chats``.
        parser: As in ``to_chats``.
        json_arguments: Write a call's arguments as a string of JSON, as OpenAI's API wants. Chat templates,
            and so TRL, want the default: an object.
    """
    path, count = Path(path), 0
    if not path.name.lower().endswith(SUFFIXES):
        raise ValueError(f"the name {path.name!r} must end in {' or '.join(SUFFIXES)}")
    reader = EpisodeReader(tokenizer, tool_schemas(tools), template_options, parser)
    opener: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else open
    with replacing(path) as draft, opener(draft, "wb") as file:
        for batch in _whole_groups(batches):
            for chat in _chats(batch, reader):
                record = _record(chat, json_arguments)
                file.write(utf8(json.dumps(record, ensure_ascii=False) + "\n"))
                count += 1
    return count


def _whole_groups(batches: Batches) -> Iterable[Trajectories]:
    """A buffer's pages may end inside a group, so the last group of each joins the next."""
    if not isinstance(batches, Buffer):
        yield from each_batch(batches)
        return
    held: list[Trajectories] = []
    for page in filter(len, each_batch(batches)):
        page = Trajectories.cat([*held, page])
        is_last = page.rows.group_id == page.rows.group_id[-1]
        held = [page[is_last]]
        yield page[~is_last]
    yield from held


def _chats(batch: Trajectories, reader: EpisodeReader) -> Iterator[Chat]:
    batch = batch.detach().cpu()
    require_whole_episodes(batch, "its conversation")
    trained, group = trained_per_row(batch).tolist(), batch.rows.group_id.tolist()
    rejected = rejected_rows(batch).tolist()
    episodes = [rows for rows in episode_row_lists(batch) if any(trained[row] for row in rows)]
    sides: dict[int, tuple[list[list[int]], ...]] = {}
    for rows in episodes:
        sides.setdefault(group[rows[0]], ([], []))[rejected[rows[0]]].append(rows)
    # A pair that was drawn twice is two pairs in one group.
    others = {one[0]: other for both in sides.values() for one, other in zip(*both, strict=False)}
    paired = {other[0] for other in others.values()}
    rewards = [float(str(reward)) for reward in batch.rows.reward.numpy()]  # 0.7, and not 0.699999988

    def read(rows: list[int]) -> list[Conversation]:
        try:
            return reader.read(batch[rows])
        except ValueError as error:
            raise type(error)(f"Row {rows[0]}: {error}") from error

    for rows in episodes:
        first, other, info = rows[0], others.get(rows[0]), batch.info[rows[0]]
        if first in paired:
            continue
        if recorded_tools(info):
            info = {key: value for key, value in info.items() if key != TOOLS_KEY}
        columns = {"info": info} if info else {}
        if other is None:
            columns = columns if isnan(rewards[first]) else {"reward": rewards[first]} | columns
            columns = columns | {"label": False} if rejected[first] else columns  # as in a KTO data set
            yield from (Chat(messages, tools=tools, info=dict(columns)) for messages, tools in read(rows))
        else:
            (chosen, *more), (worse, *more_worse) = read(rows), read(other)
            if more or more_worse or chosen.tools != worse.tools:
                raise ValueError(
                    f"Rows {first} and {other[0]}: a pair needs one conversation a side, with the same tools"
                )
            columns = {"score_chosen": rewards[first], "score_rejected": rewards[other[0]]} | columns
            yield Chat(chosen.messages, tools=chosen.tools, info=columns, rejected=worse.messages)


def _record(chat: Chat, json_arguments: bool) -> dict[str, Any]:
    parts = {"messages": chat.messages}
    if chat.rejected is not None:
        shared = next(
            at
            for at, (one, other) in enumerate(zip(chat.messages, chat.rejected, strict=False))
            if one != other or (one["role"] == "assistant" and one.get("weight") != 0)
        )
        parts = {
            "prompt": chat.messages[:shared],
            "chosen": chat.messages[shared:],
            "rejected": chat.rejected[shared:],
        }
    record = {
        name: [_written(m, json_arguments) for m in messages] for name, messages in parts.items() if messages
    }
    return record | ({"tools": chat.tools} if chat.tools else {}) | chat.info


def _written(message: Message, json_arguments: bool) -> Message:
    for call in message.get("tool_calls", ()) if json_arguments else ():
        if not isinstance(arguments := call["function"]["arguments"], str):
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return message
