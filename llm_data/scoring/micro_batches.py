"""Cutting a batch into pieces that fit in memory, and whose gradients add up to the whole's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
import torch.distributed as dist

from llm_data.kernels.trie import Indices, Trie, build_trie
from llm_data.objectives.grouping import drawn_episodes, drawn_groups
from llm_data.objectives.totals import shared_by_ranks, summed_over_ranks, totals_for_rows, totals_of
from llm_data.scoring.partition import Partition

if TYPE_CHECKING:
    from llm_data.record import Trajectories

Together = Literal["episode", "group"] | None


def micro_batches(
    batch: Trajectories,
    max_tokens: int,
    *,
    together: Together = None,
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
        shard: ``(rank, ranks)`` where all ranks hold the same batch: return this rank's even share of it,
            with no communication. ``(0, 1)`` ignores the other ranks.
        process_group: The ranks that average their gradients, if not all.
    """
    rank, ranks = shard or (0, 1)
    if max_tokens < 1 or not 0 <= rank < ranks or together not in (None, "episode", "group"):
        raise ValueError(
            "micro_batches needs max_tokens >= 1, 0 <= rank < ranks, and together None, 'episode' or 'group'; "
            f"got max_tokens={max_tokens}, shard={shard}, together={together!r}"
        )
    order, bounds, partition = _sorted_sets(batch, max_tokens, together)
    runs, totals = partition.cheapest(max_tokens), totals_of(batch)
    if shard is None and dist.is_available() and dist.is_initialized():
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
        pieces.append(batch[rows])
        pieces[-1].totals = totals_for_rows(totals, rows)
    return pieces


def _most_on_any_rank(count: int, group: dist.ProcessGroup | None) -> int:
    most = torch.tensor(count, device="cuda" if dist.get_backend(group) == dist.Backend.NCCL else "cpu")
    dist.all_reduce(most, dist.ReduceOp.MAX, group)
    return int(most)


def _sorted_sets(batch: Trajectories, budget: int, together: Together) -> tuple[Indices, Indices, Partition]:
    """The rows set by set, where each set starts among them, and the cost of cutting between sets."""
    ids, offsets = batch.tokens.ids.cpu().numpy(), batch.offsets.cpu().numpy()
    trie = build_trie(ids, offsets)
    labels, sizes = _sets(batch, ids, offsets, budget, together)
    # A set takes the place of its first row in the trie's order, and shares what that row shares.
    names, firsts, which = np.unique(labels[trie.order], return_index=True, return_inverse=True)
    places = np.sort(firsts)
    order = trie.order[np.argsort(firsts[which], kind="stable")]
    by_place = np.argsort(firsts)
    bounds = np.concatenate([[0], np.cumsum(np.bincount(which)[by_place])])
    return order, bounds, Partition(sizes[names[by_place]].tolist(), _shared_between(trie, places))


def _shared_between(trie: Trie, places: Indices) -> list[int]:
    """The common prefix of each of these sorted rows with the one before it in ``places``."""
    if len(places) < 2:
        return [0] * len(places)
    return [0, *np.minimum.reduceat(trie.shared[1 : places[-1] + 1], places[:-1]).tolist()]


def _sets(
    batch: Trajectories, ids: Indices, offsets: Indices, budget: int, together: Together
) -> tuple[Indices, Indices]:
    """Label the rows that go together with the index of one of them, and give each label's tokens."""
    labels, sizes = np.arange(len(batch)), np.diff(offsets)
    _refuse_over(sizes, budget, "Row {}")
    for kind, drawn in (("episode", drawn_episodes), ("group", drawn_groups)):
        wider = drawn(batch).cpu().numpy()
        wanted = np.bincount(wider)[wider] == 2 if kind == "group" and together != kind else wider >= 0
        if (wider == labels)[wanted].all():
            continue
        wider_sizes = _tokens_by_label(ids, offsets, wider)
        if together == kind:
            _refuse_over(wider_sizes, budget, f"The {kind} of row {{}}")
        joined = wanted & (wider_sizes[wider] <= budget)
        labels, sizes = np.where(joined, wider, labels), np.where(joined, wider_sizes[wider], sizes)
    return labels, sizes


def _tokens_by_label(ids: Indices, offsets: Indices, labels: Indices) -> Indices:
    """[B] The tokens of each label's rows, after sharing among themselves."""
    lengths = np.diff(offsets)
    trie = build_trie(ids + np.repeat(labels << 32, lengths), offsets)
    return np.bincount(labels[trie.order], lengths[trie.order] - trie.shared, len(labels)).astype(np.int64)


def _refuse_over(sizes: Indices, budget: int, subject: str) -> None:
    if len(sizes) and sizes.max() > budget:
        raise ValueError(
            f"{subject.format(sizes.argmax())} has {sizes.max()} tokens, which is over max_tokens={budget}, "
            "and it is never cut. Raise max_tokens, or leave it out."
        )
