"""Ready tasks. Each function gives an environment, and passes further keywords on to it."""

from llm_envs.tasks.countdown import countdown
from llm_envs.tasks.grade_school import gsm8k, gsm8k_with_calculator
from llm_envs.tasks.guessing import guessing_game

__all__ = ["countdown", "gsm8k", "gsm8k_with_calculator", "guessing_game"]
