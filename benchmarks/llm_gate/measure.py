"""One measurement of one benchmark: short rounds in turn on two warm processes, then peak memory."""

import math
import statistics
import time
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from llm_gate.settings import Settings
from llm_gate.side import Side, Stopped
from llm_gate.turns import Message

ROUND_SECONDS = 0.004
MIN_ROUNDS = 6  # The fewest that give a 95% interval for a median.
GOOD_ROUNDS = 16  # With fewer, a busy machine can make a narrow interval by chance.
TURNS_PER_CORE = 8


class Estimate(NamedTuple):
    """A relative change in time per call, with its 95% interval: 0.1 is 10% slower."""

    value: float
    low: float
    high: float


def median_interval(values: list[float]) -> Estimate:
    """The median, between the order statistics that hold it 95 times in 100 whatever the distribution."""
    ordered, count = sorted(values), len(values)
    # The normal approximation to the binomial, which errs on the wide side.
    rank = max(0, math.floor((count + 1 - 1.96 * math.sqrt(count)) / 2) - 1)
    return Estimate(statistics.median(ordered), ordered[rank], ordered[-1 - rank])


@dataclass
class Sample:
    """One side's seconds per call in each round, and its peak bytes on each gauge."""

    times: list[float]
    peaks: dict[str, int]


@dataclass
class Measurement:
    """A benchmark on the working tree and, unless it ran alone, on the revision."""

    group: str | None
    change: Sample
    base: Sample | None = None

    @cached_property
    def estimate(self) -> Estimate:
        assert self.base
        return _compare(self.change.times, self.base.times)


def _compare(change: list[float], base: list[float]) -> Estimate:
    return median_interval([ours / theirs - 1 for ours, theirs in zip(change, base, strict=True)])


def measure(name: str, sides: list[Side], settings: Settings) -> Measurement:
    """Measure ``name`` on ``sides``: the working tree's, then the revision's if there is one."""
    try:
        for side in sides:
            side.prepare(name)
        for side in sides:
            side.send(name=name)
        group = _gather(sides)[0]["group"]
        first = _together(sides, do="first")
        times = _time(sides, settings)
        peaks = _peaks(sides, first)
        _together(sides, do="finish")
    except Stopped:
        for side in sides:
            side.abandon()
        raise
    return Measurement(group and str(group), *map(Sample, times, peaks))


def _gather(sides: list[Side]) -> list[Message]:
    """Every side's next message. All are heard before any is blamed, and the working tree's comes first."""
    messages, stops = [], []
    for side in sides:
        try:
            messages.append(side.receive())
        except Stopped as stopped:
            stops.append(stopped)
    if stops:
        raise stops[0]
    return messages


def _together(sides: list[Side], do: str) -> list[Message]:
    for side in sides:
        side.send(do=do)
    return _gather(sides)


def _round(sides: list[Side], calls: int, turn: int) -> list[float]:
    """Seconds per call on each side, one after the other, all by the same clock."""
    replies = []
    for side in sides:
        side.send(do="time", calls=calls, turn=turn)
        replies.append(side.receive())
    clock = "cpu" if all(reply["cpu"] for reply in replies) else "seconds"
    return [max(reply[clock], 1e-9) / reply["calls"] for reply in replies]


def _calibrate(sides: list[Side]) -> int:
    """How many calls fill a round. The sides always make as many, so their state stays alike."""
    calls = 1
    while True:
        start = time.perf_counter()
        # The best of two, since a call may still be warming up.
        slowest = min(max(_round(sides, calls, 0)) for _ in range(2))
        # Set-up between pedantic rounds is not timed, but must not make a round last for ever.
        if slowest * calls * 2 > ROUND_SECONDS or time.perf_counter() - start > 50 * ROUND_SECONDS:
            return calls
        calls = min(calls * 10, round(ROUND_SECONDS / slowest))


def _time(sides: list[Side], settings: Settings) -> list[list[float]]:
    calls = _calibrate(sides)
    times: list[list[float]] = [[] for _ in sides]
    start = time.perf_counter()
    while not _enough(times, calls * sum(map(sum, times)), time.perf_counter() - start, settings):
        # A move to another core costs whichever side goes first, so they take turns at going first.
        turn = len(times[0]) // TURNS_PER_CORE
        step = -1 if turn // 2 % 2 else 1
        for series, seconds in zip(times[::step], _round(sides[::step], calls, turn), strict=True):
            series.append(seconds)
    return times


def _enough(times: list[list[float]], timed: float, elapsed: float, settings: Settings) -> bool:
    """Stop early once the answer is sharp, and go on for longer while it is open.

    A busy machine fits few rounds in a second, so an open answer is given up only when the calls
    themselves have taken three times the usual, or the clock has run for ten times.
    """
    rounds, seconds, threshold = len(times[0]), settings.seconds, settings.threshold
    if rounds < MIN_ROUNDS or elapsed < seconds / 3:
        return False
    if len(times) == 1 or timed > 3 * seconds or elapsed > 10 * seconds:
        return True
    _, low, high = _compare(*times)
    if rounds < GOOD_ROUNDS or low <= threshold <= high:
        return False
    return elapsed > seconds or (high - low) / (1 + low) < threshold / 2


def _peaks(sides: list[Side], first: list[Message]) -> list[dict[str, int]]:
    """Peak bytes of a warm call, and of the set-up with the first call, which is where caches fill."""
    resident = [_together(sides, do="resident") for _ in range(2)]
    peaks = [reply["peaks"] for reply in _together(sides, do="traced")]
    for index, peak in enumerate(peaks):
        peak["call"] = max(peak["call"], min(replies[index]["peaks"]["call"] for replies in resident))
        peak["setup"] = first[index]["peaks"]["call"]
    return peaks
