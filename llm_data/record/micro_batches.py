"""Cutting a batch into pieces that fit in memory, and whose gradients add up to the whole's."""

from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from llm_data.arguments import require_numbers
from llm_data.kernels.trie import Indices, build_trie
from llm_data.record.fields import Columns
from llm_data.record.grouping import drawn_episodes, drawn_groups
from llm_data.record.partition import Partition
from llm_data.record.parts import Batch
from llm_data.record.prefixes import prefix_keys
from llm_data.record.selection import select
from llm_data.record.totals import (
    Totals,
    all_reduced,
    own_totals,
    shared_by_ranks,
    strays,
    summed_over_ranks,
    totals_column,
    totals_of,
)

Together = Literal["episode", "group"] | None


def require_budget(max_tokens: int) -> None:
    require_numbers(max_tokens=max_tokens)
    if not max_tokens >= 1:
        raise ValueError(f"max_tokens must be at least 1, not {max_tokens}")


def row_sets(batch: Batch, max_tokens: int, together: Together, share_prefixes: bool) -> "RowSets":
    """Which rows no cut may part. The arguments are those of ``Trajectories.micro_batches``."""
    require_budget(max_tokens)
    if together not in (None, "episode", "group"):
        raise ValueError(f"together must be 'episode', 'group' or None, not {together!r}")
    sets = RowSets(batch, max_tokens, share_prefixes)
    sets.refuse_too_long("Row")
    episodes, groups = drawn_episodes(batch).cpu().numpy(), drawn_groups(batch).cpu().numpy()
    sets.join(episodes, np.inf if together else max_tokens)
    sets.refuse_too_long("The episode of row")
    if together == "group":
        sets.join(groups, np.inf)
        sets.refuse_too_long("The group of row")
    else:
        sets.join(groups, max_tokens, np.bincount(groups)[groups] == 2)
    return sets


def cut(sets: "RowSets", shard: tuple[int, int] | None, group: dist.ProcessGroup | None) -> list[Columns]:
    """This rank's pieces, each carrying the loss denominators of the whole."""
    batch, budget, (rank, ranks) = sets.batch, sets.budget, _rank_and_ranks(shard)
    order, bounds, partition = sets.in_order()
    runs, totals = partition.cheapest(budget), whole_totals(batch, shard, group)
    if shard is None and dist.is_available() and dist.is_initialized():
        count = int(all_reduced(torch.tensor(len(runs)), dist.ReduceOp.MAX, group))
        runs = runs if count == len(runs) else partition.even(budget, count)
    elif ranks > 1:
        runs = partition.even(budget, -(-len(runs) // ranks) * ranks)
        # Dealt to and fro, so that no rank always gets the largest of a round.
        runs = [run for i, run in enumerate(runs) if i % (2 * ranks) in (rank, 2 * ranks - 1 - rank)]
    columns, pieces = batch.columns() | {"rows.totals": totals_column(totals)}, []
    for start, stop in runs:
        rows = torch.as_tensor(np.sort(order[bounds[start] : bounds[stop]]), device=batch.offsets.device)
        pieces.append(select(columns, rows))
    return pieces


def whole_totals(batch: Batch, shard: tuple[int, int] | None, group: dist.ProcessGroup | None) -> Totals:
    """The denominators that the batch's pieces carry. Without ``shard``, all ranks must call this."""
    is_piece = batch.totals is not None and not strays(batch.totals).any()
    totals, ranks = totals_of(batch) if is_piece else own_totals(batch), _rank_and_ranks(shard)[1]
    if shard is None and dist.is_available() and dist.is_initialized():
        summed = summed_over_ranks(totals, group)
        return totals if totals["ranks"] > 1 else summed  # a piece may have counted the other ranks already
    return shared_by_ranks(totals, ranks) if ranks > 1 else totals


def with_totals(batch: Any, shard: tuple[int, int] | None, group: dist.ProcessGroup | None) -> Any:
    """The whole batch as one piece of itself."""
    totals = totals_column(whole_totals(batch, shard, group))
    return batch.from_columns(batch.columns() | {"rows.totals": totals})


def _rank_and_ranks(shard: tuple[int, int] | None) -> tuple[int, int]:
    match shard:
        case None:
            return 0, 1
        case (Integral(), Integral()) if 0 <= shard[0] < shard[1]:
            return shard
    raise ValueError(f"shard must be (rank, ranks), with 0 <= rank < ranks, not {shard!r}")


class RowSets:
    """The sets of rows that stay together, each labelled by the index of one of its rows."""

    def __init__(self, batch: Batch, budget: int, share_prefixes: bool) -> None:
        self.batch, self.budget = batch, budget
        self.ids, self.offsets = prefix_keys(batch.columns()).cpu().numpy(), batch.offsets.cpu().numpy()
        self.lengths, self.share_prefixes = np.diff(self.offsets), share_prefixes
        self.labels = np.arange(len(self.lengths))
        self.sizes = self.lengths
        """[B] The tokens of each row's set."""

    def refuse_too_long(self, subject: str) -> None:
        if (self.sizes > self.budget).any():
            raise ValueError(
                f"{subject} {self.sizes.argmax()} has {self.sizes.max()} tokens, which is over "
                f"max_tokens={self.budget}, and it is never cut. Raise max_tokens, or use backward."
            )

    def join(self, wider: Indices, limit: float, wanted: NDArray[np.bool_] | bool = True) -> None:
        """Take the ``wider`` labels for the ``wanted`` rows, where that gives sets within ``limit``."""
        if not (wanted & (wider != self.labels)).any():
            return
        sizes = np.bincount(wider, self._added_within(wider)).astype(np.int64)[wider]
        joined = wanted & (sizes <= limit)
        self.labels, self.sizes = np.where(joined, wider, self.labels), np.where(joined, sizes, self.sizes)

    def _added_within(self, labels: Indices) -> Indices:
        """[B] The tokens that each row adds to the trie of the rows with its label."""
        added = self.lengths.copy()
        if self.share_prefixes:
            trie = build_trie(self.ids + np.repeat(labels << 32, self.lengths), self.offsets)
            added[trie.order] -= trie.shared
        return added

    def in_order(self) -> tuple[Indices, Indices, Partition]:
        """The rows set by set, where each set starts among them, and the cost of cutting between sets."""
        trie = build_trie(self.ids, self.offsets)
        # A set takes the place of its first row in the trie's order, and shares what that row shares.
        _, firsts, which = np.unique(self.labels[trie.order], return_index=True, return_inverse=True)
        places, counts = np.unique(firsts[which], return_counts=True)
        shared = np.zeros_like(places)
        if self.share_prefixes and len(places) > 1:
            shared[1:] = np.minimum.reduceat(trie.shared[1 : places[-1] + 1], places[:-1])
        partition = Partition(self.sizes[trie.order[places]].tolist(), shared.tolist())
        order = trie.order[np.argsort(firsts[which], kind="stable")]
        return order, np.cumsum(np.append(0, counts)), partition
