"""The one recurrence behind every return and advantage, as a CPU kernel and as torch ops.

Over an episode's policy tokens, from its last to its first::

    advantage[i] = reward[i] + gamma * value[next] - value[i] + gamma * lam * advantage[next]

After the last, the value is the episode's bootstrap and the advantage is 0.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm_data.kernels.jit import kernel
from llm_data.kernels.ragged import offsets_of, row_index

Array = NDArray[Any]


class Steps(NamedTuple):
    """Flat rows, and the order in which to read them."""

    offsets: Tensor  # [B + 1]
    mask: Tensor  # [T]
    order: Tensor  # [B]: the rows, each episode's together and first to last
    ends: Tensor  # [B]: whether row order[k] is the last of its episode
    bootstrap: Tensor  # [B], by row


def scan_on_cpu(
    rewards: Tensor, values: Tensor, steps: Steps, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Advantages and returns, in one pass that accumulates in float64."""
    layout = tuple(map(Tensor.numpy, steps))
    advantages, returns = _scan(rewards.numpy(), values.numpy(), layout, float(gamma), float(lam))
    return torch.from_numpy(advantages), torch.from_numpy(returns)


@partial(kernel, fastmath={"contract"})  # each step waits for the last, and a fused multiply-add is quicker
def _scan(
    rewards: Array, values: Array, steps: tuple[Array, ...], gamma: float, lam: float
) -> tuple[Array, Array]:
    offsets, mask, order, ends, bootstrap = steps
    advantages, returns = np.empty_like(values), np.empty_like(values)
    decay, advantage, following = gamma * lam, 0.0, 0.0
    for k in range(len(order) - 1, -1, -1):
        row = order[k]
        if ends[k]:
            advantage, following = 0.0, np.float64(bootstrap[row])
        for token in range(offsets[row + 1] - 1, offsets[row] - 1, -1):
            i = np.uint64(token)  # an unsigned index needs no check for wrapping around
            if mask[i]:
                value = np.float64(values[i])
                advantage = (rewards[i] + gamma * following - value) + decay * advantage
                following = value
                advantages[i], returns[i] = advantage, advantage + value
            else:
                advantages[i], returns[i] = 0.0, 0.0
    return advantages, returns


def scan_on_device(
    rewards: Tensor, values: Tensor, steps: Steps, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """The same in about log2(T) rounds of whole-tensor ops, none of which waits for the device."""
    total = values.shape[0]
    token, place = _reading_order(steps, total)
    episode = (steps.ends.cumsum(0) - steps.ends.long())[place]
    final = torch.where(steps.ends, torch.arange(len(steps.ends), device=token.device), len(steps.ends))
    bootstrap = steps.bootstrap[steps.order[final.flip(0).cummin(0).values.flip(0)]][place]
    mask = steps.mask[token]
    value, reward = torch.where(mask, values[token], 0.0), torch.where(mask, rewards[token], 0.0)
    # With the policy's tokens at the front, a step's successor is its neighbour.
    goes_on = mask & mask.roll(-1) & (episode == episode.roll(-1))
    goes_on[-1:] = False
    advantage = torch.where(
        mask, reward + gamma * torch.where(goes_on, value.roll(-1), bootstrap) - value, 0.0
    )
    span = 1
    while span < total:
        # Each step has summed `span` deltas, and `goes_on` says whether its episode has more.
        advantage = advantage + torch.where(goes_on, (gamma * lam) ** span * advantage.roll(-span), 0.0)
        goes_on = goes_on & goes_on.roll(-span)
        span *= 2
    return values.scatter(0, token, advantage), values.scatter(0, token, advantage + value)


def _reading_order(steps: Steps, total: int) -> tuple[Tensor, Tensor]:
    """The policy's tokens in reading order, then the others; and the place of each one's row in the order."""
    starts = offsets_of(steps.offsets.diff()[steps.order])
    place = row_index(starts, total)
    token = torch.arange(total, device=place.device) + (steps.offsets[steps.order] - starts[:-1])[place]
    policy_first = (~steps.mask[token]).sort(stable=True).indices
    return token[policy_first], place[policy_first]
