"""Ready tasks. Each function gives an environment."""

from llm_envs.tasks.grade_school import gsm8k, gsm8k_with_calculator
from llm_envs.tasks.guessing import guessing_game
from llm_envs.tasks.puzzles import countdown

__all__ = ["countdown", "gsm8k", "gsm8k_with_calculator", "guessing_game"]
