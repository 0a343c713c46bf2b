"""Fields that are set on rows after they were stored, and finding the rows that still lack one."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm_data.arguments import as_tensor, require_type
from llm_data.kernels.arrays import Ints
from llm_data.record.fields import coerce
from llm_data.record.table import COLUMNS
from llm_replay.encoding.chunk_store import ChunkStore
from llm_replay.encoding.constants import PARTIAL_GROUP
from llm_replay.encoding.schema import Batch
from llm_replay.samplers.readiness import has_field, whole_groups

Given = dict[str, Tensor | list[Tensor]]
"""By column: one value a key for a row column; for a token column, flat values or one tensor a key."""

_PAGE_ROWS = 4096


class Lacking(NamedTuple):
    """What ``lacking`` returns."""

    batch: Batch
    """Whole groups, oldest first. It has no rows if none lacks the field."""
    keys: Tensor
    """Each row's key, to pass to ``update``."""


def given_columns(
    count: int, reward: Any, advantage: Any, rows: Mapping[str, Any] | None, tokens: Mapping[str, Any] | None
) -> Given:
    """The arguments of ``update`` for ``count`` keys, checked, as tensors on the CPU."""
    given: Given = {}
    for name, values in (("reward", reward), ("advantage", advantage)):
        if values is not None:
            numbers = coerce(values, torch.float32, name).detach().cpu()
            if numbers.ndim > 1 or numbers.isinf().any():
                raise ValueError(
                    f"{name} needs one finite number a key, or NaN or None for a row that has none"
                )
            given[f"rows.{name}"] = numbers if numbers.ndim else numbers.repeat(count)
    for axis, fields in (("rows", rows), ("tokens", tokens)):
        require_type(axis, fields, Mapping | None, "a dict of extras by name")
        for name, values in (fields or {}).items():
            require_type(f"A name in {axis}", name, str, "a string")
            if axis == "rows" and name in ("reward", "advantage"):
                raise ValueError(f"rows= sets extras. Pass {name}= to set the row's own {name}.")
            if f"{axis}.{name}" in COLUMNS:
                raise ValueError(
                    f"{axis}= sets extras, and cannot change {axis}.{name}. Choose another name."
                )
            by_row = axis == "tokens" and isinstance(values, list | tuple) and any(map(_has_length, values))
            given[f"{axis}.extra.{name}"] = (
                [_plain(name, v) for v in values] if by_row else _plain(name, values)
            )
    if not given:
        raise TypeError("update needs a field to set: reward=, advantage=, rows= or tokens=")
    for key, values in given.items():
        if (key.startswith("rows.") or isinstance(values, list)) and len(values) != count:
            raise ValueError(f"There are {count} keys, and {key} has {len(values)} rows")
    return given


def _has_length(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _plain(name: str, values: Any) -> Tensor:
    if isinstance(values, list | tuple):
        values = [math.nan if value is None else value for value in values]
    tensor = as_tensor(name, values).detach().cpu()
    if not tensor.ndim:
        raise ValueError(f"{name} needs one value for each row or token, not one in all")
    return tensor


def lengths_of(chunks: ChunkStore, keys: Ints) -> Ints:
    """Each row's tokens, or -1 if it is no longer held."""
    live, lengths = keys >= chunks.index.head, np.full(len(keys), -1)
    lengths[live] = chunks.index.entries["tokens"][keys[live] - chunks.index.head]
    return lengths


def chosen_rows(given: Given, lengths: Ints, chosen: Sequence[int]) -> Given:
    """The values of some live rows, with one tensor a row in each token column."""
    picked: Given = {}
    for key, values in given.items():
        if isinstance(values, Tensor) and key.startswith("rows."):
            picked[key] = values[torch.tensor(chosen, dtype=torch.int64)]
            continue
        rows = values if isinstance(values, list) else _by_row(key, values, lengths)
        picked[key] = [rows[at] for at in chosen]
        for at in chosen:
            if len(rows[at]) != lengths[at]:
                raise ValueError(f"{key}, row {at}: it has {len(rows[at])} values for {lengths[at]} tokens")
    return picked


def _by_row(key: str, flat: Tensor, lengths: Ints) -> list[Tensor]:
    """Evicted rows' lengths are unknown. If they lie side by side, they take what the others leave over."""
    gone, sizes = np.flatnonzero(lengths < 0), lengths.clip(min=0)
    spare = len(flat) - int(sizes.sum())
    if spare < 0 or (spare and not len(gone)):
        raise ValueError(f"{key} needs one value for each of the rows' {sizes.sum()} tokens, not {len(flat)}")
    if len(gone) and gone[-1] - gone[0] >= len(gone):
        raise ValueError(
            f"Rows were evicted from among these keys, so the flat values of {key} cannot be matched to the "
            "others. Pass one tensor a row: values.split(batch.lengths.tolist())."
        )
    sizes[gone[:1]] = spare
    return list(flat.split(sizes.tolist()))


def stored_update(chunks: ChunkStore, keys: Ints, given: Given) -> tuple[Ints, dict[str, Tensor]]:
    """What to give the storage: live keys, once each, and flat columns of the stored types."""
    if chunks.schema and not chunks.schema.has_tokens:
        raise ValueError("Only rows of Trajectories take late fields, and this buffer holds TensorDicts")
    lengths = lengths_of(chunks, keys)
    last = {key: at for at, key in enumerate(keys.tolist()) if lengths[at] >= 0}
    if not last or chunks.schema is None:
        return np.arange(0), {}
    stored = {column.name: column for column in chunks.schema.columns}
    columns = {}
    for key, values in chosen_rows(given, lengths, list(last.values())).items():
        columns[key] = flat = torch.cat(values) if isinstance(values, list) else values
        if column := stored.get(key):
            columns[key] = coerce(flat, column.dtype, key)
            if flat.shape[1:] != column.shape:
                raise ValueError(f"{key} has items of shape {list(column.shape)}, not {list(flat.shape[1:])}")
    keys = np.array(list(last))
    return _over_episodes(chunks, keys, columns) if "rows.reward" in columns else (keys, columns)


def _over_episodes(
    chunks: ChunkStore, keys: Ints, columns: dict[str, Tensor]
) -> tuple[Ints, dict[str, Tensor]]:
    """A reward is its episode's, so one that is given for one row goes to the episode's other rows too."""
    around, groups = _rows_around(chunks, keys)
    episodes = chunks.read(around, ["rows.episode_id"])["rows.episode_id"].numpy()
    labels = np.unique(np.stack([groups, episodes]), axis=1, return_inverse=True)[1].ravel()
    own, rewards = labels[around.searchsorted(keys)], columns["rows.reward"].numpy()
    by_episode = np.zeros(len(around), np.float32)
    by_episode[own] = rewards
    if (differs := ~np.isclose(by_episode[own], rewards, 0, 0, equal_nan=True)).any():
        first, second = rewards[differs][0], by_episode[own][differs][0]
        raise ValueError(f"An episode has one reward, but two of its rows were given {first} and {second}")
    reached = np.isin(labels, own)
    if reached.sum() == len(keys):
        return keys, columns
    if len(columns) > 1:
        raise ValueError(
            "These keys leave out rows of an episode, which would get its reward but no other field. "
            "Pass all its rows, or set the reward in a call of its own."
        )
    return around[reached], {"rows.reward": torch.from_numpy(by_episode[labels[reached]])}


def _rows_around(chunks: ChunkStore, keys: Ints) -> tuple[Ints, Ints]:
    """The keys of every row that may share an episode with one of ``keys``, and a label for its group.

    They lie side by side, unless a write began in the middle of an episode. Only then are all rows searched.
    """
    index, around = chunks.index, whole_groups(chunks.index, keys)
    parts = around[0] + np.flatnonzero(index.entries["flags"][around[0] - index.head :] & PARTIAL_GROUP)
    if not len(parts) or not chunks.read(parts, ["rows.segment"])["rows.segment"].any():
        return around, (index.group_rows[around - index.head] > 0).cumsum()
    groups = chunks.read(np.arange(index.head, index.tail), ["rows.group_id"])["rows.group_id"].numpy()
    places = np.flatnonzero(np.isin(groups, groups[keys - index.head]))
    return places + index.head, groups[places]


class Backlog:
    """Finds the groups that lack a field, without looking again at the older ones that have it."""

    def __init__(self) -> None:
        self._history = ""
        self._done_before: dict[str, int] = {}
        self._leases: dict[str, dict[int, float]] = {}
        """For each field, when each group that was handed out may be handed out again."""

    def find(self, chunks: ChunkStore, field: str, most: int | None) -> Ints:
        """The first keys of the oldest such groups that are under no lease."""
        if self._history != chunks.history:
            self._history, self._done_before, self._leases = chunks.history, {}, {}
        index, now = chunks.index, time.monotonic()
        leases = self._leases[field] = {k: end for k, end in self._leases.get(field, {}).items() if end > now}
        found: list[int] = []
        first = max(self._done_before.get(field, 0), index.head)
        for start in range(first, index.tail, _PAGE_ROWS):
            keys = np.arange(start, min(start + _PAGE_ROWS, index.tail))
            lacking = keys[~has_field(chunks, keys, field)]
            if start == first:
                first = self._done_before[field] = int(lacking[0] if len(lacking) else keys[-1] + 1)
            if len(lacking):
                rows = whole_groups(index, lacking)
                firsts = rows[index.group_rows[rows - index.head] > 0].tolist()
                found += [key for key in firsts if key not in leases and key not in found[-1:]]
            if most and len(found) >= most:
                break
        return np.array(found[:most], np.int64)

    def lease(self, field: str, firsts: Ints, seconds: float) -> None:
        self._leases.setdefault(field, {}).update(dict.fromkeys(firsts.tolist(), time.monotonic() + seconds))
