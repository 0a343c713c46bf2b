"""Losses with a target for each token: the critic's, and supervised fine-tuning."""

import torch
from torch import Tensor

from llm_data.arguments import require_numbers
from llm_data.objectives.loss import Loss
from llm_data.objectives.reductions import Reduction, reduced
from llm_data.objectives.trained import Trained, as_scores
from llm_data.record.trajectories import Trajectories
from llm_data.scoring.scores import Scores


def sft_loss(
    scores: Scores | Tensor,
    batch: Trajectories,
    *,
    reduction: Reduction = "token_mean",
    length: int | None = None,
) -> Loss:
    """The negative log-likelihood of the masked tokens.

    ``score`` uses each row's ``log_prob_temperature``. For 1, give it ``batch.without_log_probs()``.

    Args:
        scores: From ``score``, or just the [T] log-probs.
        batch: The rows that were scored.
        reduction: As in ``reduce_loss``.
        length: As in ``reduce_loss``.
    """
    scores, trained = as_scores(scores), Trained.of(batch)
    shown = {"nll": -trained.select("scores.log_probs", scores.log_probs)}
    if scores.entropy is not None:
        shown["entropy"] = trained.select("scores.entropy", scores.entropy)
    return Loss(reduced(shown["nll"], trained, reduction, length), trained.means(shown), trained.count)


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
    """Half the critic's squared error on the masked tokens.

    Args:
        values: [T] The critic's predictions.
        returns: [T] Their targets, as from ``gae``.
        batch: The rows that both line up with.
        old_values: [T] The predictions that the returns were made from. With them the loss is PPO's: the
            larger of the error and the error of the values held within ``clip`` of these.
        clip: How far a value can gain by moving from ``old_values``.
        reduction: As in ``reduce_loss``.
        length: As in ``reduce_loss``.
    """
    require_numbers(clip=clip)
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
    return Loss(reduced(errors / 2, trained, reduction, length), trained.means(shown), trained.count)
