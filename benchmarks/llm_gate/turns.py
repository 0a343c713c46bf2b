"""The worker's side of one benchmark: its ``benchmark`` fixture makes calls only when the gate orders them.

The gate sends an order and waits for the reply:

- ``{"do": "time", "calls": n, "turn": i}``: time at least n calls.
- ``{"do": "first" | "resident" | "traced"}``: make one call under a memory gauge.
- ``{"do": "finish"}``: let the test run to its end.

A reply is sent only when the test is about to call again, so that no set-up or teardown on this side runs
during the other side's turn.
"""

import functools
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from llm_gate import meters

__tracebackhide__ = True  # A benchmark's traceback shows its own frames, and not the gate's.

Message = dict[str, Any]
Runner = Callable[[range | None], Any]
"""pytest-benchmark's timing loop: seconds for a range of calls, or (seconds, result) for None."""


class Turns:
    """Carries out the orders for one benchmark, over as many runs of its test as that takes."""

    def __init__(self, connection: Connection) -> None:
        self.finished = False
        self.rounds = 0  # How many have returned.
        self._connection = connection
        self._since_setup = meters.ResidentPeak()
        self._order: Message | None = None
        self._reply: Message = {}

    def call(self, fixture: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the body of ``benchmark(function)``."""
        runner = fixture._make_runner(function, args, kwargs)
        while order := self._current(fixture):
            self._carry_out(order, fixture, runner, range(order.get("calls", 1)))
        seconds, result = runner(None)
        fixture._make_stats(1).update(seconds)  # The test may read benchmark.stats.
        return result

    def pace(self, fixture: Any, warmup_rounds: int) -> None:
        """Make each round of ``benchmark.pedantic`` wait for an order.

        Such a test gets just the rounds that it asks for, since its target may not bear more. The worker
        runs it again, with new fixtures, until the gate has enough.
        """
        make_runner, warmups = fixture._make_runner, iter(range(warmup_rounds))

        def paced(runner: Runner, loops: range | None) -> Any:
            order = None if next(warmups, None) is not None else self._current(fixture)
            return self._carry_out(order, fixture, runner, loops) if order else runner(loops)

        fixture._make_runner = lambda *target: functools.partial(paced, make_runner(*target))

    def _current(self, fixture: Any) -> Message | None:
        """The order in hand, or else the next one; None once told to finish."""
        if self._order is None and not self.finished:
            self._connection.send({"event": "waiting", "group": fixture.group, **self._reply})
            order = self._connection.recv()
            self.finished = order["do"] == "finish"
            self._order, self._reply = None if self.finished else order, {}
            if "turn" in order:
                meters.move_to_core(order["turn"])
        return self._order

    def _carry_out(self, order: Message, fixture: Any, runner: Runner, loops: range | None) -> Any:
        if order["do"] != "time":
            gauges: dict[str, Any] = {"resident": meters.ResidentPeak, "traced": meters.TracedPeak}
            gauge = self._since_setup if order["do"] == "first" else gauges[order["do"]]()
            outcome = runner(loops)
            self._order, self._reply = None, {"peaks": gauge.read()}
            self.rounds += 1
            return outcome
        outcome, cpu = meters.own_time(lambda: runner(loops))
        self.rounds += 1
        so_far = self._reply or {"calls": 0, "seconds": 0.0, "cpu": 0.0}
        # A test that chose its own timer is timed by that alone.
        use_cpu = cpu is not None and so_far["cpu"] is not None and fixture._timer is time.perf_counter
        self._reply = {
            "calls": so_far["calls"] + (len(loops) if loops else 1),
            "seconds": so_far["seconds"] + (outcome if loops else outcome[0]),
            "cpu": so_far["cpu"] + cpu if use_cpu else None,
        }
        if self._reply["calls"] >= order["calls"]:
            self._order = None
        return outcome
