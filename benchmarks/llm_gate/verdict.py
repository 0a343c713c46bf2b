"""From measurements to verdicts.

Taking turns removes the noise that both sides share. What remains is each process's luck with its memory
layout, which can be worth several percent and lasts as long as the process does. Only new processes remove
that, so a benchmark fails when three pairs of them agree, and passes when two see nothing. Luck can carry
three just over the threshold, so a slowdown that is not well past it takes six.
"""

import statistics
from dataclasses import dataclass, field
from enum import StrEnum

from llm_gate.accept import Acceptance
from llm_gate.measure import Estimate, Measurement
from llm_gate.settings import Settings

TO_FAIL, TO_FAIL_NARROWLY, TO_CLEAR, TO_IMPROVE = 3, 6, 2, 2
# A median over this many times the threshold is well past it.
WELL_PAST = 1.6
# A first result at this share of the threshold may be a slowdown in a lucky process.
SUSPICIOUS = 0.7
# Growth under these many bytes is within the allocators' own play.
MEMORY_FLOORS = {"call": 2**20, "cuda": 2**20, "setup": 16 * 2**20}


class Status(StrEnum):
    SLOWER = "slower"
    MORE_MEMORY = "more memory"
    CRASHED = "crashed"
    ACCEPTED = "accepted"
    IMPROVED = "improved"
    UNCHANGED = "unchanged"
    NEW = "new"
    REMOVED = "removed"
    SKIPPED = "skipped"
    NOT_COMPARED = "not compared"

    @property
    def fails(self) -> bool:
        return self in (Status.SLOWER, Status.MORE_MEMORY, Status.CRASHED)


@dataclass
class Result:
    """What is known of one benchmark. ``status`` is None until it is settled."""

    name: str
    status: Status | None = None
    detail: str = ""
    measurements: list[Measurement] = field(default_factory=list)

    @property
    def estimate(self) -> Estimate | None:
        """The median of the measurements, with an interval that spans all of theirs."""
        estimates = [m.estimate for m in self.measurements if m.base]
        if not estimates:
            return None
        values, lows, highs = zip(*estimates, strict=True)
        return Estimate(statistics.median(values), min(lows), max(highs))

    def peaks(self, gauge: str) -> tuple[int | None, int | None]:
        """The median peak bytes on the working tree and on the revision."""
        change = [m.change.peaks[gauge] for m in self.measurements if gauge in m.change.peaks]
        base = [m.base.peaks[gauge] for m in self.measurements if m.base and gauge in m.base.peaks]
        return (
            statistics.median_low(change) if change else None,
            statistics.median_low(base) if base else None,
        )


def _growth(measurement: Measurement, gauge: str) -> float:
    """The relative growth on ``gauge``, or 0 where it is under the floor."""
    assert measurement.base
    change, base = measurement.change.peaks.get(gauge, 0), measurement.base.peaks.get(gauge, 0)
    return (change - base) / max(base, 1) if change - base > MEMORY_FLOORS[gauge] else 0


def _vote(votes: list[bool], suspicious: bool = False, needed: int = TO_FAIL) -> bool | None:
    """Whether the measurements confirm a regression; None while it takes another to tell."""
    if sum(votes) >= needed:
        return True
    if votes.count(False) >= TO_CLEAR or (votes == [False] and not suspicious):
        return False
    return None


def judge(result: Result, settings: Settings, accepted: list[Acceptance]) -> None:
    """Settle ``result`` if its measurements allow."""
    threshold = settings.threshold
    estimates = [m.estimate for m in result.measurements]
    suspicious = estimates[0].value > SUSPICIOUS * threshold or estimates[0].high > threshold
    median = statistics.median(e.value for e in estimates)
    needed = TO_FAIL if median > WELL_PAST * threshold else TO_FAIL_NARROWLY
    slower = _vote([e.value > threshold and e.low > 0 for e in estimates], suspicious, needed)
    growths = {gauge: [_growth(m, gauge) for m in result.measurements] for gauge in MEMORY_FLOORS}
    grew = {gauge: _vote([g > settings.memory_threshold for g in growths[gauge]]) for gauge in growths}
    faster = all(e.value < -threshold and e.high < 0 for e in estimates)
    if slower is None or None in grew.values() or (faster and len(estimates) < TO_IMPROVE):
        return
    slowdown = median if slower else 0
    growth = max((statistics.median(growths[gauge]) for gauge in grew if grew[gauge]), default=0)
    if slowdown or growth:
        _convict(result, slowdown, growth, [entry for entry in accepted if entry.matches(result.name)])
        result.detail = " ".join([*(_describe(result, g) for g in grew if grew[g]), result.detail]).strip()
    else:
        result.status = Status.IMPROVED if faster else Status.UNCHANGED


def _convict(result: Result, slowdown: float, growth: float, accepted: list[Acceptance]) -> None:
    if slowdown * 100 > max((entry.slowdown for entry in accepted), default=0):
        result.status = Status.SLOWER
    elif growth * 100 > max((entry.memory for entry in accepted), default=0):
        result.status = Status.MORE_MEMORY
    else:
        result.status = Status.ACCEPTED
    if accepted:
        lead = "Accepted:" if result.status is Status.ACCEPTED else "Past the limit that was accepted for:"
        result.detail = " ".join([result.detail, lead, *(entry.reason for entry in accepted)]).strip()


def _describe(result: Result, gauge: str) -> str:
    what = {"call": "a call", "cuda": "a call on the GPU", "setup": "the set-up and first call"}[gauge]
    change, base = ((peak or 0) / 2**20 for peak in result.peaks(gauge))
    return f"Peak memory of {what} rose from {base:.1f} to {change:.1f} MiB."
