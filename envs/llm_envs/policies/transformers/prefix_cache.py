"""Which slot of the key-value store holds which token.

The cache is a trie with one slot a node, so a prefix is held once whoever uses it: the samples of a group,
groups with one system prompt, or the next turn of an episode. A *path* is the slots of a sequence's tokens.
"""

import numpy as np

_FREE = -1


class PrefixCache:
    """Hands out slots. When they run out, it keeps the ``idle_tokens`` last used of those no path holds."""

    def __init__(self, idle_tokens: int) -> None:
        self._idle_tokens = idle_tokens
        self._children: dict[tuple[int, int], int] = {}  # (parent's slot, token) to slot
        self._free: list[int] = []
        # Whole paths are stamped at once, so no node is older than its child and eviction leaves no orphan.
        self._last_used = np.empty(0, np.int64)
        self._clock = 0

    @property
    def capacity(self) -> int:
        return len(self._last_used)

    def extend(self, path: list[int], ids: list[int], limit: int) -> int:
        """Follow ``ids`` from the end of ``path``, adding at most ``limit`` nodes. Return how many."""
        slot, added = path[-1] if path else -1, 0
        for token in ids[len(path) :]:
            edge = (slot, token)
            if edge not in self._children:
                if added >= limit:
                    break
                self._children[edge] = self._free.pop()
                added += 1
            slot = self._children[edge]
            path.append(slot)
        return added

    def release(self, path: list[int]) -> None:
        """Note that ``path`` was in use until now."""
        self._clock += 1
        self._last_used[path] = self._clock

    def reserve(self, count: int, held: list[list[int]]) -> None:
        """Have ``count`` slots free, by evicting and then by growing. ``held`` are the paths in use."""
        if len(self._free) >= count:
            return
        self._evict(held)
        used = self.capacity - len(self._free)
        # Room to spare keeps evictions, which visit every node, rare.
        capacity = max(self.capacity, (used + count) * 3 // 2)
        self._free[:0] = range(capacity - 1, self.capacity - 1, -1)
        self._last_used = np.concatenate([self._last_used, np.full(capacity - self.capacity, _FREE)])

    def _evict(self, held: list[list[int]]) -> None:
        keep = np.zeros(self.capacity, bool)
        for path in held:
            keep[path] = True
        idle = np.sort(self._last_used[~keep])[::-1]
        too_old = idle[self._idle_tokens] if len(idle) > self._idle_tokens else _FREE
        keep |= self._last_used > too_old
        self._last_used[~keep] = _FREE
        kept = keep.tolist()
        self._children = {edge: slot for edge, slot in self._children.items() if kept[slot]}
        self._free = np.flatnonzero(~keep)[::-1].tolist()
