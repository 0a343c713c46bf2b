"""Rewards: for a turn, an episode or a group, with names and weights."""

from llm_envs.rewards.maths import MathAnswer
from llm_envs.rewards.model import RewardModel
from llm_envs.rewards.rubric import GroupReward, Reward, TurnReward
from llm_envs.rewards.text import ExactMatch, LengthPenalty, MatchesFormat, final_answer

__all__ = [
    "ExactMatch",
    "GroupReward",
    "LengthPenalty",
    "MatchesFormat",
    "MathAnswer",
    "Reward",
    "RewardModel",
    "TurnReward",
    "final_answer",
]
