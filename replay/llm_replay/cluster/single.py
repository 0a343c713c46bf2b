"""The actor of a buffer that has no shards."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np

from llm_data.arguments import require_type
from llm_data.extras import require
from llm_data.kernels.arrays import Array, Floats, Ints
from llm_replay.buffer import ReplayBuffer
from llm_replay.cluster.inline import cut, joined
from llm_replay.cluster.parcels import Parcels
from llm_replay.disk.writer import StoreWriter
from llm_replay.encoding.schema import Batch, Tensors
from llm_replay.encoding.wire import Encoded
from llm_replay.late_fields import Given
from llm_replay.storages.devices import CPU


def built(make_buffer: Callable[[], ReplayBuffer]) -> ReplayBuffer:
    buffer = make_buffer()
    require_type("What the function given to RayBuffer returns", buffer, ReplayBuffer, "a ReplayBuffer")
    set_outcome(buffer, has_failed=True)  # Until the handle is closed in good order.
    buffer.storage.gives_encoded, buffer.storage.device = True, CPU
    return buffer


def set_outcome(buffer: ReplayBuffer, has_failed: bool) -> None:
    """Tell a store how its run ended. An actor cannot see that, since the run is in another process."""
    if isinstance(buffer.storage.chunks, StoreWriter):
        buffer.storage.chunks.run.has_failed = has_failed


def this_node() -> str:
    return str(require("ray", "ray").get_runtime_context().get_node_id())


class SingleBuffer:
    """The methods that ``RayBuffer`` calls. A ``ReplayBuffer`` is thread-safe, so they need no lock."""

    def start(self, make_buffer: Callable[[], ReplayBuffer]) -> str:
        """Not ``__init__``, so that the caller gets an error as it was raised. Returns the actor's node."""
        self._buffer = built(make_buffer)
        return this_node()

    def extend(self, encoded: Encoded, version: int | None, *slices: bytes, timeout: float | None) -> Array:
        batch = cast(Batch, joined(encoded, slices))
        return self._buffer.extend(batch, version=version, timeout=timeout).numpy()

    def draw(self, n: int | None, **options: Any) -> tuple[Parcels, Array, Array]:
        encoded, keys, weights = self._buffer.draw(n, **options)
        return Parcels.of(encoded), keys.numpy(), weights.numpy()

    def draw_in_slices(self, count: int, n: int | None, **options: Any) -> tuple[Any, ...]:
        """``count`` + 1 values: the draw less its data, and then each slice of that."""
        encoded, keys, weights = self._buffer.draw(n, **options)
        rest, slices = cut(encoded, count)
        return (rest, keys.numpy(), weights.numpy()), *slices

    def update(self, keys: Ints, given: Given) -> None:
        with self._buffer.storage.lock:
            self._buffer._update(keys, given)

    def lacking(self, field: str, n: int | None, timeout: float, lease: float) -> tuple[Parcels, Array]:
        batch, keys = self._buffer.lacking(field, n, timeout=timeout, lease=lease)
        return Parcels.of(batch), keys.numpy()

    def update_priorities(self, keys: Ints, priorities: Floats) -> None:
        self._buffer.update_priorities(keys, priorities)

    def rows_at(self, index: Any) -> Parcels:
        """Always a batch of rows, even for an int."""
        with self._buffer.storage.lock:
            return Parcels.of(self._buffer._read(np.ravel(self._buffer._keys_at(index))))

    def summary(self, index: Any) -> Tensors:
        return self._buffer.summary(index)

    def held_keys(self) -> range:
        return self._buffer._held_keys()

    def read_keys(self, keys: range) -> Parcels:
        return Parcels.of(self._buffer._read_keys(keys))

    def save(self, folder: Path) -> None:
        self._buffer.save(folder)

    def load(self, folder: Path) -> None:
        self._buffer.load(folder)

    def version(self) -> int:
        return self._buffer.version

    def size(self) -> int:
        return len(self._buffer)

    def close(self, has_failed: bool) -> None:
        set_outcome(self._buffer, has_failed)
        self._buffer.close()
