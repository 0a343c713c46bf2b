"""The storages that last as long as the process."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from llm_replay.disk.reader import StoreReader
from llm_replay.encoding.capacity import Capacity
from llm_replay.encoding.chunk_store import ChunkStore
from llm_replay.encoding.copying import copy_of
from llm_replay.encoding.encode import Chunk
from llm_replay.encoding.writes import Attachment, Placed, Write
from llm_replay.storages.base import Storage, checked_capacity
from llm_replay.storages.devices import CPU


class _MemoryStorage(Storage):
    def __init__(
        self, new_chunks: Callable[[], ChunkStore], capacity: Capacity, device: torch.device
    ) -> None:
        super().__init__(new_chunks(), capacity, device)
        self._new_chunks = new_chunks

    def _release(self) -> None:
        self.chunks = self._new_chunks()

    def _restore(self, source: StoreReader) -> None:
        chunks = self._new_chunks()
        for write in copy_of(source):
            chunks.append(write)
        self.chunks = chunks


class ListStorage(_MemoryStorage):
    """A list of writes, each in memory of its own that is freed when its last row is evicted.

    Args:
        max_size: the capacity in rows.
        max_tokens: the capacity in tokens, counting a shared prefix in every row that has it.
    """

    def __init__(self, max_size: int | None = None, *, max_tokens: int | None = None) -> None:
        super().__init__(_ChunkList, checked_capacity(max_size, max_tokens), CPU)


class LazyTensorStorage(_MemoryStorage):
    """One block of memory, used as a ring. It grows until the capacity is reached.

    Args:
        max_size: the capacity in rows.
        max_tokens: the capacity in tokens, counting a shared prefix in every row that has it.
        device: where batches come out. The rows are kept encoded, in the host's memory. A batch goes to a
            GPU in one copy, on the current stream, which the host does not wait for.
    """

    def __init__(
        self,
        max_size: int | None = None,
        *,
        max_tokens: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        capacity, device = checked_capacity(max_size, max_tokens), torch.empty(0, device=device).device
        super().__init__(_ChunkRing, capacity, device)


class _InMemory(ChunkStore):
    """Each patch and each file has an array of its own, which is freed with the last reference to it."""

    def append(self, write: Write) -> None:
        schema, first_key, head, rows, attachments = write
        placed = [part for attachment in attachments for part in self._place(attachment)]
        if rows is not None:
            addresses = rows.entries["offset"] + self._keep(rows, first_key + len(rows.entries), head)
            self._add_rows(
                schema, first_key, rows.entries, addresses, (head, max(self.index.version, rows.newest))
            )
        self.schema = schema
        for part in placed:
            self._attach(part)
        self._evict()

    @abstractmethod
    def _keep(self, chunk: Chunk, stop_key: int, head: int) -> int:
        """Hold the chunk's data, and return its address. ``head`` is the oldest key that will stay."""

    def _place(self, attachment: Attachment) -> list[Placed]:
        schema, labels, chunk = attachment
        if schema.kind != "files":
            return [Placed(schema, labels, chunk.entries, chunk.data.ctypes.data, chunk.data)]
        chunk = self.files[schema.root].without_held(attachment, self.index.head, lambda _: True).chunk
        placed = []
        for at, (offset, size) in enumerate(chunk.entries[["offset", "size"]].tolist()):
            data, one = chunk.data[offset : offset + size].copy(), slice(at, at + 1)
            placed.append(Placed(schema, labels[one], chunk.entries[one], data.ctypes.data - offset, data))
        return placed


class _ChunkList(_InMemory):
    def __init__(self) -> None:
        super().__init__()
        self._chunks: deque[tuple[int, NDArray[np.uint8]]] = deque()

    def _keep(self, chunk: Chunk, stop_key: int, head: int) -> int:
        # Data that is read-only lies in Ray's object store, which must get it back.
        data = chunk.data if chunk.data.flags.writeable else chunk.data.copy()
        self._chunks.append((stop_key, data))
        return data.ctypes.data

    def _evict(self) -> None:
        super()._evict()
        while self._chunks[0][0] <= self.index.head:
            self._chunks.popleft()


class _ChunkRing(_InMemory):
    """Chunks lie whole in a ring of bytes.

    A write never lands on a live row, not even one that it evicts, so a failure loses nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ring = np.empty(0, np.uint8)
        self._chunks: deque[tuple[int, int, int]] = deque()  # stop key, start and stop

    def _keep(self, chunk: Chunk, stop_key: int, head: int) -> int:
        size = len(chunk.data)
        start = self._free_span(size)
        if start is None:
            start = self._grow(size, is_full=head > self.index.head)
        self.ring[start : start + size] = chunk.data
        self._chunks.append((stop_key, start, start + size))
        return self.ring.ctypes.data + start

    def _evict(self) -> None:
        super()._evict()
        while self._chunks[0][0] <= self.index.head:
            self._chunks.popleft()

    def _free_span(self, size: int) -> int | None:
        if not self._chunks:
            return None
        oldest, (_, newest, end) = self._chunks[0][1], self._chunks[-1]
        if newest >= oldest:
            if end + size <= len(self.ring):
                return end
            end = 0
        return end if end + size < oldest else None

    def _grow(self, size: int, is_full: bool) -> int:
        """Move the chunks to the front of a larger ring. Returns where they end."""
        oldest, end = (self._chunks[0][1], self._chunks[-1][2]) if self._chunks else (0, 0)
        upper_end = max((stop for _, _, stop in self._chunks), default=0)
        upper, lower = upper_end - oldest, end if end < upper_end else 0
        needed = upper + lower + size
        ring = np.empty(needed + needed // 8 + size if is_full else 2 * needed, np.uint8)
        ring[:upper] = self.ring[oldest:upper_end]
        ring[upper : upper + lower] = self.ring[:lower]
        moved = deque(
            (key, start + shift, stop + shift)
            for key, start, stop in self._chunks
            for shift in [-oldest if start >= oldest else upper]
        )
        addresses = self.index.addresses
        places = addresses - self.ring.ctypes.data
        new_addresses = places + np.where(places >= oldest, -oldest, upper) + ring.ctypes.data
        self.ring, self._chunks, addresses[:] = ring, moved, new_addresses
        return upper + lower
