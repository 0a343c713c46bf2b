"""The KL divergence from a reference model: its estimators, as a reward or a loss, and its coefficient."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from torch import Tensor

from llm_data.arguments import as_tensor, require_numbers
from llm_data.objectives.trained import Trained
from llm_data.record.trajectories import Trajectories

Estimator = Literal["k1", "k2", "k3"]

# No useful ratio is beyond exp(20), and its square still fits float32 with room to sum.
MAX_LOG_RATIO = 20.0


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, *, estimator: Estimator = "k3") -> Tensor:
    """Each token's estimate of KL(policy || reference), for tokens that the policy sampled.

    With ``d = log_probs - ref_log_probs``, the ``estimator`` k1 is ``d``, k2 is ``d**2 / 2`` and k3 is
    ``exp(-d) - 1 + d`` (Schulman, "Approximating KL divergence"). k3 holds ``-d`` to at most 20, so that it
    stays finite.
    """
    log_probs = as_tensor("log_probs", log_probs)
    ref_log_probs = as_tensor("ref_log_probs", ref_log_probs, log_probs.device)
    if log_probs.shape != ref_log_probs.shape:
        raise ValueError(
            f"log_probs have shape {list(log_probs.shape)}, but ref_log_probs {list(ref_log_probs.shape)}"
        )
    difference = log_probs - ref_log_probs
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    if estimator == "k3":
        log_ratio = (-difference).clamp(max=MAX_LOG_RATIO)
        return log_ratio.expm1() - log_ratio
    raise ValueError(f"Unknown KL estimator {estimator!r}: use k1, k2 or k3")


def kl_rewards(
    batch: Trajectories,
    coef: float,
    *,
    estimator: Estimator = "k1",
    log_probs: Tensor | None = None,
    ref_log_probs: Tensor | None = None,
) -> Tensor:
    """[T]: the penalty ``-coef * KL`` on each policy token, to add to ``token_rewards``.

    Args:
        batch: The rows.
        coef: The penalty's weight.
        estimator: As in ``kl_estimate``.
        log_probs: [T] The policy's; by default, the recorded ones.
        ref_log_probs: [T] The reference model's; by default, ``tokens.extra["ref_log_probs"]``.
    """
    require_numbers(coef=coef)
    trained = Trained.of(batch)
    ref = trained.reference(ref_log_probs, "kl_rewards")
    own = trained.recorded() if log_probs is None else trained.target("log_probs", log_probs)
    return -coef * kl_estimate(own, ref, estimator=estimator)


@dataclass
class AdaptiveKL:
    """A KL coefficient that steers the measured KL to ``target`` (Ziegler et al. 2019, section 2.2).

    A fixed coefficient is just a float.
    """

    coef: float
    """The coefficient as it stands. Pass it to ``kl_rewards``, or as ``kl_coef``."""
    target: float
    """The KL to steer to."""
    _: KW_ONLY
    horizon: int = 10_000
    """The number of episodes over which the coefficient can change by about a fifth."""

    def __post_init__(self) -> None:
        require_numbers(coef=self.coef, target=self.target, horizon=self.horizon)
        if not (self.coef > 0 and self.target > 0 and self.horizon > 0):
            raise ValueError(f"coef, target and horizon must be positive; got {self}")

    def update(self, kl: float | Tensor, episodes: int) -> float:
        """Take in ``kl``, the mean over the latest ``episodes`` episodes, and give the new coefficient."""
        require_numbers(kl=kl, episodes=episodes)
        if math.isnan(kl) or not episodes >= 0:
            raise ValueError(f"kl cannot be NaN, nor episodes negative; got {kl} and {episodes}")
        error = min(max(float(kl) / self.target - 1, -0.2), 0.2)
        # One update spans at most one horizon. A longer one could turn the coefficient negative.
        self.coef *= 1 + error * min(episodes / self.horizon, 1)
        return self.coef
