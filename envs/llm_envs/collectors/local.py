"""Collecting in this process."""

import warnings
from dataclasses import dataclass
from typing import Unpack

import torch

from llm_data.record.trajectories import Trajectories
from llm_envs.collectors.base import BaseCollector
from llm_envs.collectors.player import Job
from llm_envs.collectors.schedule import Schedule, Settings
from llm_envs.environments.env import Env
from llm_envs.environments.rollout import play_group
from llm_envs.policies.protocol import Policy, Weights


@dataclass
class LocalPlayer:
    env: Env
    policy: Policy

    async def play(self, job: Job) -> Trajectories:
        return await play_group(self.env, self.policy, job.prompt, job.seeds)

    async def update_weights(self, weights: Weights, version: int) -> None:
        await self.policy.update_weights(weights, version)

    async def close(self) -> None:
        """The policy is the caller's, and may serve another collector."""


class _Reminder:
    """Warns of a loop that trains and never calls ``update_weights``. It watches until the first update."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._version = policy, policy.version
        self._look = getattr(policy, "source_fingerprint", None)
        self._seen: object = None

    def check(self) -> None:
        if self._look is None or self._policy.version != self._version:
            return
        before, self._seen = self._seen, self._look()
        if before is not None and before != self._seen:
            self._look = None
            warnings.warn(
                "The model has changed since the last batch, but update_weights was never called. Tokens "
                "keep their old version, and with max_lag above 0 the old weights go on sampling. "
                "Call collector.update_weights(model) after each optimizer step.",
                stacklevel=3,
            )


class Collector(BaseCollector):
    """Plays the environment's prompts against the policy, and yields batches of whole, scored groups.

    All the episodes of a batch run at once. The keywords are those of ``Schedule``: ``group_size``,
    ``groups_per_batch``, ``seed``, ``max_lag``, ``epochs``, ``shuffle``, ``keep`` and ``max_drops``.

    Args:
        device: where batches are handed over. By default they stay on the CPU.
    """

    def __init__(
        self,
        env: Env,
        policy: Policy,
        *,
        device: torch.device | str | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        if not isinstance(env, Env):
            raise TypeError(f"env must be an environment, such as ChatEnv(prompts), not {type(env).__name__}")
        if not hasattr(policy, "update_weights"):
            raise TypeError(
                f"Expected a policy like TransformersPolicy(model, tokenizer), not {type(policy).__name__}"
            )
        super().__init__(LocalPlayer(env, policy), len(env), Schedule(**settings), device, policy.version)
        if self.schedule.max_lag:
            policy.snapshot()
        self._reminder = _Reminder(policy)

    def __next__(self) -> Trajectories:
        self._reminder.check()
        return super().__next__()


def evaluate(
    env: Env, policy: Policy, *, group_size: int = 1, groups_per_batch: int = 256, seed: int = 0
) -> Trajectories:
    """Play every prompt once, in order, with the weights that the policy has now."""
    with Collector(
        env,
        policy,
        group_size=group_size,
        groups_per_batch=groups_per_batch,
        seed=seed,
        epochs=1,
        shuffle=False,
    ) as collector:
        return Trajectories.cat(list(collector))
