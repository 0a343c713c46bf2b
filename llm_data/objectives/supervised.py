"""Losses with a target for each token: the critic's, and supervised fine-tuning."""

import torch
from torch import Tensor

from llm_data.objectives.reductions import Loss, Reduction, Trained, reduce_loss
from llm_data.record.trajectories import Trajectories
from llm_data.scoring.scores import Scores


def sft_loss(
    scores: Scores, batch: Trajectories, *, reduction: Reduction = "token_mean", length: int | None = None
) -> Loss:
    """The negative log-likelihood of the masked tokens."""
    trained = Trained.of(batch)
    shown = {"nll": -trained.select("scores.log_probs", scores.log_probs)}
    if scores.entropy is not None:
        shown["entropy"] = trained.select("scores.entropy", scores.entropy)
    return Loss(reduce_loss(shown["nll"], batch, reduction, length), trained.means(shown), trained.count)


def value_loss(
    values: Tensor,
    returns: Tensor,
    batch: Trajectories,
    *,
    old_values: Tensor | None = None,
    clip: float = 0.2,
    reduction: Reduction = "token_mean",
    length: int | None = None,
) -> Loss:
    """Half the squared error of ``values`` [T] against ``returns`` [T], on the masked tokens.

    With ``old_values`` it is PPO's clipped loss: the larger of that error and the error of the values held
    within ``clip`` of the old ones.
    """
    if not clip >= 0:
        raise ValueError(f"clip cannot be negative; got {clip}")
    trained = Trained.of(batch)
    values, returns = trained.select("values", values), trained.target("returns", returns)
    errors = (values - returns).square()
    shown = {"value_error": errors}
    if old_values is not None:
        old = trained.target("old_values", old_values)
        held = (values.detach().clamp(old - clip, old + clip) - returns).square()
        shown["value_clip_fraction"] = held > errors
        errors = torch.where(held > errors, held, errors)
    return Loss(reduce_loss(errors / 2, batch, reduction, length), trained.means(shown), trained.count)
