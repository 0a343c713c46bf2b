"""The actor of one shard. Only its coordinator calls it, one call at a time.

Each call that changes something can be made again after a restart, to the same effect. Keys are those of
the shard's storage, unless they are called public.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import filelock
import numpy as np

from llm_data.kernels.arrays import Array, Floats, Ints
from llm_replay.buffer import ReplayBuffer
from llm_replay.cluster.single import built, set_outcome
from llm_replay.disk import checkpoint
from llm_replay.disk.inspection import inspect
from llm_replay.disk.manifest import UNFINISHED
from llm_replay.encoding.capacity import Capacity
from llm_replay.encoding.schema import Batch, Tensors
from llm_replay.encoding.wire import Encoded, from_wire
from llm_replay.errors import DamagedStore
from llm_replay.late_fields import Given, lengths_of, stored_update
from llm_replay.limiter import RateLimiter
from llm_replay.samplers.base import Sampler
from llm_replay.samplers.draws import Cursor, DrawRequest, Offer, Pick
from llm_replay.samplers.kinds import is_saved_with
from llm_replay.samplers.prioritized import PrioritizedDraws
from llm_replay.storages.memmap import LazyMemmapStorage


class Settings(NamedTuple):
    """What a shard's buffer was made with."""

    sampler: Sampler
    limiter: RateLimiter | None
    batch_size: int | None
    capacity: Capacity
    random: int
    unit: str
    may_fall_short: bool
    store: Path | None
    """None if its rows die with it."""
    durable: bool


class Status(NamedTuple):
    head: int
    tail: int
    version: int
    top_priority: float


class Shard:
    def start(self, make_buffer: Callable[[], ReplayBuffer]) -> Settings:
        """The coordinator takes over the limiter, and nothing is prefetched."""
        buffer = self._buffer = built(make_buffer)
        limiter, buffer._limiter, buffer._prefetcher = buffer._limiter, None, None
        storage, draws = buffer.storage, buffer._draws
        store = storage.path if isinstance(storage, LazyMemmapStorage) and storage.keeps_state else None
        return Settings(
            buffer.sampler,
            limiter.limiter if limiter else None,
            buffer._batch_size,
            storage.capacity,
            draws.cursor.random,
            draws.unit,
            draws.may_fall_short,
            store,
            getattr(storage.chunks, "durable", False),
        )

    def restart(self, settings: Settings) -> None:
        """Open the store of a shard that died. Its process may take a moment to let go of the lock."""
        assert settings.store is not None
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(settings.store / "lock", timeout=60):
            pass
        is_first_run = (settings.store / UNFINISHED).exists()
        self._buffer = built(
            partial(ReplayBuffer.open, settings.store, sampler=settings.sampler, durable=settings.durable)
        )
        if is_first_run:  # Opening removed the mark, but this is still the run that made the store.
            (settings.store / UNFINISHED).touch()
        self._buffer._keys.map.has_given = True

    def status(self) -> Status:
        index, draws = self._buffer.storage.chunks.index, self._buffer._draws
        top = draws.top if isinstance(draws, PrioritizedDraws) else 0.0
        return Status(index.head, index.tail, index.version, top)

    # Writes

    def check_fields(self, empty: Encoded) -> None:
        self._buffer.extend(from_wire(empty))

    def write(self, encoded: Encoded, version: int | None, tail: int, top: float) -> tuple[int, Status]:
        """Store the rows at the key ``tail``, unless they are there. Returns the first's public key.

        A store whose machine lost power may end before ``tail``. The rows then go where it ends.
        """
        if self.status().tail <= tail:
            if isinstance(self._buffer._draws, PrioritizedDraws):
                self._buffer._draws.raise_top(top)
            self._buffer.extend(cast(Batch, encoded), version=version)
        status = self.status()
        return int(self._buffer._keys.public(np.array([status.tail - len(encoded)]))[0]), status

    def lengths(self, public: Ints) -> Ints | None:
        """Each row's tokens, or -1 if it is gone. None if a key was never given out."""
        with contextlib.suppress(ValueError):
            return lengths_of(self._buffer.storage.chunks, self._buffer._keys.stored(public))
        return None

    def check_update(self, public: Ints, given: Given) -> None:
        stored_update(self._buffer.storage.chunks, self._buffer._keys.stored(public), given)

    def update(self, public: Ints, given: Given) -> None:
        self._buffer._update(public, given)

    def update_priorities(self, public: Ints, priorities: Floats) -> Status:
        self._buffer.update_priorities(public, priorities)
        return self.status()

    # Reads. Those that give rows return them apart, so that they never pass the coordinator.

    def offer(self, request: DrawRequest, cursor: Cursor) -> Offer:
        return self._buffer._draws.offer(request, cursor)

    def can_never_give(self, request: DrawRequest, capacity: int) -> bool:
        return self._buffer._draws.can_never_give(request, capacity)

    def start_epoch(self, request: DrawRequest) -> None:
        self._buffer._draws.start_epoch(request)

    def take(self, chosen: Ints, random: int) -> tuple[Array, Encoded]:
        draws = self._buffer._draws
        pick = Pick(chosen, draws.expand(chosen), Cursor(random))
        encoded = self._buffer.storage.deliver(draws.read(pick))
        draws.commit(pick)
        return self._buffer._keys.public(pick.keys).numpy(), encoded

    def find_lacking(self, field: str, most: int | None) -> tuple[Ints, Ints]:
        """The first keys of the groups, and their numbers of rows."""
        firsts, index = self._buffer._find_lacking(field, most), self._buffer.storage.chunks.index
        return firsts, index.group_rows[firsts - index.head].astype(np.int64)

    def hand_out(self, field: str, firsts: Ints, lease: float) -> tuple[Array, Encoded]:
        batch, public = self._buffer._hand_out(field, firsts, lease)
        return public.numpy(), batch

    def read(self, keys: Ints) -> tuple[None, Encoded]:
        return None, self._buffer._read(keys)

    def summary(self, keys: Ints) -> Tensors:
        return self._buffer.storage.summary(keys)

    # Checkpoints

    def save(self, folder: Path) -> None:
        self._buffer.save(folder)

    def check_load(self, folder: Path) -> None:
        """Raise what ``load`` would, so that no shard goes back unless all can."""
        if problems := inspect(folder).problems:
            raise DamagedStore(problems[0])
        source, state = checkpoint.read(folder)
        with contextlib.closing(source):
            is_saved_with(self._buffer.sampler, state.values, len(source.index))
            if not (capacity := self._buffer.storage.capacity).holds(source.index):
                raise ValueError(f"{folder} holds too many rows or tokens for a storage of {capacity}")

    def load(self, folder: Path) -> Status:
        self._buffer.load(folder)
        return self.status()

    def close(self, has_failed: bool) -> None:
        set_outcome(self._buffer, has_failed)
        self._buffer.close()
