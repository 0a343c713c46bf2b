"""The actor: one policy and one copy of the environment, playing many groups at once."""

import asyncio
import gc
import time
from collections.abc import Callable, Sequence

from llm_data.shipping import Shipment, ship
from llm_data.timing import StageTimer, stage
from llm_envs.cluster.broadcast import Broadcast, unpacked
from llm_envs.collectors.player import Job
from llm_envs.environments.env import Env
from llm_envs.environments.rollout import play_group
from llm_envs.policies.protocol import Policy

_FIELDS = ("busy", "tokens", "calls")


class Worker:
    """It holds nothing that a new worker could not get: each job comes with the weights to play it with."""

    async def start(self, env: Env, make_policy: Callable[[], Policy]) -> bool:
        """Build the policy, and say whether it takes an adapter alone.

        This is not ``__init__``, where an error in the user's code would look like a lost worker.
        """
        self._env, self._policy = env, make_policy()
        self._serial = 0
        self._loading = asyncio.Lock()
        self._timer, self._started = StageTimer(max_spans=1).__enter__(), time.monotonic()
        return bool(getattr(self._policy, "_takes_adapters", False))

    async def catch_up(self, broadcasts: Sequence[Broadcast]) -> None:
        """Load those that are new to this worker."""
        for broadcast in broadcasts:
            if broadcast.serial > self._serial:
                # A cancelled job must not remove files that the policy is still reading.
                await asyncio.shield(self._load(broadcast))

    async def play(self, job: Job, broadcasts: Sequence[Broadcast]) -> Shipment:
        await self.catch_up(broadcasts)
        group = await play_group(self._env, self._policy, job.prompt, job.seeds)
        return ship(group.columns())

    async def timings(self) -> dict[str, float]:
        """The timer's other figures are about a trainer's time, and a worker has no trainer."""
        stages = {name.replace(" ", "_"): line for name, line in self._timer.totals().items() if line.calls}
        flat = {f"{name}/{field}": getattr(line, field) for name, line in stages.items() for field in _FIELDS}
        return flat | {"uptime": time.monotonic() - self._started}

    async def close(self) -> None:
        """Let the policy remove its files, which killing the process would not."""
        del self._policy
        gc.collect()

    async def _load(self, broadcast: Broadcast) -> None:
        async with self._loading:
            if broadcast.serial > self._serial:
                with stage("weight sync"), unpacked(broadcast, await broadcast.payload) as weights:
                    await self._policy.update_weights(weights, broadcast.version)
                self._serial = broadcast.serial
