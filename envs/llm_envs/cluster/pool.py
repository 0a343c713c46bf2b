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
from llm_envs.policies.protocol import Policy
from llm_envs.policies.weights import Weights

_log = logging.getLogger(__name__)
# The collector bounds the jobs. At Ray's own bound, an update would queue behind them.
_CALLS_AT_ONCE = 10_000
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
class _Seat:
    """The place of one worker and of its successors."""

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
        if not self._ray.is_initialized():
            raise RuntimeError("Call ray.init first, to choose the cluster that the workers run on")
        self._env, self._settings = self._ray.put(env), settings
        self._worker = self._ray.remote(Worker).options(
            max_concurrency=_CALLS_AT_ONCE, **settings.actor_options
        )
        self._seats = [_Seat(number, make) for number, make in enumerate(policies)]
        self._serials = itertools.count(1)
        self._broadcasts: list[Broadcast] = []
        """What a new worker needs: the latest whole model, and the latest adapter if one came after it."""
        self._takes_adapters = False
        self.lost = 0

    async def start(self) -> None:
        """Return once every worker has its policy."""
        try:
            await asyncio.gather(*(self._fill(seat) for seat in self._seats))
        except BaseException:
            await self.close()
            raise

    async def play(self, job: Job) -> Trajectories:
        for _ in range(1 + self._settings.retries):
            seat = await self._least_busy()
            seat.jobs += 1
            try:
                with stage("remote play") as span:
                    group = receive_batch(await self._call(seat, "play", job, self._broadcasts))
                    span.tokens = len(group.tokens.ids)
                    return group
            except _WorkerLost as error:
                last = error
            finally:
                seat.jobs -= 1
        raise RuntimeError(f"{1 + self._settings.retries} workers were lost while playing one group. {last}")

    async def update_weights(self, weights: Weights, version: int) -> None:
        new = await asyncio.to_thread(publish, weights, next(self._serials), version, self._takes_adapters)
        broadcasts = [*(old for old in self._broadcasts if new.is_adapter and not old.is_adapter), new]
        await self._ask_all("catch_up", broadcasts)
        self._broadcasts = broadcasts  # Not before, or weights that were refused would fail every job.

    async def timings(self) -> dict[int, dict[str, float]]:
        return await self._ask_all("timings")

    async def close(self) -> None:
        closing = [asyncio.ensure_future(seat.actor.close.remote()) for seat in self._seats if seat.ready]
        for seat in self._seats:
            seat.ready = False
            if seat.start is not None:
                seat.start.cancel()
        try:
            await asyncio.wait_for(asyncio.gather(*closing, return_exceptions=True), _SECONDS_TO_CLOSE)
        except TimeoutError:
            _log.warning("A worker did not close in %d s, and is killed", _SECONDS_TO_CLOSE)
        finally:
            for seat in self._seats:
                self._vacate(seat)
            self._broadcasts = []

    async def _ask_all(self, method: str, *args: Any) -> dict[int, Any]:
        """The answer of each worker that is ready and lives to give one."""
        seats = [seat for seat in self._seats if seat.ready]
        answers = await asyncio.gather(*(self._call(s, method, *args) for s in seats), return_exceptions=True)
        for answer in answers:
            if isinstance(answer, BaseException) and not isinstance(answer, _WorkerLost):
                raise answer
        return {s.number: a for s, a in zip(seats, answers, strict=True) if not isinstance(a, _WorkerLost)}

    async def _least_busy(self) -> _Seat:
        """A ready worker. The others carry on alone while a replacement loads its model."""
        while not (ready := [seat for seat in self._seats if seat.ready]):
            starts = [seat.start for seat in self._seats if seat.start is not None]
            pending = [start for start in starts if not start.done()]
            if not pending:
                raise RuntimeError(f"No worker is left. {starts[0].exception()}") from starts[0].exception()
            with waiting("collector", "a new worker"):
                await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        return min(ready, key=lambda seat: seat.jobs)

    async def _call(self, seat: _Seat, method: str, *args: Any) -> Any:
        actor = seat.actor
        try:
            return await self._result(getattr(actor, method).remote(*args))
        except _WorkerLost as error:
            if seat.actor is actor and seat.ready:  # The first of its calls to fail.
                _log.warning("Worker %d is lost, and is being replaced. %s", seat.number, error)
                self.lost += 1
                self._fill(seat).add_done_callback(_report_failure)
            raise

    async def _result(self, reference: Any) -> Any:
        try:
            return await reference
        except asyncio.CancelledError:
            self._ray.cancel(reference)
            raise
        except self._ray.exceptions.RayTaskError:
            raise  # From the user's code, in a worker that lives on.
        except self._ray.exceptions.RayError as error:
            raise _WorkerLost(str(error)) from error

    def _fill(self, seat: _Seat) -> asyncio.Task[None]:
        seat.ready = False
        seat.start = asyncio.create_task(self._start(seat))
        return seat.start

    async def _start(self, seat: _Seat) -> None:
        try:
            async with asyncio.timeout(self._settings.start_timeout) as deadline:
                await self._launch(seat)
        except BaseException:
            self._vacate(seat)
            if deadline.expired():
                raise TimeoutError(
                    f"Worker {seat.number} did not start in {self._settings.start_timeout:g} s. It needs "
                    f"{dict(self._settings.actor_options)}; the cluster has {self._ray.cluster_resources()}"
                ) from None
            raise

    async def _launch(self, seat: _Seat) -> None:
        for _ in range(1 + self._settings.retries):
            self._vacate(seat)
            seat.actor = self._worker.remote()
            try:
                self._takes_adapters = await self._result(
                    seat.actor.start.remote(self._env, seat.make_policy)
                )
            except _WorkerLost as error:
                last = error
            else:
                seat.ready = True
                return
        raise RuntimeError(
            f"Worker {seat.number} died {1 + self._settings.retries} times while starting. {last}"
        )

    def _vacate(self, seat: _Seat) -> None:
        """Kill the worker, so that one that is only out of reach does not keep its GPUs."""
        if seat.actor is not None:
            self._ray.kill(seat.actor)
            seat.actor = None


def _report_failure(start: asyncio.Task[None]) -> None:
    if not start.cancelled() and start.exception() is not None:
        _log.error("A lost worker could not be replaced: %s", start.exception())
