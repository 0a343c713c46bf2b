"""Returns and advantages on flat rows.

A step is a token that the policy wrote. Other tokens are stepped over: they are not discounted, their rewards
and values are never read, and their results are 0. ``values[i]`` is the value before token i. Results are
targets, so they carry no gradient.
"""

from functools import lru_cache
from typing import TypedDict, Unpack

import torch
from torch import Tensor

from llm_data.kernels.ragged import row_index
from llm_data.objectives.scans import Steps, scan_on_cpu, scan_on_device
from llm_data.record.grouping import drawn_episodes, draws, set_sum
from llm_data.record.refusals import refuse_rows, require_length
from llm_data.record.trajectories import Trajectories


class Layout(TypedDict, total=False):
    """The keywords of every estimator. A batch given in place of offsets supplies all but ``bootstrap``."""

    mask: Tensor | None  # [T], true on the policy's tokens; all, by default
    bootstrap: Tensor | None  # [B], the value after a row, read for each episode's last row; 0 by default
    episode: Tensor | None  # [B], ids: returns carry across the rows that share one
    segment: Tensor | None  # [B], each row's place in its episode; by default, the rows are in order


def gae(
    rewards: Tensor,
    values: Tensor,
    offsets: Tensor | Trajectories,
    gamma: float,
    lam: float,
    **layout: Unpack[Layout],
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al. 2016): ``(advantages, returns)``, each [T].

    Args:
        offsets: [B + 1], or the batch itself, which also gives the mask and the episodes.
        layout: ``mask``, ``bootstrap``, ``episode`` and ``segment``, as in ``Layout``. Give an episode that
            was cut short the value of its last state as its bootstrap.
    """
    if not (0 <= gamma <= 1 and 0 <= lam <= 1):
        raise ValueError(f"gamma and lam must be in [0, 1]; got {gamma} and {lam}")
    dtype = torch.float64 if torch.float64 in (rewards.dtype, values.dtype) else torch.float32
    rewards, values = _constant(rewards, dtype), _constant(values, dtype)
    require_length("rewards", rewards, rewards.numel())
    require_length("values", values, rewards.numel())
    steps = _steps(values, offsets, layout)
    scan = scan_on_cpu if values.is_cpu else scan_on_device
    return scan(rewards, values, steps, gamma, lam)


def td_returns(
    rewards: Tensor,
    values: Tensor,
    offsets: Tensor | Trajectories,
    gamma: float,
    lam: float,
    **layout: Unpack[Layout],
) -> Tensor:
    """[T]: the TD(lambda) return. ``lam=0`` is TD(0), one step, and ``lam=1`` is TD(1), to the end."""
    return gae(rewards, values, offsets, gamma, lam, **layout)[1]


def discounted_returns(
    rewards: Tensor, offsets: Tensor | Trajectories, gamma: float, **layout: Unpack[Layout]
) -> Tensor:
    """[T]: the discounted sum of the rewards from each step to the end of its episode."""
    return gae(rewards, torch.zeros_like(rewards), offsets, gamma, 1.0, **layout)[1]


def _constant(values: Tensor, dtype: torch.dtype) -> Tensor:
    """``values`` with no gradient, as ``dtype``. Asking first is cheaper than an op that does nothing."""
    return values.detach().to(dtype) if values.requires_grad or values.dtype != dtype else values


def _steps(values: Tensor, offsets: Tensor | Trajectories, layout: Layout) -> Steps:
    if unknown := layout.keys() - Layout.__optional_keys__:
        raise TypeError(f"Unknown keywords {sorted(unknown)}: use mask, bootstrap, episode or segment")
    if isinstance(offsets, Trajectories):
        rows = offsets.rows
        layout = Layout(mask=offsets.tokens.mask, episode=rows.episode_id, segment=rows.segment) | layout
        offsets = offsets.offsets
    total, device = values.shape[0], values.device
    offsets = _checked_offsets(torch.as_tensor(offsets), total).to(device, torch.int64)
    steps = Steps(offsets, *_plain_rows(total, offsets.shape[0] - 1, values.dtype, device))
    if not layout:
        return steps

    def column(name: str, given: Tensor | None, default: Tensor, unit: str = "row") -> Tensor:
        if given is None:
            return default
        given = torch.as_tensor(given).detach().to(default)
        return require_length(name, given, default.shape[0], unit)

    mask = column("mask", layout.get("mask"), steps.mask, "token")
    bootstrap = column("bootstrap", layout.get("bootstrap"), steps.bootstrap)
    if layout.get("episode") is None:
        return steps._replace(mask=mask, bootstrap=bootstrap)
    episode = column("episode", layout.get("episode"), steps.order)
    segment = column("segment", layout.get("segment"), steps.order)
    return Steps(offsets, mask, *_episode_order(episode, segment), bootstrap)


@lru_cache(maxsize=1)
def _plain_rows(total: int, count: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """The layout where each row is an episode and each token a step. Making it costs as much as a scan."""
    mask, ends = (torch.ones(size, dtype=torch.bool, device=device) for size in (total, count))
    return mask, torch.arange(count, device=device), ends, torch.zeros(count, dtype=dtype, device=device)


def _checked_offsets(offsets: Tensor, total: int) -> Tensor:
    """The CPU kernel checks no bounds. Offsets on a GPU are left unread, which would wait for it."""
    if offsets.ndim != 1 or offsets.shape[0] == 0 or offsets.is_floating_point():
        raise ValueError(f"offsets must be B + 1 integers; got {offsets.dtype} {list(offsets.shape)}")
    if offsets.is_cpu:
        bounds = offsets.numpy()
        if bounds[0] != 0 or bounds[-1] != total or (bounds[1:] < bounds[:-1]).any():
            raise ValueError(f"offsets must rise from 0 to the {total} rewards; got {bounds}")
    return offsets


def _episode_order(episode: Tensor, segment: Tensor) -> tuple[Tensor, Tensor]:
    """The rows by episode and then by segment, and which of those end an episode."""
    episode = draws(episode, episode, segment)
    by_segment = segment.sort(stable=True).indices
    episode, by_episode = episode[by_segment].sort(stable=True)
    ends = episode != episode.roll(-1)
    ends[-1:] = True
    return by_segment[by_episode], ends


def token_rewards(batch: Trajectories) -> Tensor:
    """[T]: the batch's rewards, each on the step that earned it.

    A turn's reward goes on the last policy token up to the end of that turn, so a tool turn's reward credits
    the call. An episode's reward is its total: what its turns did not earn goes on its last policy token. An
    episode with a step and no reward at all is refused, since absent is not zero.
    """
    rows, turns, mask = batch.rows, batch.turns, batch.tokens.mask
    total = mask.shape[0]
    # latest[i] is the last policy token before i, or -1.
    steps = torch.where(mask, torch.arange(total, device=mask.device), -1)
    latest = torch.nn.functional.pad(steps, (1, 0), value=-1).cummax(0).values
    starts, row_last = batch.offsets[:-1], latest[batch.offsets[1:]]
    row_last = torch.where(row_last >= starts, row_last, -1)
    order, ends = _episode_order(rows.episode_id, rows.segment)
    before, through = _carried(row_last, order, ends)

    turn_row = row_index(batch.turn_offsets, turns.reward.shape[0])
    turn_last = latest[starts[turn_row] + turns.stop]
    turn_last = torch.where(turn_last >= starts[turn_row], turn_last, before[turn_row])
    episode = drawn_episodes(batch)
    scored = (~rows.reward.isnan()).long().index_add(0, turn_row, (~turns.reward.isnan()).long())
    refuse_rows(
        (row_last >= 0) & (set_sum(scored, episode) == 0),
        "neither its episode nor any of its turns has a reward. Leave unscored episodes out of the batch.",
    )
    earned = torch.where(turn_last >= 0, turns.reward.nan_to_num(), 0.0)
    rest = rows.reward - set_sum(torch.zeros_like(rows.reward).index_add(0, turn_row, earned), episode)
    places = torch.cat([torch.where(ends, through[order], -1), turn_last])
    amounts = torch.cat([rest[order].nan_to_num(), earned])
    # Slot 0 takes what has no step to go on.
    return amounts.new_zeros(total + 1).index_add(0, places + 1, amounts)[1:]


def _carried(row_last: Tensor, order: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, its episode's last policy token before that row, and up to its end; or -1."""
    place, last, begins = torch.arange(order.shape[0], device=order.device), row_last[order], ends.roll(1)
    through = last[torch.where((last >= 0) | begins, place, 0).cummax(0).values]
    before = torch.where(begins, -1, through.roll(1))
    return before.scatter(0, order, before), through.scatter(0, order, through)
