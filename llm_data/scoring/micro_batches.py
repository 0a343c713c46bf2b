"""Cutting a batch into pieces that fit in memory, and whose gradients add up to the whole's."""

from typing import Literal

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from llm_data.kernels.trie import Indices, build_trie
from llm_data.objectives.totals import shared_by_ranks, summed_over_ranks, totals_for_rows, totals_of
from llm_data.record.grouping import drawn_episodes, drawn_groups
from llm_data.record.trajectories import Trajectories
from llm_data.scoring.partition import Partition

Together = Literal["episode", "group"] | None


def micro_batches(
    batch: Trajectories,
    max_tokens: int,
    *,
    together: Together = None,
    share_prefixes: bool = True,
    shard: tuple[int, int] | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> list[Trajectories]:
    """Cut ``batch`` into pieces of whole rows, each carrying the loss denominators of the whole.

    Under ``torch.distributed`` every rank must call this with its own batch, unless it passes ``shard``. All
    get the same number of pieces, and denominators summed over the ranks. A rank with too few rows gets
    some empty pieces, which it scores like any other.

    Args:
        batch: The rows of one optimizer step.
        max_tokens: The most tokens in a piece, each shared prefix counting once.
        together: Never part the rows of an ``"episode"``, or of a ``"group"``. By default, episodes and
            groups of two stay whole where they fit.
        share_prefixes: Turn off to count every token, for ``pack`` or a model that shares no prefix.
        shard: ``(rank, ranks)`` where all ranks hold the same batch: return this rank's even share of it,
            with no communication. ``(0, 1)`` ignores the other ranks.
        process_group: The ranks that average their gradients, if not all.
    """
    rank, ranks = shard or (0, 1)
    if max_tokens < 1 or not 0 <= rank < ranks or together not in (None, "episode", "group"):
        raise ValueError(
            "micro_batches needs max_tokens >= 1, 0 <= rank < ranks, and together 'episode' or 'group'; "
            f"got max_tokens={max_tokens}, shard={shard}, together={together!r}"
        )
    order, bounds, partition = _sets_of(batch, max_tokens, together, share_prefixes).in_order()
    runs, totals = partition.cheapest(max_tokens), totals_of(batch)
    if shard is None and dist.is_available() and dist.is_initialized():
        if totals["ranks"] == 1:  # a piece that is cut again has counted the other ranks already
            totals = summed_over_ranks(totals, process_group)
        count = _most_on_any_rank(len(runs), process_group)
        runs = runs if count == len(runs) else partition.even(max_tokens, count)
    elif ranks > 1:
        totals = shared_by_ranks(totals, ranks)
        runs = partition.even(max_tokens, -(-len(runs) // ranks) * ranks)
        # Dealt to and fro, so that no rank always gets the largest of a round.
        runs = [run for i, run in enumerate(runs) if i % (2 * ranks) in (rank, 2 * ranks - 1 - rank)]
    pieces = []
    for start, stop in runs:
        rows = torch.as_tensor(np.sort(order[bounds[start] : bounds[stop]]), device=batch.offsets.device)
        pieces.append(batch.from_columns(batch[rows].columns(), totals_for_rows(totals, rows)))
    return pieces


def _most_on_any_rank(count: int, group: dist.ProcessGroup | None) -> int:
    most = torch.tensor(count, device="cuda" if dist.get_backend(group) == dist.Backend.NCCL else "cpu")
    dist.all_reduce(most, dist.ReduceOp.MAX, group)
    return int(most)


class _Sets:
    """The sets of rows that stay together, each labelled by the index of one of its rows."""

    def __init__(self, batch: Trajectories, share_prefixes: bool) -> None:
        self.ids, self.offsets = batch.tokens.ids.cpu().numpy(), batch.offsets.cpu().numpy()
        self.lengths, self.share_prefixes = np.diff(self.offsets), share_prefixes
        self.labels = np.arange(len(batch))
        self.sizes = self.lengths
        """[B] The tokens of each row's set."""

    def refuse_over(self, budget: int, subject: str) -> None:
        if (self.sizes > budget).any():
            raise ValueError(
                f"{subject} {self.sizes.argmax()} has {self.sizes.max()} tokens, which is over "
                f"max_tokens={budget}, and it is never cut. Raise max_tokens, or leave it out."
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
        return (
            trie.order[np.argsort(firsts[which], kind="stable")],
            np.cumsum(np.append(0, counts)),
            partition,
        )


def _sets_of(batch: Trajectories, budget: int, together: Together, share_prefixes: bool) -> _Sets:
    sets = _Sets(batch, share_prefixes)
    sets.refuse_over(budget, "Row")
    episodes, groups = drawn_episodes(batch).cpu().numpy(), drawn_groups(batch).cpu().numpy()
    sets.join(episodes, np.inf if together else budget)
    sets.refuse_over(budget, "The episode of row")
    if together == "group":
        sets.join(groups, np.inf)
        sets.refuse_over(budget, "The group of row")
    else:
        sets.join(groups, budget, np.bincount(groups)[groups] == 2)
    return sets
