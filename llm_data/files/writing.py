"""What every writer shares: it takes one batch, a stream of them, or a replay buffer."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

from llm_data.record.trajectories import Trajectories

_PAGE_ROWS = 512


@runtime_checkable
class Buffer(Protocol):
    """A replay buffer. It is read by key, since positions shift whenever another thread's write evicts."""

    def _held_keys(self) -> range: ...

    def _read_keys(self, keys: range) -> Any: ...


Batches = Trajectories | Iterable[Trajectories] | Buffer
PathLike = str | os.PathLike[str]


def each_item(source: Iterable[Any] | Trajectories | Buffer) -> Iterable[Any]:
    """What to write. Iterating would take a lone batch apart into its rows, and would sample a buffer."""
    if isinstance(source, Trajectories):
        return [source]
    if isinstance(source, Buffer):
        keys = source._held_keys()
        return (source._read_keys(keys[at : at + _PAGE_ROWS]) for at in range(0, len(keys), _PAGE_ROWS))
    return source


def each_batch(batches: Batches) -> Iterator[Trajectories]:
    """The batches, on the CPU."""
    for batch in each_item(batches):
        if not isinstance(batch, Trajectories):
            raise TypeError(f"expected Trajectories or an iterable of them, found a {type(batch).__name__}")
        yield batch.detach().cpu()
