"""The KL divergence from a reference model: its estimators, as a reward or a loss, and its coefficient."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from llm_data.objectives.reductions import Trained
from llm_data.record.refusals import refuse_tokens
from llm_data.record.trajectories import Trajectories

Estimator = Literal["k1", "k2", "k3"]

# No useful ratio is beyond exp(20), and its square still fits float32 with room to sum.
MAX_LOG_RATIO = 20.0


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, estimator: Estimator = "k3") -> Tensor:
    """Each token's estimate of KL(policy || reference), for tokens that the policy sampled.

    With ``d = log_probs - ref_log_probs``: k1 is ``d``, k2 is ``d**2 / 2`` and k3 is ``exp(-d) - 1 + d``
    (Schulman, "Approximating KL divergence"). k3 holds ``-d`` to at most 20, so that it stays finite.
    """
    difference = log_probs - ref_log_probs
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    if estimator == "k3":
        log_ratio = (-difference).clamp(max=MAX_LOG_RATIO)
        return log_ratio.expm1() - log_ratio
    raise ValueError(f"Unknown KL estimator {estimator!r}: use k1, k2 or k3")


def reference(trained: Trained, given: Tensor | None) -> Tensor | None:
    """The reference model's log-probs: those given, else ``tokens.extra["ref_log_probs"]``, else None."""
    if given is None:
        given = trained.batch.tokens.extra.get("ref_log_probs", None)
    return None if given is None else trained.target("ref_log_probs", given)


def missing_reference(needed_by: str) -> ValueError:
    return ValueError(
        f"{needed_by} needs a reference model's log-probs: pass score a reference, or keep them in"
        ' batch.tokens.extra["ref_log_probs"].'
    )


def recorded(trained: Trained) -> Tensor:
    """The sampler's log-probs, once it is sure that they can be compared with a full softmax's."""
    batch = trained.batch
    rows, values = batch.rows, batch.tokens.log_probs
    truncated = (rows.log_prob_top_k > 0) | (rows.log_prob_top_p < 1)
    if torch.compiler.is_compiling() or truncated.any():
        refuse_tokens(
            batch.per_token(truncated) & trained.mask,
            batch.offsets,
            "the recorded log-probs were renormalised by top-k or top-p, so their ratio to a full softmax is"
            " not 1 even for the same weights. Record log-probs of the full softmax instead.",
        )
    return trained.target(
        "tokens.log_probs",
        values,
        "a trained token has no recorded log-prob, or an infinite one. Use ones that score recomputed: for"
        " one step on fresh rollouts, policy_loss takes old_log_probs=scores.log_probs.",
    )


def kl_rewards(
    batch: Trajectories,
    coef: float,
    estimator: Estimator = "k1",
    *,
    log_probs: Tensor | None = None,
    ref_log_probs: Tensor | None = None,
) -> Tensor:
    """[T]: the penalty ``-coef * KL`` on each policy token, to add to ``token_rewards``.

    ``log_probs`` defaults to the recorded ones, and ``ref_log_probs`` to ``tokens.extra["ref_log_probs"]``.
    """
    trained = Trained.of(batch)
    ref = reference(trained, ref_log_probs)
    if ref is None:
        raise missing_reference("kl_rewards")
    own = recorded(trained) if log_probs is None else trained.target("log_probs", log_probs)
    return -coef * kl_estimate(own, ref, estimator)


@dataclass
class AdaptiveKL:
    """A KL coefficient that steers the measured KL to ``target`` (Ziegler et al. 2019, section 2.2).

    ``horizon`` is the number of episodes over which the coefficient can change by about a fifth. A fixed
    coefficient is just a float.
    """

    coef: float
    target: float
    horizon: int = 10_000

    def __post_init__(self) -> None:
        if not (self.coef > 0 and self.target > 0 and self.horizon > 0):
            raise ValueError(f"coef, target and horizon must be positive; got {self}")

    def update(self, kl: float | Tensor, episodes: int) -> float:
        """Take in the mean KL of the latest ``episodes`` episodes, and return the new coefficient."""
        if math.isnan(kl):
            raise ValueError("The measured KL is NaN; the coefficient is unchanged")
        error = min(max(float(kl) / self.target - 1, -0.2), 0.2)
        # One update spans at most one horizon. A longer one could turn the coefficient negative.
        self.coef *= 1 + error * min(episodes / self.horizon, 1)
        return self.coef
