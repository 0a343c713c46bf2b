"""Advantages that need no critic: each episode's reward against the rest of its group."""

import torch
from torch import Tensor

from llm_data.arguments import as_tensor, one_each, require_numbers, require_type
from llm_data.precision import widened
from llm_data.record.grouping import is_leader, leaders, set_max, set_sum
from llm_data.record.refusals import refuse_rows
from llm_data.record.trajectories import Trajectories, require_batch


def group_advantages(
    batch: Trajectories,
    scale: bool = True,
    *,
    leave_one_out: bool = False,
    partial: bool = False,
    eps: float = 1e-6,
) -> Tensor:
    """[B]: each row's reward less its group's mean.

    An episode counts once, however many rows it has. An unscored episode is left out of the statistics and
    gets 0, as does every episode of a group whose rewards are all equal.

    Args:
        batch: Whole groups.
        scale: Divide by the group's sample standard deviation plus ``eps``, as GRPO does. Dr. GRPO does not.
        leave_one_out: Take the mean over the group's other episodes, as RLOO does (with ``scale=False``).
        partial: Accept a group with fewer episodes than it was collected with.
        eps: Keeps a tiny deviation from making a huge advantage.
    """
    require_type("scale", scale, bool, "True or False")
    require_numbers(eps=eps)
    rows = require_batch(batch).rows
    reward, episode, group = rows.reward.float(), leaders(rows.episode_id), leaders(rows.group_id)
    scored, first = ~reward.isnan(), is_leader(episode)
    refuse_rows(reward.isinf(), "the reward is infinite. Use NaN or None for an episode with no score.")
    refuse_rows(
        ~torch.isclose(reward, reward[episode], rtol=0, atol=0, equal_nan=True),
        "its reward differs from that of an earlier row of its episode. An episode's rows share one reward.",
    )
    if not partial:
        refuse_rows(
            set_sum(first.long(), group) < rows.group_size,
            "the batch holds only part of this row's group, which would bias its baseline. Compute advantages"
            " before cutting the batch, sample whole groups, or pass partial=True.",
        )
    counted = (first & scored).float()
    count = set_sum(counted, group)
    # Measuring from the group's best reward makes equal rewards exactly 0, whatever a mean would round to.
    shifted = torch.where(scored, reward - set_max(torch.where(scored, reward, -torch.inf), group), 0.0)
    centred = torch.where(scored, shifted - set_sum(shifted * counted, group) / count, 0.0)
    others = (count - 1).clamp(min=1)
    advantage = centred * count / others if leave_one_out else centred
    if not scale:
        return advantage
    deviation = (set_sum(centred.square() * counted, group) / others).sqrt()
    return torch.where(deviation > 0, advantage / (deviation + eps), 0.0)


def whiten(values: Tensor, mask: Tensor | None = None, *, center: bool = True, eps: float = 1e-8) -> Tensor:
    """Flat ``values`` with mean 0 and sample variance 1 over ``mask``, and 0 off it.

    Whiten a whole batch, before it is cut. ``center=False`` scales about the mean and keeps it. ``eps`` is
    added to the variance.
    """
    require_numbers(eps=eps)
    values = widened(as_tensor("values", values))
    if values.ndim != 1:
        raise ValueError(f"values must be flat, shape [T]; got {list(values.shape)}")
    mask = (torch.ones_like(values) if mask is None else one_each("mask", mask, values)).bool()
    count = mask.sum()
    mean = torch.where(mask, values, 0.0).sum() / count.clamp(min=1)
    centred = torch.where(mask, values - mean, 0.0)
    # Take out what the mean was rounded by, which for equal values would be all that is scaled up.
    centred = torch.where(mask, centred - centred.sum() / count.clamp(min=1), 0.0)
    white = centred * (centred.square().sum() / (count - 1).clamp(min=1) + eps).rsqrt()
    return white if center else torch.where(mask, white + mean, 0.0)
