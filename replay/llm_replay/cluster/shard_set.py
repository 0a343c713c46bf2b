"""What a sharded buffer's coordinator knows of its shards, and its calls and locks.

A write holds the locks of its shards, and everything else holds them all. So a draw or a checkpoint sees
one moment. A key that users see is its shard's, times the number of shards, plus the shard's number.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from llm_data.kernels.arrays import Array, Ints
from llm_replay.buffer import ReplayBuffer
from llm_replay.cluster.actors import ShardActors
from llm_replay.cluster.arrivals import Arrivals
from llm_replay.cluster.parcels import Parcels
from llm_replay.cluster.shard import Status
from llm_replay.errors import Closed
from llm_replay.joining import places_in_parts
from llm_replay.limiter import LimiterState
from llm_replay.samplers.base import describe


class ShardSet:
    def start(
        self, makers: Sequence[Callable[[], ReplayBuffer]], options: Sequence[Mapping[str, Any]]
    ) -> None:
        self._shards, self._count = ShardActors(makers, options), len(makers)
        first = self._settings = self._shards.settings[0]
        for number, other in enumerate(self._shards.settings):
            if (describe(other.sampler), other.limiter) != (describe(first.sampler), first.limiter):
                raise ValueError(
                    f"Every shard needs the same sampler and limiter, but shard 0 has {first.sampler} and "
                    f"{first.limiter}, and shard {number} has {other.sampler} and {other.limiter}"
                )
        self._capacities = [s.capacity.max_size or s.capacity.max_tokens or 1 for s in self._shards.settings]
        self._locks = [threading.Lock() for _ in makers]
        self._turn = threading.Condition()
        """Guards the counts below, and wakes those who wait. It is taken after the shards' locks."""
        self._status: list[Status] = self._call_all("status")
        self._limiter = LimiterState(first.limiter, self._total("head")) if first.limiter else None
        self._arrivals, self._checked_fields = Arrivals(self._count), set[str]()
        self._routed = [status.tail for status in self._status]
        self._unsure: set[int] = set()
        """The shards whose rows may have changed since their status was taken, as by a write that failed."""
        self._random = first.random % 2**64
        self._held: tuple[int, int] | None = None
        """The shard and the key of a draw that exceeded its batch's budget, and opens the next."""
        self._changes, self._is_closed = 0, False

    def close(self, has_failed: bool) -> None:
        with contextlib.suppress(Closed), self._holding():
            self._is_closed = True
            self._changed()
            self._shards.close(has_failed)

    def version(self) -> int:
        return max(status.version for status in self._status)

    def size(self) -> int:
        return self._total("tail") - self._total("head")

    def _call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        results = self._shards.call(method, arguments)
        for result in results.values():
            if isinstance(result, Exception):
                raise result
        return results

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        return list(self._call(method, dict.fromkeys(range(self._count), arguments)).values())

    def _by_shard(self, keys: Ints) -> dict[int, Ints]:
        """The places in ``keys`` of each shard's, for the shards that have any."""
        return {
            shard: np.flatnonzero(keys % self._count == shard)
            for shard in np.unique(keys % self._count).tolist()
        }

    def _with_keys(self, results: dict[int, Any], owners: Ints) -> tuple[Parcels, Array]:
        keys = np.concatenate([own * self._count + shard for shard, (own, _) in results.items()])
        return Parcels([rows for _, rows in results.values()], owners), keys[places_in_parts(owners).numpy()]

    def _own_keys(self, keys: Ints) -> dict[int, tuple[Ints]]:
        """The arguments of a call that gives each shard its own of ``keys``."""
        return {shard: (keys[at] // self._count,) for shard, at in self._by_shard(keys).items()}

    def _total(self, field: str) -> int:
        return sum(getattr(status, field) for status in self._status)

    @contextlib.contextmanager
    def _holding(self, shards: Iterable[int] | None = None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for shard in range(self._count) if shards is None else sorted(set(shards)):
                stack.enter_context(self._locks[shard])
            if self._is_closed:
                raise Closed("This buffer is closed")
            yield

    def _changed(self) -> None:
        with self._turn:
            self._changes += 1
            self._turn.notify_all()

    def _wait(self, seen: int, deadline: float, reason: str) -> None:
        """Call with ``_turn``. It returns at once if anything has changed since the count was ``seen``."""
        left = deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError(reason)
        if self._changes == seen and not self._is_closed:
            self._turn.wait(None if left == math.inf else left)
        if self._is_closed:
            raise Closed("This buffer is closed")
