"""The denominators that make a loss the same however its batch is cut.

A micro-batch divides its sum of losses by the whole batch's count, so the gradients of the pieces add up
to the gradient of the whole. Data-parallel ranks average their gradients, which ``ranks`` undoes.

A micro-batch carries them in the column ``rows.totals``, one line a row. So whatever is derived from it
keeps them, like any column. Rows cut from different batches have no one whole, and a loss refuses them.

=================== ===== =====================================================================
``whole``           []    tells the batch from others
``tokens``          []    trained tokens, on all ranks
``episodes``        []    episodes with a trained token, on all ranks
``groups``          []    groups, on all ranks
``chosen_tokens``   []    as ``tokens``, less the rejected sides of pairs
``chosen_episodes`` []    as ``episodes``, less the same
``ranks``           []    how many ranks average their gradients
``episode_tokens``  [B]   for each row, the trained tokens of its episode in the whole batch
``episode_rows``    [B]   for each row, the rows of its episode in the whole batch
``group_rows``      [B]   for each row, the rows of its group in the whole batch
=================== ===== =====================================================================
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from llm_data.record.grouping import (
    drawn_episodes,
    drawn_groups,
    is_leader,
    rejected_rows,
    set_sum,
    trained_per_row,
)
from llm_data.record.parts import Batch
from llm_data.record.refusals import refuse_rows

Totals = dict[str, Tensor]
_SUMMED = ("tokens", "episodes", "groups", "chosen_tokens", "chosen_episodes")
_SCALARS = ("whole", *_SUMMED, "ranks")
_PER_ROW = ("episode_tokens", "episode_rows", "group_rows")


def totals_of(batch: Batch) -> Totals:
    """The totals that a micro-batch carries, or else the batch's own."""
    carried = batch.totals
    if carried is None:
        return own_totals(batch)
    refuse_rows(
        strays(carried),
        "this batch joins a micro-batch with rows of another batch, so a loss has no one denominator. Take "
        "the loss of each part, or make it a batch of its own by cutting it with micro_batches.",
    )
    scalars = carried[:1, : len(_SCALARS)].sum(0)  # 0 for an empty piece
    return dict(
        zip((*_SCALARS, *_PER_ROW), (*scalars.unbind(), *carried[:, len(_SCALARS) :].unbind(1)), strict=True)
    )


def strays(carried: Tensor) -> Tensor:
    """[B]: the rows that were not cut from the same batch as the first."""
    return (carried[:, 0] != carried[:1, 0]) | (carried[:, 0] < 0)


def own_totals(batch: Batch) -> Totals:
    """The totals of the batch as a whole of its own."""
    episode, group = drawn_episodes(batch), drawn_groups(batch)
    trained = trained_per_row(batch)
    episode_tokens = set_sum(trained, episode)
    counted, chosen = is_leader(episode) & (episode_tokens > 0), ~rejected_rows(batch)
    return {
        "whole": batch.rows.episode_id.sum() & (2**62 - 1),
        "tokens": trained.sum(),
        "episodes": counted.sum(),
        "chosen_tokens": (trained * chosen).sum(),
        "chosen_episodes": (counted & chosen).sum(),
        "groups": is_leader(group).sum(),
        "ranks": trained.new_ones(()),
        "episode_tokens": episode_tokens,
        "episode_rows": set_sum(torch.ones_like(episode), episode),
        "group_rows": set_sum(torch.ones_like(group), group),
    }


def all_reduced(counts: Tensor, op: Any, group: dist.ProcessGroup | None) -> Tensor:
    """``counts`` combined by ``op`` over the ranks of ``group``, all of which must call this."""
    # NCCL reduces only on a GPU, and a batch is often still on the CPU when it is cut.
    devices = [part.partition(":")[0] for part in dist.get_backend_config(group).split(",")]
    # ``init_process_group(device_id=...)`` binds a device without making it the current one.
    bound = getattr(group or dist.group.WORLD, "bound_device_id", None)
    shared = counts if counts.device.type in devices else counts.to(bound or devices[0])
    dist.all_reduce(shared, op, group)
    return shared.to(counts.device)


def summed_over_ranks(totals: Totals, group: dist.ProcessGroup | None) -> Totals:
    """The totals when each rank of ``group`` holds different episodes."""
    counts = all_reduced(torch.stack([totals[key] for key in _SUMMED]), dist.ReduceOp.SUM, group)
    return shared_by_ranks(totals | dict(zip(_SUMMED, counts, strict=True)), dist.get_world_size(group))


def shared_by_ranks(totals: Totals, ranks: int) -> Totals:
    """The totals when ``ranks`` ranks each train on a part of the batch that was counted."""
    return totals | {"ranks": torch.full_like(totals["ranks"], ranks)}


def totals_column(totals: Mapping[str, Tensor]) -> Tensor:
    """``rows.totals`` for the rows of the whole batch."""
    return torch.stack(torch.broadcast_tensors(*(totals[key] for key in (*_SCALARS, *_PER_ROW))), 1)


def from_format_1(saved: Any, batch: Batch) -> dict[str, Tensor]:
    """The field ``totals``, if any, from the TensorDict that a saved ``batch`` of format 1 has there."""
    if saved.is_empty():
        return {}
    added = {"whole": torch.tensor(0), "chosen_tokens": saved["tokens"], "chosen_episodes": saved["episodes"]}
    own = own_totals(batch)
    added["episode_rows"] = own["episode_rows"] + (own["episode_tokens"] < saved["episode_tokens"])
    return {"totals": totals_column({**added, **saved})}
