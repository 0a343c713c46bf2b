"""Collecting in this process."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from llm_data.record.trajectories import Trajectories
from llm_envs.collectors.base import BaseCollector
from llm_envs.collectors.player import Job
from llm_envs.collectors.schedule import Schedule
from llm_envs.environments.env import Env
from llm_envs.environments.rollout import play_group
from llm_envs.policies.protocol import Policy
from llm_envs.policies.weights import Weights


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
        self._look = getattr(policy, "_source_fingerprint", None)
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

    All the episodes of a batch run at once. Use it in a ``with`` block, or call ``close``.

    Args:
        env: what is played.
        policy: samples the replies. It stays the caller's, and may serve ``evaluate`` too.
        group_size: episodes of each prompt.
        groups_per_batch: groups in a batch. The last batch of a finite run may have fewer.
        seed: decides the order of the prompts and every sample's random stream.
        max_lag: by how many weight updates a batch's oldest token may trail when it is handed over. With 0,
            nothing runs between batches. With more, the collector runs that many batches ahead.
        epochs: passes over the prompts. With None, the run has no end.
        shuffle: whether each pass has an order of its own, or the environment's.
        keep: given a scored group, says whether to hand it over. The next prompt takes a dropped one's place.
        max_drops: the collector raises an error after this many groups in a row are dropped or fail wholly.
        device: where batches are handed over. By default they stay on the CPU.
    """

    def __init__(
        self,
        env: Env,
        policy: Policy,
        *,
        group_size: int = 8,
        groups_per_batch: int = 4,
        seed: int = 0,
        epochs: int | None = None,
        shuffle: bool = True,
        max_lag: int = 0,
        keep: Callable[[Trajectories], bool] | None = None,
        max_drops: int = 256,
        device: torch.device | str | None = None,
    ) -> None:
        if not hasattr(policy, "update_weights"):
            raise TypeError(
                f"Expected a policy like TransformersPolicy(model, tokenizer), not {type(policy).__name__}"
            )
        schedule = Schedule(
            group_size=group_size,
            groups_per_batch=groups_per_batch,
            seed=seed,
            epochs=epochs,
            shuffle=shuffle,
            max_lag=max_lag,
            keep=keep,
            max_drops=max_drops,
        )
        super().__init__(env, LocalPlayer(env, policy), schedule, device, policy.version)
        if max_lag:
            policy.snapshot()
        self._reminder = _Reminder(policy)

    def __next__(self) -> Trajectories:
        """The next batch of whole, scored groups. After an error or Ctrl-C, a new call retries that batch."""
        self._reminder.check()
        return super().__next__()


def evaluate(
    env: Env, policy: Policy, *, group_size: int = 1, groups_per_batch: int = 256, seed: int = 0
) -> Trajectories:
    """Play every prompt once, in order, with the weights that the policy has now.

    Args:
        env: what is played.
        policy: samples the replies.
        group_size: episodes of each prompt.
        groups_per_batch: how many groups are played at once.
        seed: decides every sample's random stream.

    Returns:
        All the groups, as one batch.
    """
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
