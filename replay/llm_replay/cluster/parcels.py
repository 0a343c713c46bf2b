"""Rows on their way between processes. They travel encoded, so a prompt is sent once for its group."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_128

from llm_data.kernels.arrays import Ints
from llm_data.record.grouping import leaders
from llm_data.record.trajectories import Trajectories
from llm_replay.encoding.batches import flatten
from llm_replay.encoding.schema import Batch
from llm_replay.encoding.wire import Encoded, from_wire, to_wire, write_to_wire
from llm_replay.joining import joined_rows

_DIGESTED = ("rows.group_id", "rows.episode_id", "rows.segment", "rows.reward", "offsets", "tokens.ids")


class Parcels(NamedTuple):
    """The rows of a read: one encoded batch for each actor that had some, or a reference to one."""

    encoded: list[Any]
    owners: Ints
    """For each row, the number of its shard."""

    @classmethod
    def of(cls, encoded: Encoded) -> "Parcels":
        return cls([encoded], np.arange(0))

    def unpack(self, fetch: Callable[[Any], Encoded]) -> Batch:
        parts = [from_wire(part if isinstance(part, Encoded) else fetch(part)) for part in self.encoded]
        return joined_rows(parts, self.owners)


class Part(NamedTuple):
    """Whole groups of a write, for one shard."""

    encoded: Any
    rows: int
    digest: bytes | None
    """The same for the same episodes, so that a repeat is known. Equal TensorDicts are no repeat."""
    shard: int | None
    """Where it must go, if it matters."""


class Write(NamedTuple):
    parts: list[Part]
    fields: str
    """The batch's columns with their types and shapes."""
    empty: Encoded
    """The batch with no rows, with which a shard can check those."""
    has_tokens: bool
    largest_group: tuple[int, int]
    """The most rows, and the most tokens, in one group."""


def split_write(batch: Batch, shards: int, put: Callable[[Encoded], Any]) -> tuple[Write, Ints]:
    """The batch in up to one part a shard, and the rows in the order in which the parts hold them."""
    tensors, count = flatten(batch), len(batch)
    groups, homes, largest = np.arange(count), None, (1, 0)
    if isinstance(batch, Trajectories) and count:
        batch = Trajectories.from_columns(tensors)
        if shards > 1:
            batch.validate()  # Otherwise one shard could refuse its part after another had stored its own.
        _, firsts, groups = np.unique(leaders(batch.rows.group_id), return_index=True, return_inverse=True)
        largest = int(np.bincount(groups).max()), int(np.bincount(groups, batch.lengths.numpy()).max())
        if (batch.rows.segment == 0).sum() < batch.rows.group_size[firsts].clamp(min=1).sum():
            homes = batch.rows.group_id.numpy() % shards  # The rest of a group must reach the same shard.
    owners = groups * shards // (groups.max(initial=0) + 1) if homes is None else homes
    order = np.lexsort((groups, owners))
    if (order[1:] < order[:-1]).any():
        batch = batch[torch.from_numpy(order)]
    parts = []
    for start, stop in pairwise([*np.flatnonzero(np.diff(owners[order], prepend=-1)).tolist(), count]):
        rows, home = batch[start:stop], None if homes is None else int(homes[order[start]])
        parts.append(Part(put(write_to_wire(rows)), stop - start, _digest(rows), home))
    fields = str([(name, values.dtype, values.shape[1:]) for name, values in tensors.items()])
    return Write(parts, fields, to_wire(batch[:0]), isinstance(batch, Trajectories), largest), order


def _digest(batch: Batch) -> bytes | None:
    if not isinstance(batch, Trajectories):
        return None
    columns, digest = batch.columns(), xxh3_128()
    for name in _DIGESTED:
        digest.update(columns[name].contiguous().numpy().data)
    return digest.digest()
