"""The prefixes that rows share, found by comparing ids. Scoring and storage both build on it.

Sorting the rows puts each next to the row that it shares most with. Writing down, in that order, only what
each row adds to the one before lists every distinct prefix once, depth first. A place in that list is a
*slot*. A *node* is a run of slots within which no row branches off or ends.

    rows  [1 2 3]  [1 2 4 5]  [6]      slots  1 2 | 3 | 4 5 | 6      parents  -1, 0, 0, -1
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llm_data.kernels.jit import kernel

Indices = NDArray[np.int64]
Sorted = tuple[Indices, Indices]
"""A trie's ``order`` and ``shared``."""


@dataclass(frozen=True, slots=True)
class Trie:
    """The trie of B rows, as K nodes in depth-first order. Every field is an int64 array."""

    offsets: Indices
    """[B + 1] Where each row lies in the ids that the trie was built from."""
    order: Indices
    """[B] The rows in lexicographic order; equal rows keep theirs."""
    shared: Indices
    """[B] How many leading ids row ``order[i]`` has in common with row ``order[i - 1]``."""
    leaf: Indices
    """[B] The node that each row ends with, or -1 for an empty row."""
    bounds: Indices
    """[K + 1] Node k holds the slots from ``bounds[k]`` up to ``bounds[k + 1]``."""
    parent: Indices
    """[K] The node before each node, or -1."""
    depth: Indices
    """[K] How many ids come before each node in its rows."""
    source: Indices
    """[K] Where a copy of each node's ids starts in the ids that the trie was built from."""

    @property
    def size(self) -> int:
        """The number of slots: the tokens left after sharing."""
        return int(self.bounds[-1])

    def slots(self) -> Indices:
        """[T] The slot of every token of every row."""
        slots = np.empty(self.offsets[-1] - self.offsets[0], np.int64)
        _fill_slots(self.offsets, self.leaf, (self.bounds, self.parent, self.depth), slots)
        return slots

    def subtree_ends(self) -> Indices:
        """[K] The slot after each node's last descendant."""
        ends = self.bounds[1:].copy()
        _pass_up(self.parent, ends)
        return ends

    def count_from(self, firsts: Indices) -> Indices:
        """[slots] Count up through each node k from ``firsts[k]``: ``depth`` gives each slot's position."""
        return np.repeat(firsts - self.bounds[:-1], np.diff(self.bounds)) + np.arange(self.size)


def build_trie(ids: ArrayLike, offsets: ArrayLike) -> Trie:
    """Build the trie of the rows ``ids[offsets[i]:offsets[i + 1]]``, given as arrays or CPU tensors."""
    values = np.ascontiguousarray(ids)
    edges = np.ascontiguousarray(offsets, dtype=np.int64)
    count = len(edges) - 1
    order, shared = np.arange(count), np.zeros(count, np.int64)
    spare = np.empty(count, np.int64), np.empty(count, np.int64)
    if _sort_rows(values, edges, (order, shared), spare):
        order, shared = spare
    leaf, bounds = np.empty(count, np.int64), np.zeros(2 * count + 1, np.int64)
    parent, depth, source, shallower, cuts = np.empty((5, 2 * count), np.int64)
    nodes = _split_nodes(edges, (order, shared), (shallower, cuts), (leaf, bounds, parent, depth, source))
    return Trie(
        edges, order, shared, leaf, bounds[: nodes + 1], parent[:nodes], depth[:nodes], source[:nodes]
    )


@kernel
def _sort_rows(ids: NDArray[Any], offsets: Indices, rows: Sorted, spare: Sorted) -> bool:
    """Merge sort that carries each row's common prefix along, so that no shared id is compared twice.

    Each round merges from one pair of arrays into the other. Returns whether the result is in ``spare``.
    """
    count, width, in_spare = len(offsets) - 1, 1, False
    while width < count:
        order, shared = spare if in_spare else rows
        merged, merged_shared = rows if in_spare else spare
        for low in range(0, count, 2 * width):
            middle, high = min(low + width, count), min(low + 2 * width, count)
            left, right = low, middle
            left_shared = right_shared = 0  # of each run's head with the row written last
            for at in range(low, high):
                if left == middle or right == high:
                    take_left = right == high
                elif left_shared != right_shared:
                    take_left = left_shared > right_shared
                else:
                    a = ids[offsets[order[left]] : offsets[order[left] + 1]]
                    b = ids[offsets[order[right]] : offsets[order[right] + 1]]
                    common, limit = left_shared, min(len(a), len(b))
                    while common < limit and a[common] == b[common]:
                        common += 1
                    take_left = a[common] < b[common] if common < limit else len(a) <= len(b)
                    if take_left:
                        right_shared = common
                    else:
                        left_shared = common
                if take_left:
                    merged[at], merged_shared[at] = order[left], left_shared
                    left += 1
                    left_shared = shared[left] if left < middle else 0
                else:
                    merged[at], merged_shared[at] = order[right], right_shared
                    right += 1
                    right_shared = shared[right] if right < high else 0
        width, in_spare = 2 * width, not in_spare
    return in_spare


@kernel
def _split_nodes(
    offsets: Indices, rows: Sorted, scratch: tuple[Indices, ...], out: tuple[Indices, ...]
) -> int:
    """Cut what each sorted row adds at the depths where later rows branch off it, and count the nodes."""
    (order, shared), (shallower, cuts), (leaf, bounds, parent, depth, source) = rows, scratch, out
    count = len(order)
    # The next row that shares less than row i. This chain visits a row's branches, deepest first.
    for i in range(count - 1, -1, -1):
        later = i + 1
        while later < count and shared[later] >= shared[i]:
            later = shallower[later]
        shallower[i] = later

    nodes, last = 0, -1
    for i in range(count):
        row, start = order[i], shared[i]
        while last >= 0 and depth[last] >= start:
            last = parent[last]
        cuts[0], pending, later = offsets[row + 1] - offsets[row], 1, i + 1
        while later < count and shared[later] > start:
            cuts[pending] = shared[later]
            pending, later = pending + 1, shallower[later]
        while pending:
            pending -= 1
            stop = cuts[pending]
            if stop > start:
                parent[nodes], depth[nodes], source[nodes] = last, start, offsets[row] + start
                bounds[nodes + 1] = bounds[nodes] + stop - start
                last, nodes, start = nodes, nodes + 1, stop
        leaf[row] = last
    return nodes


@kernel
def _fill_slots(offsets: Indices, leaf: Indices, nodes: tuple[Indices, ...], slots: Indices) -> None:
    bounds, parent, depth = nodes
    for row in range(len(leaf)):
        node = leaf[row]
        while node >= 0:
            first, slot = offsets[row] - offsets[0] + depth[node], bounds[node]
            for step in range(bounds[node + 1] - slot):
                slots[np.uint64(first + step)] = slot + step  # unsigned, so not checked for wrapping around
            node = parent[node]


@kernel
def _pass_up(parent: Indices, ends: Indices) -> None:
    """Give each node the greatest end among its descendants."""
    for node in range(len(parent) - 1, -1, -1):
        if parent[node] >= 0 and ends[node] > ends[parent[node]]:
            ends[parent[node]] = ends[node]
