"""What every storage does: widen the schema, keep groups whole, and evict the oldest."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from llm_data.kernels.arrays import Ints
from llm_data.record.checks import check_layout
from llm_data.record.trajectories import Trajectories
from llm_replay.arguments import whole_number
from llm_replay.disk import checkpoint
from llm_replay.disk.reader import StoreReader
from llm_replay.encoding.batches import build, flatten
from llm_replay.encoding.capacity import Capacity
from llm_replay.encoding.chunk_store import ChunkStore
from llm_replay.encoding.encode import Chunk
from llm_replay.encoding.files import encode_files
from llm_replay.encoding.groups import encode_groups
from llm_replay.encoding.schema import Batch, Schema, Tensors
from llm_replay.encoding.state import State
from llm_replay.encoding.updating import update_of
from llm_replay.encoding.wire import (
    Encoded,
    check_intact,
    from_wire,
    places_of,
    stored_to_wire,
    to_wire,
    write_from_wire,
)
from llm_replay.encoding.writes import Attachment, Write
from llm_replay.errors import Closed
from llm_replay.storages.devices import CPU, batch_on


def checked_capacity(max_size: int | None, max_tokens: int | None) -> Capacity:
    if max_size is None and max_tokens is None:
        raise ValueError("A storage needs a capacity: max_size in rows, max_tokens, or both")
    return Capacity(whole_number("max_size", max_size), whole_number("max_tokens", max_tokens))


class Storage(ABC):
    """Where a ``ReplayBuffer`` keeps its rows. ``len`` gives their number."""

    # The other members are for buffers, which hold ``lock`` around each call.
    _PUBLIC = ("__len__", "device", "max_size", "max_tokens", "path")

    def __init__(self, chunks: ChunkStore, capacity: Capacity, device: torch.device = CPU) -> None:
        self.chunks, self.capacity = chunks, capacity
        self.device = device
        """Where batches are read to."""
        self.gives_encoded = False
        """Set in an actor, whose batches go to another process."""
        self.is_closed = False

    @property
    def max_size(self) -> int | None:
        """The capacity in rows, or None if only tokens are counted."""
        return self.capacity.max_size

    @property
    def max_tokens(self) -> int | None:
        """The capacity in tokens, or None if only rows are counted."""
        return self.capacity.max_tokens

    def __len__(self) -> int:
        return len(self.chunks.index)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rows={len(self)}, {self.capacity})"

    @cached_property
    def lock(self) -> threading.Condition:
        """Held by every buffer over this storage. It is made late, so that a new storage can be pickled."""
        return threading.Condition()

    def check_open(self) -> None:
        if self.is_closed:
            raise Closed("This buffer is closed")

    def write(self, batch: Batch | Encoded, version: int | None, accept: Callable[[Schema], None]) -> Ints:
        """Add all of the batch, or none if it or ``accept`` objects to its schema. Returns its rows' keys."""
        held, first_key = self.chunks.schema, self.chunks.index.tail
        if isinstance(batch, Encoded):
            check_intact(batch)
            schema = held.with_columns({}) if held else batch.schema
            if batch.checksum is not None and schema == batch.schema:
                self._accept(schema, accept)
                self._append(schema, *write_from_wire(batch, first_key), version)
                return first_key + places_of(batch.rows)
            batch = from_wire(batch)
        tensors = flatten(batch)
        if held is None and isinstance(batch, Trajectories):
            check_layout(tensors)
        schema = Schema.of(batch, tensors) if held is None else held.for_batch(batch, tensors)
        self._accept(schema, accept)
        if not len(batch):
            return np.arange(0)
        chunk, places = encode_groups(schema, tensors, len(batch))
        self._append(schema, chunk, encode_files(schema, tensors, first_key + len(places)), version)
        return first_key + places

    def _accept(self, schema: Schema, accept: Callable[[Schema], None]) -> None:
        accept(schema)
        if self.capacity.max_tokens and not schema.has_tokens:
            raise ValueError(
                "A TensorDict has no tokens to count. Give this storage max_size, not max_tokens."
            )

    def _append(self, schema: Schema, chunk: Chunk, files: list[Attachment], version: int | None) -> None:
        if version is not None:
            chunk.entries["version"][chunk.entries["version"] < 0] = version
            chunk = chunk._replace(newest=max(chunk.newest, version))
        index = self.chunks.index
        self.chunks.append(
            Write(schema, index.tail, self.capacity.head_after(index, chunk.entries), chunk, files)
        )

    def update(self, keys: Ints, columns: Tensors) -> None:
        """Give the live rows ``keys`` these columns, laid out as in a batch of those rows: all, or none."""
        if len(keys) and columns:
            self.chunks.append(update_of(self.chunks, keys, columns))

    def decoded(self, keys: Ints) -> Batch:
        """The live rows ``keys``, as a new batch on the CPU. A TensorDict takes the shape of ``keys``."""
        schema = self.chunks.schema
        if schema is None:
            return Trajectories.from_lists([], []).cpu()
        return build(schema, self.chunks.read(keys.ravel()), keys.shape)

    def read(self, keys: Ints) -> Batch:
        """The live rows ``keys``, for ``deliver``."""
        if self.gives_encoded and self.chunks.schema:
            return stored_to_wire(self.chunks, keys)
        return self.decoded(keys)

    def deliver(self, batch: Batch) -> Batch:
        """Rows as the caller gets them. Call it on the caller's thread, whose CUDA stream takes the copy."""
        if self.gives_encoded:
            return batch if isinstance(batch, Encoded) else to_wire(batch)
        return batch if self.device == CPU else batch_on(self.device, batch)

    def summary(self, keys: Ints) -> Tensors:
        """On the CPU."""
        schema, index = self.chunks.schema, self.chunks.index
        names = [column.name for column in schema.columns if column.axis == "rows"] if schema else []
        tensors = self.chunks.read(keys, names) if schema else {}
        entries = index.entries[keys - index.head]
        known = {"lengths": entries["tokens"].astype(np.int64), "version": entries["version"].copy()}
        return {name: torch.from_numpy(values) for name, values in known.items()} | {
            name: tensors[name] for name in names
        }

    @property
    def keeps_state(self) -> bool:
        """Whether ``keep_state`` and ``log_change`` do anything."""
        return False

    def keep_state(self, state: State) -> None:  # noqa: B027
        """Commit the sampler's state to a store on disk, in place of the last one and its changes."""

    def log_change(self, change: Ints) -> None:  # noqa: B027
        """Commit a change to the state that was kept last."""

    def kept_state(self) -> tuple[State, list[Ints]] | None:
        """The state that was kept last, and the changes to it, oldest first."""
        return None

    def save(self, folder: Path, state: State) -> None:
        checkpoint.save(self.chunks, self.capacity, state, folder)

    def load(self, source: StoreReader) -> None:
        """Hold the checkpoint's rows in place of these, or raise and change nothing."""
        index = source.index
        if not self.capacity.holds(index):
            raise ValueError(
                f"{source.folder} holds {len(index)} rows and {index.tokens} tokens, "
                f"too many for a storage of {self.capacity}"
            )
        self._restore(source)

    def refresh(self) -> None:  # noqa: B027
        """Take in what another process has committed, if this storage reads one's store."""

    def close(self) -> None:
        self.is_closed = True
        self._release()

    @abstractmethod
    def _release(self) -> None: ...

    @abstractmethod
    def _restore(self, source: StoreReader) -> None: ...
