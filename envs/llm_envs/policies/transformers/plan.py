"""Which keys each query of a step reads.

Sequences that share most of their context form a *block*, which reads each of its keys once. Blocks of like
size are padded into a *bucket*, which is one attention call.
"""

import bisect
import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from llm_data.kernels.arrays import Ints
from llm_data.kernels.devices import upload

# Up to here a block's queries are few enough that reading keys, not arithmetic, is the cost.
FEW_QUERIES = 32
# As replies grow, their blocks share less and less, so those are formed anew after this many steps.
_MOST_EXTENSIONS = 16


class Run(NamedTuple):
    """The step computes the last ``count`` tokens of ``path``, in its slots from ``start`` on."""

    path: list[int]
    start: int
    count: int  # type: ignore[assignment]


class Bucket(NamedTuple):
    """Blocks of Q queries and the K keys that they read. Padded keys are on no path."""

    queries: torch.Tensor  # [block, Q] slots of the step
    query_positions: torch.Tensor  # [block, Q]
    nodes: torch.Tensor  # [block, K]
    key_positions: torch.Tensor  # [block, K]
    on_path: torch.Tensor  # [block, Q, K] whether the key belongs to the query's sequence
    whole: bool = False  # whether each block is one sequence, all of whose tokens are queries


@dataclass(slots=True)
class _Block:
    runs: list[tuple[Run, int]]
    """In the order of their paths, each with the length of the prefix that it shares with the one before."""
    queries: int = 0
    keys: int = 0


def _blocks(runs: list[Run]) -> list[_Block]:
    blocks: list[_Block] = []
    before: list[int] = []
    for run in sorted(runs):
        shared = _shared_length(before, run.path)
        if 2 * shared <= len(run.path) or blocks[-1].queries + run.count > FEW_QUERIES:
            blocks.append(_Block([]))
            shared = 0
        blocks[-1].runs.append((run, shared))
        blocks[-1].queries += run.count
        blocks[-1].keys += len(run.path) - shared
        before = run.path
    return blocks


def _shared_length(a: list[int], b: list[int]) -> int:
    """Paths in a trie never meet again once they part, so bisection finds the place."""
    return bisect.bisect(range(min(len(a), len(b))), False, key=lambda i: a[i] != b[i])


def _bucket(blocks: list[_Block], order: Ints, first_output: int, device: torch.device) -> Bucket:
    """Also fills in ``order``: for each slot, its index among the padded outputs of all buckets."""
    width, keys = max(block.queries for block in blocks), max(block.keys for block in blocks)
    queries, query_positions = np.zeros((2, len(blocks), width), np.int64)
    nodes, key_positions = np.zeros((2, len(blocks), keys), np.int64)
    on_path = np.zeros((len(blocks), width, keys), bool)
    for b, block in enumerate(blocks):
        q = k = 0
        own_nodes: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        depths: list[int] = []
        columns: list[int] = []  # of the keys on the last run's path
        for (path, start, count), shared in block.runs:
            own_nodes += path[shared:]
            positions += range(shared, len(path))
            slots += range(start, start + count)
            depths += range(len(path) - count, len(path))
            if shared:  # The keys lie in the order of their paths, so the shared ones come first.
                end = columns[shared - 1] + 1
                on_path[b, q : q + count, :end] = on_path[b, q - 1, :end]
            on_path[b, q : q + count, k : len(own_nodes)] = True
            columns[shared:] = range(k, len(own_nodes))
            q, k = len(slots), len(own_nodes)
        nodes[b, :k], key_positions[b, :k] = own_nodes, positions
        queries[b, :q], query_positions[b, :q] = slots, depths
        order[queries[b, :q]] = first_output + b * width + np.arange(q)
        nodes[b, k:] = nodes[b, 0]  # An entry that was never written may hold NaN, which no mask hides.
        on_path[b, q:, 0] = True  # The padding's result is ignored, but must be finite.
    arrays = queries, query_positions, nodes, key_positions, on_path
    whole = all(len(block.runs) == 1 and block.queries == block.keys for block in blocks)
    return Bucket._make([*(upload(torch.from_numpy(array), device) for array in arrays), whole])


class Plan:
    """The buckets of one step. If it only adds a token to each run of the ``last``, it extends those buckets.

    Attributes:
        nodes: [N] Where each slot's key and value go.
        order: [N] Each slot's index among the padded outputs of all buckets.
        one_token_each: Whether every run is of a single token.
    """

    buckets: list[Bucket]
    order: torch.Tensor
    _extensions: int

    def __init__(self, runs: list[Run], device: torch.device, last: "Plan | None" = None) -> None:
        nodes = np.array([node for run in runs for node in run.path[-run.count :]], np.int64)
        self.nodes = upload(torch.from_numpy(nodes), device)
        self._paths, self._lengths = [run.path for run in runs], [len(run.path) for run in runs]
        self.one_token_each = len(self.nodes) == len(runs)
        if last is not None and self._follows(last):
            self.buckets = [_extended(bucket, self.nodes) for bucket in last.buckets]
            self.order, self._extensions = last.order, last._extensions + 1
            return
        alike = defaultdict(list)
        for block in _blocks(runs):
            alike[max(block.queries, 15).bit_length(), max(block.keys, 255).bit_length()].append(block)
        order = np.empty(len(self.nodes), np.int64)
        self.buckets = []
        for blocks in alike.values():
            first_output = sum(bucket.queries.numel() for bucket in self.buckets)
            self.buckets.append(_bucket(blocks, order, first_output, device))
        self.order, self._extensions = upload(torch.from_numpy(order), device), 0

    def _follows(self, last: "Plan") -> bool:
        return (
            last._extensions < _MOST_EXTENSIONS
            and self.one_token_each
            and last.one_token_each
            and all(map(operator.is_, self._paths, last._paths))
            and self._lengths == [length + 1 for length in last._lengths]
        )


def _extended(bucket: Bucket, nodes: torch.Tensor) -> Bucket:
    """Each query moves on a token, and gains a key that it alone sees. So does the padding, harmlessly."""
    positions, (blocks, width) = bucket.query_positions + 1, bucket.queries.shape
    own = torch.eye(width, dtype=torch.bool, device=nodes.device).expand(blocks, -1, -1)
    return Bucket(
        bucket.queries,
        positions,
        torch.cat([bucket.nodes, nodes[bucket.queries]], 1),
        torch.cat([bucket.key_positions, positions], 1),
        torch.cat([bucket.on_path, own], 2),
    )
