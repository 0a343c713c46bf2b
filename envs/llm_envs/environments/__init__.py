"""Environments: prompts, the episodes that are played on them, and their limits."""

from llm_envs.environments.chat import ChatEnv
from llm_envs.environments.checking import check_env
from llm_envs.environments.env import Env, Limits
from llm_envs.environments.protocol import Episode, Prompt, Step
from llm_envs.environments.rollout import play_group

__all__ = ["ChatEnv", "Env", "Episode", "Limits", "Prompt", "Step", "check_env", "play_group"]
