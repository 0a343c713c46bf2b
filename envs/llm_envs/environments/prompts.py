"""Prompts from a list, a file or a data set. They are addressed by position, so any worker finds any one."""

import copy
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from llm_data.chat.messages import clone, plain, tool_schemas
from llm_data.files.chats import read_chats
from llm_data.files.forms import Chat, Form
from llm_envs.environments.protocol import Prompt, as_messages
from llm_envs.hashing import stable_hash

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]

_FORM = Form({})


def read_prompts(source: Source) -> list[Prompt]:
    """Every prompt of ``source``, checked now and not hours into a run.

    A file or a data set holds conversations, whose final reply is left out. A list holds the prompts as
    they are to be used, where a final assistant message is a prefill.
    """
    if isinstance(source, Mapping):
        raise TypeError(f"Expected prompts, got a mapping with the keys {list(source)}. Pick one split.")
    is_table = hasattr(source, "with_format")
    entries: Any = read_chats(source) if isinstance(source, str | os.PathLike) else source
    prompts = []
    for number, entry in enumerate(entries.with_format(None) if is_table else entries):
        try:
            prompts.append(_from_record(entry) if is_table else _from_entry(entry))
        except (TypeError, ValueError) as error:
            raise type(error)(f"Prompt {number}: {error}") from None
    if not prompts:
        raise ValueError("There are no prompts")
    return prompts


def _from_entry(entry: Any) -> Prompt:
    if isinstance(entry, Prompt):
        return entry
    if isinstance(entry, Chat):
        return Prompt(as_messages(entry.prompt), entry.info, tools=entry.tools)
    if not isinstance(entry, Mapping):
        return Prompt(as_messages(entry), {})
    if "messages" in entry:
        info = {name: value for name, value in entry.items() if name not in ("messages", "tools")}
        return Prompt(as_messages(entry["messages"]), info, tools=tool_schemas(entry.get("tools")))
    if "role" in entry and "content" in entry:
        raise ValueError("this is a single message. A prompt is a list of messages, so put it in one.")
    return _from_record(entry)


def _from_record(record: Mapping[str, Any]) -> Prompt:
    """A record with the usual columns of a conversation, or else one with columns alone."""
    if not _FORM.fits(list(record)):
        return Prompt([], dict(record))
    return _from_entry(_FORM.read(record))


def copy_prompt(prompt: Prompt, seed: int) -> Prompt:
    """A copy for one episode, which may change it."""
    tools = prompt.tools and plain(prompt.tools)
    return Prompt(list(map(clone, prompt.messages)), copy.deepcopy(prompt.info), tools=tools, seed=seed)


def prompt_id(prompt: Prompt) -> int:
    """A hash of the content, which is the same in every epoch, worker and run."""
    return stable_hash(json.dumps(prompt.messages or plain(prompt.info)))
