"""Collecting in this process."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch

from llm_data.models.parts import unwrap
from llm_data.record.trajectories import Trajectories
from llm_envs.collectors.base import BaseCollector
from llm_envs.collectors.model_watch import Handover, ModelWatch, watch_of
from llm_envs.collectors.player import Job
from llm_envs.collectors.schedule import Schedule
from llm_envs.environments.env import Env
from llm_envs.environments.rollout import play_group
from llm_envs.policies.peers import Peers
from llm_envs.policies.protocol import Policy, Sampling
from llm_envs.policies.weights import Weights


@dataclass
class LocalPlayer:
    env: Env
    policy: Policy

    def __post_init__(self) -> None:
        if not hasattr(self.policy, "update_weights"):
            kind = type(self.policy).__name__
            raise TypeError(f"Expected a policy like TransformersPolicy(model, tokenizer), not {kind}")

    @property
    def version(self) -> int:
        return self.policy.version

    @property
    def sampling(self) -> Sampling | None:
        return getattr(self.policy, "sampling", None)

    def gathered(self) -> AbstractContextManager[None]:
        """A block in which the policy can sample, even if its model is sharded."""
        return self.policy.gathered() if hasattr(self.policy, "gathered") else nullcontext()

    async def play(self, job: Job) -> Trajectories:
        return await play_group(self.env, self.policy, job.prompt, job.seeds, job.sampling)

    async def update_weights(self, weights: Weights, version: int) -> None:
        await self.policy.update_weights(weights, version)

    async def close(self) -> None:
        """The policy is the caller's, and may serve another collector."""


class Collector(BaseCollector):
    """Plays the environment's prompts against the policy, and yields batches of whole, scored groups.

    All the episodes of a batch run at once. Use it in a ``with`` block, or call ``close``.

    Args:
        env: what is played.
        policy: samples the replies. It stays the caller's, and may serve ``evaluate`` and other collectors.
        weights: to sample from, as for ``update_weights``. By default, those that the policy holds.
        sampling: how replies are sampled. By default, as the policy's own settings say.
        group_size: episodes of each prompt.
        groups_per_batch: groups in a batch. The last batch of a finite run may have fewer.
        seed: with the policy's version at the start, decides the order of the prompts and every sample.
        max_lag: by how many weight updates a batch's oldest token may trail when it is handed over. With 0,
            nothing runs between batches. With more, the collector runs that many batches ahead.
        groups_in_flight: play this many groups at once, and hand over the first to finish. Slower ones go
            into later batches, within ``max_lag``. By default, groups come in the order of their prompts.
        epochs: passes over the prompts. With None, the run has no end.
        shuffle: whether each pass has an order of its own, or the environment's.
        keep: given a scored group, says whether to hand it over. The next prompt takes a dropped one's place.
        max_drops: after this many groups in a row that ``keep`` drops, the run ends with a warning. After as
            many whose episodes all fail, it raises an error.
        device: where batches are handed over. By default they stay on the CPU.
    """

    def __init__(
        self,
        env: Env,
        policy: Policy,
        *,
        weights: Weights | None = None,
        sampling: Sampling | None = None,
        group_size: int = 8,
        groups_per_batch: int = 4,
        seed: int = 0,
        epochs: int | None = None,
        shuffle: bool = True,
        max_lag: int = 0,
        groups_in_flight: int | None = None,
        keep: Callable[[Trajectories], bool] | None = None,
        max_drops: int = 256,
        device: torch.device | str | None = None,
    ) -> None:
        schedule = Schedule(
            group_size=group_size,
            groups_per_batch=groups_per_batch,
            seed=seed,
            epochs=epochs,
            shuffle=shuffle,
            max_lag=max_lag,
            keep=keep,
            max_drops=max_drops,
            groups_in_flight=groups_in_flight,
            sampling=sampling,
        )
        super().__init__(env, LocalPlayer(env, policy), schedule, device, watch_of(policy))
        model = getattr(policy, "shared_model", None)
        self._join(Peers.of(model))
        if weights is not None:
            self._begin_with(weights)
        elif self._watch.at(policy.version):
            self._follow_model()
        elif model is not None:
            self._watch.last = replace(Handover.of(model), version=policy.version)
        self._scheduler.schedule = replace(schedule, first_version=policy.version)
        self._watch.open_collectors.add(self)
        if max_lag:
            policy.snapshot()


def evaluate(
    env: Env,
    policy: Policy,
    *,
    weights: Weights | None = None,
    sampling: Sampling | None = None,
    group_size: int = 1,
    groups_per_batch: int = 256,
    seed: int = 0,
) -> Trajectories:
    """Play every prompt once, in order. If a collector has given the policy a model, with its latest weights.

    Args:
        env: what is played.
        policy: samples the replies.
        weights: to sample from, as for ``Collector``. The policy keeps them, so while a collector is using
            it, any but that collector's model is refused.
        sampling: how replies are sampled, in place of the policy's own settings.
        group_size: episodes of each prompt.
        groups_per_batch: how many groups are played at once.
        seed: decides every sample's random stream.

    Returns:
        All the groups, as one batch. ``reward_summary`` gives its mean and pass@k.
    """
    schedule = Schedule(
        group_size=group_size,
        groups_per_batch=groups_per_batch,
        seed=seed,
        epochs=1,
        shuffle=False,
        max_lag=0,
        keep=None,
        max_drops=256,
        groups_in_flight=None,
        sampling=sampling,
    )
    player = LocalPlayer(env, policy)
    watch = _watch_for_evaluating(policy, weights)
    with BaseCollector(env, player, schedule, None, watch, in_step=False) as collector:
        if weights is not None:
            collector._begin_with(weights)
        with player.gathered():
            return Trajectories.cat(list(collector))


def _watch_for_evaluating(policy: Policy, weights: Weights | None) -> ModelWatch:
    watch, shared = watch_of(policy), getattr(policy, "shared_model", None)
    last = watch.at(policy.version)
    held = last.model() if shared is None and last and last.model else shared
    if weights is None or unwrap(weights) is unwrap(held):
        # A policy that reads the model's own tensors is up to date already, so its version can stay.
        return watch if shared is None else ModelWatch()
    if watch.open_collectors:
        raise ValueError(
            "A collector is using this policy, and would go on to sample from the weights given to evaluate. "
            "Leave out weights= to evaluate the collector's, or give other weights a policy of their own."
        )
    if shared is not None:  # So that the other weights get a version of their own.
        watch.last = replace(Handover.of(shared), version=policy.version)
    return watch
