"""A collector whose groups are played by Ray actors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from llm_data.record.trajectories import Trajectories
from llm_envs.cluster.pool import Pool, PoolSettings
from llm_envs.collectors.base import BaseCollector
from llm_envs.collectors.model_watch import ModelWatch
from llm_envs.collectors.schedule import Schedule
from llm_envs.collectors.scheduler import Scheduler
from llm_envs.environments.env import Env
from llm_envs.policies.peers import Peers
from llm_envs.policies.protocol import Policy, Sampling
from llm_envs.policies.weights import Weights
from llm_envs.threads.loop import run


class RayCollector(BaseCollector):
    """Gives the batches that ``Collector`` would, from workers on a Ray cluster.

    A lost worker is replaced, and its groups are played again with the same seeds. The keywords from
    ``weights`` to ``device`` mean what they do for ``Collector``.

    Args:
        env: the environment, of which each worker gets a copy.
        policies: one function for each worker, which builds that worker's policy: ``[make_policy] * 8``.
            A rank of a sharded ``weights`` may have none. It takes part in updates, and gets empty batches.
        actor_options: Ray's options for each worker, such as ``{"num_gpus": 1}``. By default, one CPU.
        retries: how often one group is played again, or one worker started again, before giving up.
        start_timeout: the most seconds for a worker to find room on the cluster and build its policy.
    """

    def __init__(
        self,
        env: Env,
        policies: Sequence[Callable[[], Policy]],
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
        actor_options: Mapping[str, Any] | None = None,
        retries: int = 3,
        start_timeout: float = 900.0,
    ) -> None:
        is_list = isinstance(policies, Sequence) and all(map(callable, policies))
        if not is_list or (not policies and Peers.of(weights).alone):
            raise TypeError("policies is a list with a function for each worker, such as [make_policy] * 2")
        if retries < 0:
            raise ValueError(f"retries must be at least 0, got {retries}")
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
        options = {"num_cpus": 1, **(actor_options or {})}
        self._pool = Pool(env, policies, PoolSettings(options, retries, start_timeout))
        super().__init__(env, self._pool, schedule, device, ModelWatch())
        if not policies:
            self._scheduler = Scheduler(self._pool, 0, replace(schedule, epochs=1))
        try:
            run(self._pool.start())
            if weights is not None:
                self._begin_with(weights)
        except BaseException:
            self.close()
            raise

    @property
    def workers_lost(self) -> int:
        """How many workers have been lost since the collector started."""
        return self._pool.lost

    def worker_timings(self, *, prefix: str = "time/") -> dict[str, float]:
        """Each worker's stages since it started, flat for any logger: ``time/worker_0/generate/busy``.

        Args:
            prefix: the start of every key.
        """
        timings = run(self._pool.timings()).items()
        return {f"{prefix}worker_{n}/{name}": value for n, flat in timings for name, value in flat.items()}
