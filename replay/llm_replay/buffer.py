"""The replay buffer: a storage, a sampler and a rate limiter, under one lock."""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from llm_data.record.trajectories import Trajectories
from llm_data.timing import stage, waiting
from llm_replay.arguments import integers, positions_of, whole_number
from llm_replay.disk import checkpoint
from llm_replay.encoding.index import Ints
from llm_replay.encoding.schema import Batch
from llm_replay.errors import NO_COPIES, NotEnoughRows
from llm_replay.limiter import RateLimiter
from llm_replay.prefetch import Prefetcher
from llm_replay.samplers.base import Pick, Request, Sampler
from llm_replay.samplers.prioritized import PrioritizedSampler
from llm_replay.samplers.uniform import GroupSampler, UniformSampler
from llm_replay.storages.base import Storage
from llm_replay.storages.memmap import LazyMemmapStorage

_MAX_VERSION = 2**31 - 1
_POLL_SECONDS = 0.05
"""A writer in another process cannot wake a reader that waits."""


class Sample(NamedTuple):
    batch: Batch
    keys: Tensor
    """Each row's key, on the CPU. It names that row for as long as the row is held."""
    weights: Tensor
    """Each row's importance weight, in (0, 1], on the batch's device. All 1 unless prioritized."""


class ReplayBuffer:
    """Keeps ``Trajectories`` or TensorDicts, and draws batches of them. Safe across threads.

    Args:
        storage: where the rows are kept.
        sampler: how they are chosen; uniformly by default.
        seed: makes the draws repeatable.
        batch_size: the size of a batch where none is asked for, as when iterating.
        prefetch: how many batches to read ahead in a thread. It never changes what is drawn.
        limiter: makes ``extend`` and ``sample`` wait for each other.
    """

    def __init__(
        self,
        storage: Storage,
        sampler: Sampler | None = None,
        seed: int | None = None,
        *,
        batch_size: int | None = None,
        prefetch: int = 0,
        limiter: RateLimiter | None = None,
    ) -> None:
        self.storage, self.sampler, self.limiter = storage, sampler or UniformSampler(), limiter
        if not isinstance(storage, Storage) or not isinstance(self.sampler, Sampler):
            raise TypeError(
                f"ReplayBuffer takes a storage and then a sampler, not {storage!r} and {sampler!r}"
            )
        self.batch_size = whole_number("batch_size", batch_size)
        if limiter and limiter.min_size > (storage.max_size or limiter.min_size):
            raise ValueError(
                f"The limiter's min_size of {limiter.min_size} can never be reached in {storage}"
            )
        self._lock = storage.lock
        depth = whole_number("prefetch", prefetch, least=0)
        self._prefetcher = Prefetcher(storage, self.sampler, self._lock, depth) if depth else None
        with self._lock:
            if storage.is_closed:
                raise ValueError(
                    "This storage was closed with its buffer. Make a new one, or open its store."
                )
            if storage.shelf.schema:
                self.sampler.check_schema(storage.shelf.schema)
            self.sampler.bind(seed)
            self.sampler.sync(storage.shelf)
            if limiter:
                limiter.start(storage.shelf.index.head)

    @classmethod
    def open(
        cls, path: str | os.PathLike[str], readonly: bool = False, *, durable: bool = False, **options: Any
    ) -> Self:
        """The newest state of a store. ``options`` are the constructor's; the sampler starts afresh.

        A read-only buffer stays at one commit until it samples or ``refresh`` is called.
        """
        storage = LazyMemmapStorage.open(path, readonly, durable=durable)
        try:
            return cls(storage, **options)
        except BaseException:
            storage.close()
            raise

    # Writing

    def extend(self, batch: Batch, *, version: int | None = None, timeout: float | None = None) -> Tensor:
        """Copy in all of the batch, or none of it, evicting the oldest groups. Returns the rows' keys.

        ``version`` is the policy version of rows whose tokens carry none, such as a TensorDict's.
        """
        version, deadline = whole_number("version", version, least=0), _deadline(timeout)
        if version is not None and version > _MAX_VERSION:
            raise ValueError(f"version must be at most {_MAX_VERSION:,}, not {version:,}")
        with self._lock:
            while self._check_open() and self.limiter and not self.limiter.may_write():
                self._wait("producer", deadline, "The consumer has not caught up")
            with stage("buffer"):
                keys = self.storage.write(batch, version, self.sampler.check_schema)
                self.sampler.sync(self.storage.shelf)
            if self.limiter:
                self.limiter.wrote(len(keys))
            self._changed()
        return torch.from_numpy(keys)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Set the priorities of rows by key. A row that has been evicted since is ignored."""
        if not isinstance(self.sampler, PrioritizedSampler):
            raise TypeError(f"Priorities need a PrioritizedSampler, and this buffer has {self.sampler}")
        keys = integers(keys, "keys").ravel()
        if isinstance(priorities, Tensor):
            priorities = priorities.double().numpy(force=True)
        values = np.asarray(priorities, np.float64)
        if values.ndim and values.size != len(keys):
            raise ValueError(f"There are {len(keys)} keys and {values.size} priorities")
        with self._lock, stage("buffer"):
            self._check_open()
            self.sampler.sync(self.storage.shelf)
            self.sampler.update(keys, values.ravel() if values.ndim else np.full(len(keys), values))
            self._changed()

    # Drawing

    def sample(
        self,
        n: int | None = None,
        *,
        rows: int | None = None,
        groups: int | None = None,
        tokens: int | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """A new batch. With too few eligible rows it raises ``NotEnoughRows``, or waits under a limiter.

        Args:
            n: exactly this many of what the sampler draws: rows, groups or slices.
            rows: as many draws as fit in this many rows.
            groups: the same as ``n``, with a ``GroupSampler``.
            tokens: as many draws as fit in this many tokens.
            version: what lag is measured from; by default the newest version that was written.
            timeout: the most seconds to wait before ``TimeoutError``.
        """
        return self._draw(self._request(n, rows, groups, tokens, version), timeout)[0]

    def draw(self, n: int | None = None, *, timeout: float | None = None, **size: int | None) -> Sample:
        """As ``sample``, with the rows' keys and importance weights."""
        batch, keys, weights = self._draw(self._request(n, **size), timeout)
        return Sample(batch, torch.from_numpy(keys), torch.from_numpy(weights).to(self.storage.device))

    def batches(self, n: int | None = None, **size: int | None) -> Iterator[Batch]:
        """Batches as ``sample`` gives them, until an epoch ends, too few rows are eligible, or ``close``."""
        request = self._request(n, **size)
        while True:
            try:
                batch = self._draw(request, None)[0]
            except (NotEnoughRows, _Closed):
                return
            yield batch
            with self._lock:
                if self.storage.is_closed or self.sampler.start_epoch(request):
                    return

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def _request(
        self,
        n: int | None,
        rows: int | None = None,
        groups: int | None = None,
        tokens: int | None = None,
        version: int | None = None,
    ) -> Request:
        if groups is not None:
            if n is not None or not isinstance(self.sampler, GroupSampler):
                raise ValueError("groups= needs a GroupSampler, and takes the place of n")
            n = groups
        if n is None and rows is None and tokens is None and (n := self.batch_size) is None:
            raise ValueError("Ask for n, rows, groups or tokens, or give the buffer a batch_size")
        sizes = whole_number("n", n), whole_number("rows", rows), whole_number("tokens", tokens)
        return Request(*sizes, whole_number("version", version, least=-1))

    def _draw(self, request: Request, timeout: float | None) -> tuple[Batch, Ints, Any]:
        deadline = _deadline(timeout)
        with self._lock:
            while isinstance(pick := self._pick(request), str):
                self._wait("trainer", deadline, pick)
            with stage("buffer"):
                batch = self._prefetcher.take(request, pick) if self._prefetcher else None
                if batch is None:
                    batch = self.sampler.read(self.storage, pick)
                weights = self.sampler.importance(pick)
                self.sampler.spend(pick)
            if self.limiter:
                self.limiter.drew(pick.keys.size)
            self._changed()
        return batch, pick.keys, weights

    def _pick(self, request: Request) -> Pick | str:
        """The next draw, or why the consumer has to wait."""
        self.refresh()
        shelf = self.storage.shelf
        if request.tokens and shelf.schema and not shelf.schema.has_tokens:
            raise ValueError("A TensorDict has no tokens to count. Ask for rows.")
        self.sampler.start_epoch(request)
        if self.limiter is None:
            return self.sampler.pick(request)
        try:
            pick = self.sampler.pick(request)
            if self.limiter.may_draw(pick.keys.size, len(shelf.index), shelf.index.tail):
                return pick
            reason = "The rate limiter needs more rows to be written first"
        except NotEnoughRows as error:
            reason = str(error)
        if not self.limiter.may_write():
            self.limiter.starved()
            self._lock.notify_all()
        return reason

    def _wait(self, who: str, deadline: float, reason: str) -> None:
        left = deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError(reason)
        with waiting(who, "buffer"):
            self._lock.wait(min(left, _POLL_SECONDS))

    def _changed(self) -> None:
        if self.limiter:
            self._lock.notify_all()
        if self._prefetcher:
            self._prefetcher.schedule()

    # Looking

    def __len__(self) -> int:
        with self._lock:
            self._check_open()
            return len(self.storage)

    @property
    def version(self) -> int:
        """The newest policy version that was written, or -1."""
        return self.storage.shelf.index.version

    def __getitem__(self, index: Any) -> Batch:
        """Rows by position, oldest first: an int, a slice, a list or tensor of positions, or a mask."""
        with self._lock:
            self._check_open()
            keys = self._keys(index)
            batch = self.storage.read(keys.ravel())
        return batch if keys.ndim or isinstance(batch, Trajectories) else batch[0]

    def summary(self, index: Any = slice(None)) -> dict[Any, Tensor]:
        """What there is one of a row, with no token decoded.

        That is each "rows.*" column of Trajectories or each field of a TensorDict, with "lengths" in tokens
        and "version", that of the row's oldest policy token.
        """
        with self._lock:
            self._check_open()
            return self.storage.summary(self._keys(index).ravel())

    def refresh(self) -> None:
        """Move a read-only buffer on to the writer's newest commit."""
        with self._lock:
            self._check_open()
            self.storage.refresh()
            self.sampler.sync(self.storage.shelf)

    def _keys(self, index: Any) -> Ints:
        return np.asarray(self.storage.shelf.index.keys_at(positions_of(index, len(self.storage))))

    def __repr__(self) -> str:
        return f"ReplayBuffer({self.storage}, {self.sampler})"

    # Checkpoints and closing

    def __getstate__(self) -> NoReturn:
        raise TypeError(NO_COPIES)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows and the sampler's state to a folder, atomically, over any checkpoint there."""
        with self._lock, stage("buffer"):
            self._check_open()
            self.sampler.sync(self.storage.shelf)
            state = self.sampler.state()
            state.values["limiter"] = self.limiter.state() if self.limiter else None
            self.storage.save(Path(path), state)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go back to a checkpoint: the draws that follow are those that followed its ``save``.

        The rows that this buffer holds are dropped, from its store on disk too.
        """
        with self._lock:
            self._check_open()
            source, state = checkpoint.read(Path(path))
            with contextlib.closing(source):
                self.sampler.check_state(state)
                self.storage.load(source)
            self.sampler.load_state(self.storage.shelf, state)
            if self._prefetcher:
                self._prefetcher.forget()
            if self.limiter:
                self.limiter.start(self.storage.shelf.index.head, state.values["limiter"])
            self._changed()

    def close(self) -> None:
        """Let go of memory, files and the writer's lock. Threads that are waiting get a ValueError."""
        with self._lock:
            if self._prefetcher:
                self._prefetcher.forget()
            self.storage.close()
            self._lock.notify_all()
        if self._prefetcher:
            self._prefetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> bool:
        if self.storage.is_closed:
            raise _Closed("This buffer is closed")
        return True


class _Closed(ValueError):
    pass


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout
