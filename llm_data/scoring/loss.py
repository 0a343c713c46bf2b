"""What every loss returns, and how a batch's metrics follow from its micro-batches'."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from llm_data.arguments import list_of
from llm_data.kernels.devices import upload
from llm_data.precision import widened
from llm_data.record.totals import totals_of
from llm_data.record.trajectories import Trajectories

_NOTHING_TO_TRAIN = "The batch has nothing to train on, so its loss is NaN and its gradient is 0."


@dataclass(frozen=True)
class Loss:
    """What every objective returns."""

    loss: Tensor
    """This micro-batch's share of the whole batch's loss. Call ``backward`` on it, with no scaling.
    It is NaN, with a gradient of 0, if the whole batch has nothing to train on."""
    metrics: dict[str, Tensor]
    """Detached scalars, each a mean over this micro-batch, or NaN if it is empty. They stay on the device."""
    count: Tensor
    """How many tokens, or pairs, those means are over."""

    def __mul__(self, weight: float | Tensor) -> "Loss":
        """The loss times a weight, with the same metrics."""
        return replace(self, loss=self.loss * weight)

    __rmul__ = __mul__


def mean_metrics(losses: Iterable[Loss]) -> dict[str, float]:
    """The loss and metrics of a batch on this rank, from the ``losses`` of its micro-batches.

    Losses of several kinds may be mixed. "loss" is their sum, and a metric's mean is over those that have it.
    With nothing to train on there is no metric, and "loss" is NaN, or 0 on one empty rank of several.
    """
    losses = list_of("losses", losses, Loss)
    if not losses:
        warnings.warn(_NOTHING_TO_TRAIN, RuntimeWarning, stacklevel=2)
        return {"loss": math.nan}
    every = [_numbers(part) for part in losses]
    parts = [part for part in every if part[1] > 0]
    sums: defaultdict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    for _, count, values in parts:
        if "ess" in values:  # not a mean itself, but the mean squared ratio behind it is
            values["ess"] = values["ratio"] ** 2 / values["ess"]
        for name, value in values.items():
            sums[name] += value * count
            counts[name] += count
    means = {name: total / counts[name] for name, total in sums.items()}
    if "ess" in means:
        means["ess"] = means["ratio"] ** 2 / means["ess"]
    return {"loss": sum(loss for loss, _, _ in parts or every)} | means


def _numbers(part: Loss) -> tuple[float, int, dict[str, float]]:
    """The loss, the count and the metrics, with one wait for the device."""
    scalars = (widened(torch.as_tensor(x).detach()) for x in (part.loss, part.count, *part.metrics.values()))
    loss, count, *values = torch.stack([upload(x, part.loss.device).reshape(()) for x in scalars]).tolist()
    return loss, int(count), dict(zip(part.metrics, values, strict=True))


def masked_means(values: dict[str, Tensor], mask: Tensor, count: Tensor) -> dict[str, Tensor]:
    """The detached mean of each tensor, which must be finite, over the ``count`` true entries of ``mask``."""
    weight = mask.float()
    return {name: value.detach().float().dot(weight) / count for name, value in values.items()}


def nan_if_empty(loss: Tensor, count: Tensor, batch: Trajectories, total: str) -> Tensor:
    """``loss``, or NaN with the same gradient if the whole batch is empty: 0 would read as a perfect fit.

    ``count`` is what this batch has to train on, and ``total`` names the same count among the totals. An
    empty micro-batch or rank is only a part of a whole, and its share of the loss is rightly 0.
    """
    if not torch.compiler.is_compiling() and count:
        return loss
    if batch.totals is not None:
        totals = totals_of(batch)
        empty = (totals[total] == 0) & (totals["ranks"] > 0)  # a piece with no rows carries only zeros
    elif dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return loss
    else:
        empty = count == 0
    if not torch.compiler.is_compiling() and empty:
        warnings.warn(_NOTHING_TO_TRAIN, RuntimeWarning, stacklevel=4)
    return loss + torch.where(empty, torch.nan, 0.0)
