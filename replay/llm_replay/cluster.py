"""A replay buffer as a Ray actor, which collectors fill and trainers draw from on any machine."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from tensordict import TensorDictBase

from llm_data.extras import require
from llm_data.record.trajectories import Trajectories
from llm_data.shipping import receive_batch, ship
from llm_data.timing import stage
from llm_replay.arguments import keyed_priorities
from llm_replay.buffer import ReplayBuffer, Sample
from llm_replay.encoding.schema import Batch

__all__ = ["RayBuffer"]

# A call that waits for the rate limiter holds a thread, and the call that would release it needs another.
_THREADS = 256


def _pack(batch: Batch) -> Any:
    """A TensorDict is left to its own pickling."""
    return ship(batch.columns()) if isinstance(batch, Trajectories) else batch


def _unpack(packed: Any) -> Batch:
    return receive_batch(packed) if isinstance(packed, dict) else packed


class _Keeper:
    """The actor. The buffer is thread-safe, so calls need no lock here."""

    def start(self, make_buffer: Callable[[], ReplayBuffer]) -> None:
        """Not ``__init__``, so that the caller gets an error as it was raised."""
        self._buffer = make_buffer()

    def extend(self, packed: Any, **options: Any) -> torch.Tensor:
        return self._buffer.extend(_unpack(packed), **options)

    def draw(self, n: int | None, **options: Any) -> tuple[Any, torch.Tensor, torch.Tensor]:
        sample = self._buffer.draw(n, **options)
        return _pack(sample.batch), sample.keys, sample.weights

    def read(self, index: Any) -> Any:
        return _pack(self._buffer[index])

    def read_keys(self, keys: range) -> Any:
        return _pack(self._buffer._read_keys(keys))

    def version(self) -> int:
        return self._buffer.version

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._buffer, method)(*args)


class RayBuffer:
    """A ``ReplayBuffer`` in an actor. Pass it to any Ray task or actor: all copies are one buffer.

    ``len`` and indexing work as on that buffer.
    The buffer lives until ``close``, or until the process that made it ends. A call is never repeated,
    so no group is written twice; if the actor dies, every call raises Ray's ``RayActorError``.

    Args:
        make_buffer: builds or opens the buffer, inside the actor.
        actor_options: Ray's options for the actor. By default, one CPU.
    """

    def __init__(
        self, make_buffer: Callable[[], ReplayBuffer], *, actor_options: Mapping[str, Any] | None = None
    ) -> None:
        ray = require("ray", "ray")
        if not ray.is_initialized():
            raise RuntimeError("Call ray.init first, to choose the cluster that the buffer lives on")
        if not callable(make_buffer):
            raise TypeError("RayBuffer takes a function that builds the buffer: lambda: ReplayBuffer(...)")
        options = {"num_cpus": 1, "max_concurrency": _THREADS, **(actor_options or {})}
        self._actor = ray.remote(_Keeper).options(**options).remote()
        try:
            self._ask("start", make_buffer)
        except BaseException:
            ray.kill(self._actor)
            raise

    def extend(
        self,
        batch: Trajectories | TensorDictBase,
        *,
        version: int | None = None,
        timeout: float | None = None,
    ) -> torch.Tensor:
        """As ``ReplayBuffer.extend``."""
        with stage("buffer"):
            keys: torch.Tensor = self._ask("extend", _pack(batch), version=version, timeout=timeout)
        return keys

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
        with stage("buffer"):
            packed, keys, weights = self._ask(
                "draw", n, rows=rows, tokens=tokens, version=version, timeout=timeout, beta=beta
            )
            return Sample(_unpack(packed), keys, weights)

    def update_priorities(self, keys: torch.Tensor | ArrayLike, priorities: torch.Tensor | ArrayLike) -> None:
        """As ``ReplayBuffer.update_priorities``."""
        self._ask("call", "update_priorities", *keyed_priorities(keys, priorities))

    def save(self, path: str | os.PathLike[str]) -> None:
        """As ``ReplayBuffer.save``. The actor's machine must see the folder under the same ``path``."""
        self._ask("call", "save", Path(path).absolute())

    def load(self, path: str | os.PathLike[str]) -> None:
        """As ``ReplayBuffer.load``. The actor's machine must see the folder under the same ``path``."""
        self._ask("call", "load", Path(path).absolute())

    @property
    def version(self) -> int:
        """The newest policy version that the buffer was given."""
        return int(self._ask("version"))

    def __len__(self) -> int:
        return int(self._ask("call", "__len__"))

    def __getitem__(self, index: Any) -> Batch:
        return _unpack(self._ask("read", index))

    def close(self) -> None:
        """Close the buffer and end the actor, for every holder."""
        ray = require("ray", "ray")
        with contextlib.suppress(ray.exceptions.ActorDiedError, ray.exceptions.ActorUnavailableError):
            self._ask("call", "close")
        ray.kill(self._actor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _held_keys(self) -> range:
        keys: range = self._ask("call", "_held_keys")
        return keys

    def _read_keys(self, keys: range) -> Batch:
        return _unpack(self._ask("read_keys", keys))

    def _ask(self, method: str, *args: Any, **options: Any) -> Any:
        return require("ray", "ray").get(getattr(self._actor, method).remote(*args, **options))
