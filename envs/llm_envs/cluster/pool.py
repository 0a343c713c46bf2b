"""Workers that are replaced when they are lost.

A job is awaited from one worker at a time, and is given to another only once Ray has failed the first call.
So each job yields exactly one group, however many workers die.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llm_data.extras import require
from llm_data.record.trajectories import Trajectories
from llm_data.shipping import receive_batch
from llm_data.timing import stage, waiting
from llm_envs.cluster.broadcast import Broadcast, publish
from llm_envs.cluster.worker import Worker
from llm_envs.collectors.player import Job
from llm_envs.environments.env import Env
from llm_envs.policies.outgoing import Outgoing, PeftForm
from llm_envs.policies.peers import Peers
from llm_envs.policies.protocol import Policy, Sampling
from llm_envs.policies.weights import Weights

_log = logging.getLogger(__name__)
_FIXED_OPTIONS = {
    # The collector limits the jobs itself. At Ray's default limit, a weight update would queue behind them.
    "max_concurrency": 10_000,
    # The pool replaces a lost worker itself. One that Ray restarted would have no policy.
    "max_restarts": 0,
    "max_task_retries": 0,
}
_SECONDS_TO_CLOSE = 10


class _WorkerLost(Exception):
    """The worker's process or machine is gone."""


@dataclass(frozen=True)
class PoolSettings:
    """See ``RayCollector``."""

    actor_options: Mapping[str, Any]
    retries: int
    start_timeout: float


@dataclass(eq=False)
class _Member:
    """One worker of the pool. Its actor is replaced when it is lost."""

    number: int
    make_policy: Callable[[], Policy]
    actor: Any = None
    start: asyncio.Task[None] | None = None
    ready: bool = False
    jobs: int = 0


class Pool:
    """A ``Player`` that gives each job to the worker with the fewest."""

    def __init__(self, env: Env, policies: Sequence[Callable[[], Policy]], settings: PoolSettings) -> None:
        self._ray = require("ray", "ray")
        if policies and not self._ray.is_initialized():
            raise RuntimeError("Call ray.init first, to choose the cluster that the workers run on")
        self._env = self._ray.put(env) if policies else None
        self._settings, self._failures = settings, env.failures
        self._actor_class = self._ray.remote(Worker).options(**{**settings.actor_options, **_FIXED_OPTIONS})
        self._members = [_Member(number, make) for number, make in enumerate(policies)]
        self._serials = itertools.count(1)
        self._broadcasts: list[Broadcast] = []
        """What a new worker needs: the latest whole model, and the latest adapter if one came after it."""
        self._peft_form: PeftForm | None = None
        self.sampling: Sampling | None = None
        self.version = self.lost = 0

    async def start(self) -> None:
        """Return once every worker has its policy."""
        await asyncio.gather(*(self._replace(member) for member in self._members))

    async def play(self, job: Job) -> Trajectories:
        for _ in range(1 + self._settings.retries):
            member = await self._least_busy()
            member.jobs += 1
            try:
                with stage("remote play") as span:
                    shipment, failures = await self._call(member, "play", job, self._broadcasts)
                    self._failures.update(failures)
                    group = receive_batch(shipment)
                    span.tokens = len(group.tokens.ids)
                    return group
            except _WorkerLost as error:
                last = error
            finally:
                member.jobs -= 1
        raise RuntimeError(f"{1 + self._settings.retries} workers were lost while playing one group. {last}")

    async def update_weights(self, weights: Weights, version: int) -> None:
        outgoing = await asyncio.to_thread(self._meet, weights)
        async with outgoing.stream.on_all_ranks("sending weights to Ray", gathers=True):
            broadcasts = []
            if self._members:
                new = await asyncio.to_thread(publish, outgoing, next(self._serials), version)
                broadcasts = [
                    *(old for old in self._broadcasts if new.is_adapter and not old.is_adapter),
                    new,
                ]
                await self._ask_all("catch_up", broadcasts)
        # Only now, because weights that the workers refused would otherwise fail every later job.
        self._broadcasts, self.version = broadcasts, version

    async def timings(self) -> dict[int, dict[str, float]]:
        return await self._ask_all("timings")

    async def close(self) -> None:
        closing = [
            asyncio.ensure_future(member.actor.close.remote()) for member in self._members if member.ready
        ]
        for member in self._members:
            member.ready = False
            if member.start is not None:
                member.start.cancel()
        try:
            await asyncio.wait_for(asyncio.gather(*closing, return_exceptions=True), _SECONDS_TO_CLOSE)
        except TimeoutError:
            _log.warning("A worker did not close in %d s, and is killed", _SECONDS_TO_CLOSE)
        finally:
            for member in self._members:
                self._kill(member)
            self._broadcasts = []

    def _meet(self, weights: Weights) -> Outgoing:
        """The ranks of a sharded model must gather the same tensors, those without workers too."""
        forms = Peers.of(weights).exchange("sending weights to Ray", self._peft_form).values()
        return Outgoing.of(weights, next(filter(None, forms), "state dict"))

    async def _ask_all(self, method: str, *args: Any) -> dict[int, Any]:
        """The answer of each worker that is ready and lives to give one."""
        members = [member for member in self._members if member.ready]
        answers = await asyncio.gather(
            *(self._call(s, method, *args) for s in members), return_exceptions=True
        )
        for answer in answers:
            if isinstance(answer, BaseException) and not isinstance(answer, _WorkerLost):
                raise answer
        return {s.number: a for s, a in zip(members, answers, strict=True) if not isinstance(a, _WorkerLost)}

    async def _least_busy(self) -> _Member:
        """A ready worker. The others carry on alone while a replacement loads its model."""
        while not (ready := [member for member in self._members if member.ready]):
            starts = [member.start for member in self._members if member.start is not None]
            pending = [start for start in starts if not start.done()]
            if not pending:
                raise RuntimeError(f"No worker is left. {starts[0].exception()}") from starts[0].exception()
            with waiting("collector", "a new worker"):
                await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        return min(ready, key=lambda member: member.jobs)

    async def _call(self, member: _Member, method: str, *args: Any) -> Any:
        actor = member.actor
        try:
            return await self._result(getattr(actor, method).remote(*args))
        except _WorkerLost as error:
            if member.actor is actor and member.ready:  # The first of its calls to fail.
                _log.warning("Worker %d is lost, and is being replaced. %s", member.number, error)
                self.lost += 1
                self._replace(member).add_done_callback(_report_failure)
            raise

    async def _result(self, reference: Any) -> Any:
        try:
            return await reference
        except asyncio.CancelledError:
            self._ray.cancel(reference)
            raise
        except (self._ray.exceptions.RayTaskError, self._ray.exceptions.UnserializableException):
            raise  # From the user's code, in a worker that lives on.
        except self._ray.exceptions.RayError as error:
            raise _WorkerLost(str(error)) from error

    def _replace(self, member: _Member) -> asyncio.Task[None]:
        member.ready = False
        member.start = asyncio.create_task(self._start(member))
        return member.start

    async def _start(self, member: _Member) -> None:
        try:
            async with asyncio.timeout(self._settings.start_timeout) as deadline:
                await self._launch(member)
        except BaseException:
            self._kill(member)
            if deadline.expired():
                raise TimeoutError(
                    f"Worker {member.number} did not start in {self._settings.start_timeout:g} s. It needs "
                    f"{dict(self._settings.actor_options)}; the cluster has {self._ray.cluster_resources()}"
                ) from None
            raise

    async def _launch(self, member: _Member) -> None:
        for _ in range(1 + self._settings.retries):
            self._kill(member)
            member.actor = self._actor_class.remote()
            try:
                self._peft_form, sampling = await self._result(
                    member.actor.start.remote(self._env, member.make_policy)
                )
            except _WorkerLost as error:
                last = error
            else:
                member.ready = True
                if member.number == 0:
                    self.sampling = sampling
                return
        raise RuntimeError(
            f"Worker {member.number} died {1 + self._settings.retries} times while starting. {last}"
        )

    def _kill(self, member: _Member) -> None:
        """Kill the worker, so that one that is only out of reach does not keep its GPUs."""
        if member.actor is not None:
            self._ray.kill(member.actor)
            member.actor = None


def _report_failure(start: asyncio.Task[None]) -> None:
    if not start.cancelled() and start.exception() is not None:
        _log.error("A lost worker could not be replaced: %s", start.exception())
