"""Which groups are in play. Everything here runs on the collector's event loop.

Every group numbered below the cursor has been handed over, has been dropped, or is in the *window*. Groups
leave the window in order, so a run's batches do not depend on which episode was quicker. The window holds
``max_lag`` batches, and one more once the next batch is due; that bounds both memory and lag.
"""

import asyncio
import contextlib
import itertools
import math
from dataclasses import dataclass
from typing import Any

from llm_data.record.trajectories import Trajectories
from llm_data.timing import waiting
from llm_envs.collectors.player import Player
from llm_envs.collectors.schedule import Schedule
from llm_envs.policies.weights import Weights

_STATE_FORMAT = 1
_SECONDS_TO_CANCEL = 5


@dataclass
class _Play:
    """One attempt at a group, begun when the weights were at ``version``."""

    version: int
    task: asyncio.Task[None]
    outcome: Trajectories | BaseException | None = None


@dataclass
class Counts:
    """Groups since the run began.

    Attributes:
        delivered: handed over in a batch.
        dropped: refused by ``keep``.
        replayed: played again, because weights were updated more than once a batch and left them too old.
    """

    delivered: int = 0
    dropped: int = 0
    replayed: int = 0


class Scheduler:
    def __init__(self, player: Player, prompts: int, schedule: Schedule, version: int) -> None:
        self.version = version
        self.counts = Counts()
        self._player, self._prompts, self._schedule = player, prompts, schedule
        self._end = None if schedule.epochs is None else schedule.epochs * prompts
        self._cursor = 0
        self._window: dict[int, _Play | None] = {}  # None where the group has yet to start
        self._room = 0  # in batches
        self._useless_in_a_row = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._idle = contextlib.ExitStack()

    async def next_groups(self) -> list[Trajectories]:
        """The next batch's groups, or none at the end. They stay in the window until ``commit``."""
        self._room = self._schedule.max_lag + 1
        self._fill()
        while self._room:
            outcomes = [play and play.outcome for play in self._window.values()]
            for outcome in outcomes:
                if isinstance(outcome, BaseException):
                    raise outcome
            head = outcomes[: self._schedule.groups_per_batch]
            groups = [outcome for outcome in head if isinstance(outcome, Trajectories)]
            if len(groups) == len(head):
                return groups
            self._changed.clear()
            await self._changed.wait()
        raise RuntimeError("The collector was stopped while a batch was awaited")

    async def commit(self, groups: int) -> None:
        """The first ``groups`` of the window have reached the trainer."""
        for number in list(self._window)[:groups]:
            del self._window[number]
        self.counts.delivered += groups
        self._room = self._schedule.max_lag
        self._fill()

    async def update_weights(self, weights: Weights, version: int) -> None:
        await self._player.update_weights(weights, version)
        self.version = version
        if self._room:
            self._room = self._schedule.max_lag + 1
            self._fill()

    async def pause(self) -> None:
        """Abandon unfinished and failed groups. They keep their places, and start again when next needed."""
        self._room = 0
        for number, play in self._window.items():
            if play and not isinstance(play.outcome, Trajectories):
                play.task.cancel()
                self._window[number] = None
        self._changed.set()
        self._idle.close()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_SECONDS_TO_CANCEL)

    async def state(self) -> dict[str, Any]:
        progress = {"cursor": self._cursor, "window": list(self._window), "version": self.version}
        return {"format": _STATE_FORMAT} | progress | {"counts": dict(vars(self.counts)), "run": self._run()}

    async def restore(self, state: dict[str, Any], weights: Weights) -> None:
        if (found := state.get("format")) != _STATE_FORMAT:
            raise ValueError(
                f"The saved state has format {found}, and this llm-data reads format {_STATE_FORMAT}"
            )
        for name, ours in self._run().items():
            if (saved := state["run"][name]) != ours:
                raise ValueError(f"The saved run had {name}={saved}, but this collector has {name}={ours}")
        await self.pause()
        await self.update_weights(weights, state["version"])
        self._cursor, self._window = state["cursor"], dict.fromkeys(state["window"])
        self.counts = Counts(**state["counts"])

    def _run(self) -> dict[str, int]:
        """The settings that give a group's number its meaning."""
        seed, shuffle = int(self._schedule.seed), bool(self._schedule.shuffle)
        return {"prompts": self._prompts, "seed": seed, "shuffle": shuffle}

    def _fill(self) -> None:
        """Start what there is room for, and start again what has grown too old."""
        size = self._room * self._schedule.groups_per_batch
        while len(self._window) < size and (self._end is None or self._cursor < self._end):
            self._window[self._cursor] = None
            self._cursor += 1
        for number, play in itertools.islice(self._window.items(), size):
            if play and self.version - play.version <= self._schedule.max_lag:
                continue
            if play:
                play.task.cancel()
                self.counts.replayed += 1
            self._idle.close()
            task = asyncio.create_task(self._play(number))
            self._window[number] = _Play(self.version, task)
            self._tasks.add(task)
            task.add_done_callback(self._forget)

    async def _play(self, number: int) -> None:
        job = self._schedule.job(number, self._prompts)
        outcome: Trajectories | BaseException | None
        try:
            group = await self._player.play(job)
            outcome = group if self._keeps(group) else None
        except BaseException as error:  # Even SystemExit from a tool is the trainer's to see.
            error.add_note(f"while playing the prompt at position {job.prompt}")
            outcome = error
        play = self._window.get(number)
        if play is None or play.task is not asyncio.current_task():
            return  # This attempt was abandoned.
        play.outcome = outcome
        if outcome is None:
            del self._window[number]
            self.counts.dropped += 1
            self._fill()
        self._changed.set()

    def _keeps(self, group: Trajectories) -> bool:
        """Whether to hand ``group`` over. It raises once too many in a row have had nothing to teach."""
        kept = self._schedule.keeps(group)
        failed = all(map(math.isnan, group.rows.reward.tolist())) and all("errors" in i for i in group.info)
        self._useless_in_a_row = 0 if kept and not failed else self._useless_in_a_row + 1
        if self._useless_in_a_row >= (most := self._schedule.max_drops):
            self._useless_in_a_row = 0
            raise RuntimeError(
                f"Every episode failed, or keep dropped them, in {most} groups in a row (max_drops). "
                f"The last one's errors were {group.info[0]['errors']}"
                if failed
                else f"keep dropped {most} groups in a row (max_drops). "
                f"The last one's rewards were {group.rows.reward.tolist()}"
            )
        return kept

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if self._room and self._schedule.max_lag and not self._tasks:
            self._idle.enter_context(waiting("collector", "trainer"))
