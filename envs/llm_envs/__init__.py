"""What produces trajectories: environments, tools, rewards, policies and collectors."""

from llm_envs.collectors import *  # noqa: F403
from llm_envs.environments import *  # noqa: F403
from llm_envs.policies import *  # noqa: F403
from llm_envs.policies.vllm import *  # noqa: F403
