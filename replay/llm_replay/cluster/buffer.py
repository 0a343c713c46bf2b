"""The handle that users hold. It encodes and decodes rows, and leaves the rest to an actor."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from tensordict import TensorDictBase
from torch import Tensor

from llm_data.arguments import require_type
from llm_data.extras import require
from llm_data.record.trajectories import Trajectories
from llm_data.timing import stage
from llm_replay.arguments import deadline_after, flat_keys, keyed_priorities
from llm_replay.buffer import ReplayBuffer, Sample
from llm_replay.cluster.inline import cut, joined, slices_for
from llm_replay.cluster.parcels import Parcels, split_write
from llm_replay.cluster.sharded import ShardedBuffer
from llm_replay.cluster.single import SingleBuffer, this_node
from llm_replay.disk.writer import Run
from llm_replay.encoding.schema import Batch
from llm_replay.encoding.wire import Encoded, write_to_wire
from llm_replay.late_fields import Lacking, given_columns

# A call that waits for the rate limiter holds a thread, and the call that would release it needs another.
_THREADS = 256

MakeBuffer = Callable[[], ReplayBuffer]


class RayBuffer:
    """A ``ReplayBuffer`` in an actor, or in shards. Pass it to any task or actor: all copies are one buffer.

    ``len`` and indexing work as on that buffer. It lives until ``close``, or until the process that made it
    ends. A shard on disk that dies is restarted. If any other actor dies, calls raise ``RayActorError``.

    Args:
        make_buffer: builds or opens the buffer, inside the actor. Or a list, with one function a shard.
        actor_options: Ray's options for the actor or for each shard, or a list with those of each shard. By
            default, one CPU.
    """

    _last_bytes = _peak_bytes = 0

    def __init__(
        self,
        make_buffer: MakeBuffer | Sequence[MakeBuffer],
        *,
        actor_options: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        ray = require("ray", "ray")
        if not ray.is_initialized():
            raise RuntimeError("Call ray.init first, to choose the cluster that the buffer lives on")
        makers = list(make_buffer) if isinstance(make_buffer, Sequence) else [make_buffer]
        if not makers or not all(map(callable, makers)):
            raise TypeError(
                "RayBuffer takes a function that builds the buffer, or a list with one for each shard: "
                "lambda: ReplayBuffer(...)"
            )
        options = (
            list(actor_options)
            if isinstance(actor_options, Sequence)
            else [actor_options or {}] * len(makers)
        )
        if len(options) != len(makers):
            raise ValueError(f"There are {len(makers)} shards and {len(options)} sets of actor_options")
        self._shards = len(makers) if isinstance(make_buffer, Sequence) else 0
        if self._shards:
            self._actor = ray.remote(ShardedBuffer).options(num_cpus=0, max_concurrency=_THREADS).remote()
        else:
            actor = ray.remote(concurrency_groups={"waiting": _THREADS})(SingleBuffer)
            self._actor = actor.options(**{"num_cpus": 1, **options[0]}).remote()
        try:
            self._node = self._ask("start", *((makers, options) if self._shards else makers))
        except BaseException:
            ray.kill(self._actor)
            raise

    def extend(
        self,
        batch: Trajectories | TensorDictBase,
        *,
        version: int | None = None,
        timeout: float | None = None,
    ) -> Tensor:
        """As ``ReplayBuffer.extend``. Shards store a batch of Trajectories once, however often it is sent."""
        with stage("buffer"):
            if not self._shards:
                rest, slices = self._cut(write_to_wire(batch))
                return torch.tensor(self._ask_patiently("extend", timeout, rest, version, *slices))
            write, order = split_write(batch, self._shards, require("ray", "ray").put)
            return torch.tensor(self._ask("extend", write, version, timeout=timeout)[np.argsort(order)])

    def sample(
        self,
        n: int | None = None,
        *,
        rows: int | None = None,
        tokens: int | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """As ``ReplayBuffer.sample``. Every trainer's draws count, so ``max_uses`` holds across them all."""
        return self.draw(n, rows=rows, tokens=tokens, version=version, timeout=timeout).batch

    def draw(
        self,
        n: int | None = None,
        *,
        rows: int | None = None,
        tokens: int | None = None,
        version: int | None = None,
        timeout: float | None = None,
        beta: float | None = None,
    ) -> Sample:
        """As ``ReplayBuffer.draw``."""
        options = {"rows": rows, "tokens": tokens, "version": version, "beta": beta}
        with stage("buffer"):
            # Ray must be told the number of values to return, and a spare one costs nearly as much as a full
            # one. So this draw is taken to be a little over the last, but not over the recent peak.
            if count := self._slices_for(min(self._last_bytes * 5 // 4, self._peak_bytes)):
                drawn = self._ask_patiently("draw_in_slices", timeout, count, n, returns=count + 1, **options)
                (rest, keys, weights), *slices = drawn
                parcels = Parcels.of(joined(rest, slices))
            else:
                parcels, keys, weights = self._ask_patiently("draw", timeout, n, **options)
            self._last_bytes = 0 if self._shards else len(parcels.encoded[0].rows.data)
            self._peak_bytes = max(self._last_bytes, self._peak_bytes * 99 // 100)
            return Sample(self._unpack(parcels), torch.tensor(keys), torch.tensor(weights))

    def update_priorities(self, keys: Tensor | ArrayLike, priorities: Tensor | ArrayLike) -> None:
        """As ``ReplayBuffer.update_priorities``."""
        self._ask("update_priorities", *keyed_priorities(keys, priorities))

    def update(
        self,
        keys: Tensor | ArrayLike,
        *,
        reward: Tensor | ArrayLike | None = None,
        advantage: Tensor | ArrayLike | None = None,
        rows: Mapping[str, Any] | None = None,
        tokens: Mapping[str, Any] | None = None,
    ) -> None:
        """As ``ReplayBuffer.update``."""
        flat = flat_keys(keys)
        with stage("buffer"):
            self._ask("update", flat, given_columns(len(flat), reward, advantage, rows, tokens))

    def lacking(self, field: str, n: int | None = None, *, timeout: float = 0, lease: float = 0) -> Lacking:
        """As ``ReplayBuffer.lacking``."""
        require_type("field", field, str, "a field's name")
        waits: dict[str, Any] = {"group": "waiting"} if timeout and not self._shards else {}
        parcels, keys = self._ask("lacking", field, n, timeout, lease, **waits)
        return Lacking(self._unpack(parcels), torch.tensor(keys))

    def summary(self, index: Any = slice(None)) -> dict[Any, Tensor]:
        """As ``ReplayBuffer.summary``, on the CPU."""
        return dict(self._ask("summary", index))

    def save(self, path: str | os.PathLike[str]) -> None:
        """As ``ReplayBuffer.save``. Each actor's machine must see the folder under the same ``path``."""
        self._ask("save", Path(path).absolute())

    def load(self, path: str | os.PathLike[str]) -> None:
        """As ``ReplayBuffer.load``. Each actor's machine must see the folder under the same ``path``."""
        self._ask("load", Path(path).absolute())

    @property
    def version(self) -> int:
        """The newest policy version that the buffer was given."""
        return int(self._ask("version"))

    def __len__(self) -> int:
        return int(self._ask("size"))

    def __getitem__(self, index: Any) -> Batch:
        batch = self._unpack(self._ask("rows_at", index))
        is_one = not isinstance(index, slice) and not np.ndim(index)
        return batch[0] if is_one and not isinstance(batch, Trajectories) else batch

    def close(self) -> None:
        """Close the buffer and end its actors, for every holder."""
        ray = require("ray", "ray")
        with contextlib.suppress(ray.exceptions.ActorDiedError, ray.exceptions.ActorUnavailableError):
            self._ask("close", not Run().ends_well())
        ray.kill(self._actor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _held_keys(self) -> range:
        keys: range = self._ask("held_keys")
        return keys

    def _read_keys(self, keys: range) -> Batch:
        return self._unpack(self._ask("read_keys", keys))

    def _cut(self, encoded: Encoded) -> tuple[Encoded, list[bytes]]:
        return cut(encoded, self._slices_for(len(encoded.rows.data)))

    def _slices_for(self, size: int) -> int:
        count = slices_for(size)
        return count if count and self._node != this_node() else 0

    def _unpack(self, parcels: Parcels) -> Batch:
        return parcels.unpack(require("ray", "ray").get)

    def _ask_patiently(self, method: str, timeout: float | None, *args: Any, **options: Any) -> Any:
        """A single actor tries the call on its one busy thread, whose memory is warm, and waits on others."""
        if self._shards:
            return self._ask(method, *args, timeout=timeout, **options)
        deadline_after(timeout)
        with contextlib.suppress(TimeoutError):
            return self._ask(method, *args, timeout=0, **options)
        return self._ask(method, *args, timeout=timeout, group="waiting", **options)

    def _ask(
        self, method: str, *args: Any, returns: int = 1, group: str | None = None, **options: Any
    ) -> Any:
        remote = getattr(self._actor, method)
        if group or returns > 1:
            remote = remote.options(num_returns=returns, concurrency_group=group)
        return require("ray", "ray").get(remote.remote(*args, **options))
