"""Advantages, returns and losses on flat rows."""

from llm_data.objectives.baselines import group_advantages, whiten
from llm_data.objectives.estimators import discounted_returns, gae, td_returns, token_rewards
from llm_data.objectives.kl import AdaptiveKL, kl_estimate, kl_rewards
from llm_data.objectives.pairs import dpo_loss, reward_model_loss
from llm_data.objectives.policy import policy_loss
from llm_data.objectives.reductions import Loss, mean_metrics, reduce_loss
from llm_data.objectives.supervised import sft_loss, value_loss
from llm_data.objectives.windows import Windows

__all__ = [
    "AdaptiveKL",
    "Loss",
    "Windows",
    "discounted_returns",
    "dpo_loss",
    "gae",
    "group_advantages",
    "kl_estimate",
    "kl_rewards",
    "mean_metrics",
    "policy_loss",
    "reduce_loss",
    "reward_model_loss",
    "sft_loss",
    "td_returns",
    "token_rewards",
    "value_loss",
    "whiten",
]
