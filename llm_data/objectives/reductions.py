"""From a loss for each token to one number, and the metrics that come with it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from llm_data.objectives.totals import Totals, totals_of
from llm_data.record.grouping import token_rows
from llm_data.record.refusals import refuse_tokens, require_length
from llm_data.record.trajectories import Trajectories

Reduction = Literal["token_mean", "episode_mean", "fixed_length"]


@dataclass(frozen=True)
class Loss:
    """What every objective returns.

    Attributes:
        loss: this micro-batch's share of the whole batch's loss. Call ``backward`` on it, with no scaling.
        metrics: detached scalars, each a mean over this micro-batch. They stay on the device.
        count: how many tokens, or pairs, those means are over.
    """

    loss: Tensor
    metrics: dict[str, Tensor]
    count: Tensor


def mean_metrics(losses: Iterable[Loss]) -> dict[str, float]:
    """The loss and metrics of a batch on this rank, from those of its micro-batches."""
    parts = [part for part in losses if part.count > 0]
    total = sum(int(part.count) for part in parts)
    means = {"loss": sum((part.loss.item() for part in parts), 0.0)}
    for part in parts:
        values = {name: value.item() for name, value in part.metrics.items()}
        if "ess" in values:  # not a mean itself, but the mean squared ratio behind it is
            values["ess"] = values["ratio"] ** 2 / values["ess"]
        for name, value in values.items():
            means[name] = means.get(name, 0.0) + value * int(part.count) / total
    if "ess" in means:
        means["ess"] = means["ratio"] ** 2 / means["ess"]
    return means


@dataclass(frozen=True)
class Trained:
    """The tokens that a loss covers."""

    batch: Trajectories
    mask: Tensor
    count: Tensor

    @staticmethod
    def of(batch: Trajectories) -> "Trained":
        mask = batch.tokens.mask
        return Trained(batch, mask, mask.sum())

    def select(self, name: str, values: Tensor) -> Tensor:
        """``values`` in at least float32, and 0 off the mask.

        Done before any arithmetic, this keeps a NaN on an untrained token out of the gradient too.
        """
        require_length(name, values, self.mask.shape[0])
        return torch.where(self.mask, values.to(torch.promote_types(values.dtype, torch.float32)), 0.0)

    def target(self, name: str, values: Tensor, problem: str | None = None) -> Tensor:
        """As ``select``, for a constant of the loss: it is detached, and refused unless it is finite."""
        values = self.select(name, values.detach())
        if torch.compiler.is_compiling() or not values.sum().isfinite():  # a sum is the cheapest look
            problem = problem or f"{name} is NaN or infinite on a trained token."
            refuse_tokens(~values.isfinite(), self.batch.offsets, problem)
        return values

    def means(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """The detached mean of each per-token tensor, which must be finite, over the mask."""
        weight = self.mask / self.count.clamp(min=1)
        return {name: (value.detach().to(weight.dtype) * weight).sum() for name, value in values.items()}


def share(total: Tensor, totals: Totals, key: str) -> Tensor:
    """``total`` over the whole batch's count of ``key``, allowing for the ranks' averaging."""
    return total * totals["ranks"] / totals[key].clamp(min=1)


def reduce_loss(
    losses: Tensor, batch: Trajectories, reduction: Reduction = "token_mean", length: int | None = None
) -> Tensor:
    """Reduce per-token ``losses`` [T] over the mask, to this micro-batch's share of the batch's loss.

    ``"token_mean"`` weighs every token alike and ``"episode_mean"`` every episode. ``"fixed_length"`` divides
    each episode's sum by ``length``, then takes the mean over episodes.
    """
    if (reduction == "fixed_length") != (length is not None) or (length is not None and length <= 0):
        raise ValueError(
            'reduction="fixed_length" takes a positive length, such as the cap on new tokens, and no other'
            f" reduction takes one; got reduction={reduction!r}, length={length}"
        )
    mask = batch.tokens.mask
    losses = Trained.of(batch).select("losses", losses)
    if reduction == "token_mean" and batch.totals.is_empty():
        return losses.sum() / mask.sum().clamp(min=1)  # the common case needs no sort of the episodes
    totals = totals_of(batch)
    if reduction == "token_mean":
        return share(losses.sum(), totals, "tokens")
    if reduction == "episode_mean":
        sizes = totals["episode_tokens"].clamp(min=1)[token_rows(batch)]
        return share((losses / sizes).sum(), totals, "episodes")
    if length is not None:
        return share(losses.sum() / length, totals, "episodes")
    raise ValueError(f"Unknown reduction {reduction!r}: use token_mean, episode_mean or fixed_length")
