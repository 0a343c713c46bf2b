"""What produces trajectories: environments, tools, rewards, policies and collectors."""

from llm_envs.collectors import Collector, evaluate, latest_checkpoint, rewards_differ
from llm_envs.environments import ChatEnv, Env, Episode, Limits, Prompt, Step, check_env
from llm_envs.policies import Distribution, Policy, Reply, Request, Sampling, TransformersPolicy
from llm_envs.policies.vllm import VLLMPolicy, VLLMServerPolicy

__all__ = [
    "ChatEnv",
    "Collector",
    "Distribution",
    "Env",
    "Episode",
    "Limits",
    "Policy",
    "Prompt",
    "Reply",
    "Request",
    "Sampling",
    "Step",
    "TransformersPolicy",
    "VLLMPolicy",
    "VLLMServerPolicy",
    "check_env",
    "evaluate",
    "latest_checkpoint",
    "rewards_differ",
]
