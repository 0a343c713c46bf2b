"""Collectors: they play an environment's prompts against a policy, and hand over batches of groups."""

from llm_envs.collectors.checkpoint import latest_checkpoint
from llm_envs.collectors.local import Collector, evaluate
from llm_envs.collectors.schedule import rewards_differ

__all__ = ["Collector", "evaluate", "latest_checkpoint", "rewards_differ"]
