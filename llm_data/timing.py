"""Where an iteration's time goes.

Code marks its work with :func:`stage`, and a :class:`StageTimer` listens. The *trainer* is the thread that
entered the timer. Each moment of its time is charged exactly once, so shares add up to 1:

- to the innermost stage that it is in;
- while it is :func:`waiting`, in equal parts to the stages that others are running then, if there are any;
- otherwise to "unaccounted".
"""

import asyncio
import json
import os
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

UNACCOUNTED = "unaccounted"

_timers: list["StageTimer"] = []


@dataclass(slots=True)
class StageTotals:
    """One line of the table."""

    seconds: float = 0.0
    """The trainer's time that is charged to the stage."""
    busy: float = 0.0
    """Seconds in which anyone was in the stage. Overlapping calls count once."""
    tokens: int = 0
    calls: int = 0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.busy if self.busy else 0.0


class Span:
    """One pass through a stage. Set ``tokens`` inside the block when the count is known only then."""

    __slots__ = ("_begun", "is_wait", "name", "tokens")

    def __init__(self, name: str, tokens: int, is_wait: bool) -> None:
        self.name, self.tokens, self.is_wait = name, tokens, is_wait

    def __enter__(self) -> Self:
        self._begun = [(timer, timer._open(self)) for timer in tuple(_timers)] if _timers else ()
        return self

    def __exit__(self, *exception: object) -> None:
        for timer, start in self._begun:
            timer._close(self, start)


def stage(name: str, tokens: int = 0) -> Span:
    """Mark a block as work, in any thread or task. With no active timer it records nothing."""
    return Span(name, tokens, is_wait=False)


def waiting(who: str, on: str) -> Span:
    """Mark a block in which ``who`` can do nothing until ``on`` is ready."""
    return Span(f"{who} waits for {on}", 0, is_wait=True)


def _caller() -> tuple[int, object]:
    """The running thread and task. A notebook runs its cells in a task."""
    loop = asyncio._get_running_loop()
    return threading.get_ident(), loop and asyncio.current_task(loop)


def _drain_device() -> None:
    """Finish queued kernels, or their time would be charged to whichever stage next reads a result."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


class StageTimer:
    """Adds up the stages that run inside ``with timer:``. Entering it again adds to the totals.

    Args:
        max_spans: how many of the latest spans the Chrome trace keeps. Totals cover every span.
    """

    def __init__(self, max_spans: int = 100_000) -> None:
        self._lock = threading.Lock()
        self._totals: defaultdict[str, StageTotals] = defaultdict(StageTotals)
        self._spans: deque[tuple[Span, float, float, bool]] = deque(maxlen=max_spans)
        self._trainer: tuple[int, object] | None = None
        self._trainer_stack: list[Span] = []
        self._open_spans: dict[str, int] = {}
        self._waits: set[str] = set()
        self._charged_until = 0.0

    def __enter__(self) -> Self:
        if self._trainer is not None:
            raise RuntimeError("This StageTimer is already running")
        _drain_device()
        with self._lock:
            self._charge()
            self._trainer = _caller()
        _timers.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _timers.remove(self)
        with self._lock:
            self._charge()
            self._trainer = None

    def reset(self) -> None:
        """Forget what was measured so far, to report each step alone or to leave out a warm-up."""
        with self._lock:
            self._charge()
            self._totals.clear()
            self._spans.clear()

    def totals(self) -> dict[str, StageTotals]:
        """Every stage, wait and "unaccounted", costliest first."""
        with self._lock:
            self._charge()
            lines = {name: replace(line) for name, line in self._totals.items()}
        lines.setdefault(UNACCOUNTED, StageTotals())
        return dict(sorted(lines.items(), key=lambda item: -item[1].seconds))

    def to_dict(self, prefix: str = "time/") -> dict[str, float]:
        """Flat numbers for any logger, such as ``time/generate/seconds``."""
        lines = self.totals()
        total = sum(line.seconds for line in lines.values())
        flat = {f"{prefix}total/seconds": total}
        for name, line in lines.items():
            key = prefix + name.replace(" ", "_")
            flat[f"{key}/seconds"] = line.seconds
            flat[f"{key}/share"] = line.seconds / total if total else 0.0
            flat[f"{key}/busy"] = line.busy
            if line.tokens:
                flat[f"{key}/tokens_per_second"] = line.tokens_per_second
        return flat

    def __str__(self) -> str:
        """The stages as text, and below them who waited for whom."""
        lines = self.totals()
        total = sum(line.seconds for line in lines.values())
        width = max(map(len, lines))
        text = [f"{'stage':<{width}}  seconds   share     busy   tokens/s"]
        for name, line in lines.items():
            if name in self._waits and not line.seconds:
                continue
            busy = f"{line.busy:.2f}" if line.busy else ""
            rate = f"{line.tokens_per_second:,.0f}" if line.tokens else ""
            share = line.seconds / total if total else 0.0
            label = f"{name.split(' waits for ')[1]} (other)" if name in self._waits else name
            text.append(f"{label:<{width}} {line.seconds:8.2f} {share:7.1%} {busy:>8} {rate:>10}".rstrip())
        text.append(f"{'total':<{width}} {total:8.2f}")
        text += [f"{name}: {line.busy:.2f} s" for name, line in lines.items() if name in self._waits]
        return "\n".join(text)

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the spans for Perfetto or ``chrome://tracing``."""
        with self._lock:
            spans = list(self._spans)
        events: list[dict[str, Any]] = []
        for index, (span, start, stop, on_trainer) in enumerate(spans):
            event = {"name": span.name, "pid": 0, "tid": 0, "ts": start * 1e6}
            event["args"] = {"tokens": span.tokens}
            if on_trainer:
                events.append(event | {"ph": "X", "dur": (stop - start) * 1e6})
            else:  # Episodes overlap without nesting, which only async events may do.
                event |= {"cat": "background", "id": index}
                events += [event | {"ph": "b"}, event | {"ph": "e", "ts": stop * 1e6}]
        events.append({"name": "thread_name", "ph": "M", "pid": 0, "tid": 0, "args": {"name": "trainer"}})
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def _open(self, span: Span) -> float:
        on_trainer = _caller() == self._trainer
        if on_trainer:
            _drain_device()
        with self._lock:
            start = self._charge()
            self._open_spans[span.name] = self._open_spans.get(span.name, 0) + 1
            if span.is_wait:
                self._waits.add(span.name)
            if on_trainer:
                self._trainer_stack.append(span)
        return start

    def _close(self, span: Span, start: float) -> None:
        on_trainer = span in self._trainer_stack
        if on_trainer:
            _drain_device()
        with self._lock:
            stop = self._charge()
            self._open_spans[span.name] -= 1
            if not self._open_spans[span.name]:
                del self._open_spans[span.name]
            if on_trainer:
                self._trainer_stack.remove(span)
            if self._trainer is not None:
                self._spans.append((span, start, stop, on_trainer))
                self._totals[span.name].tokens += span.tokens
                self._totals[span.name].calls += 1

    def _charge(self) -> float:
        """Share out the time since the last call, and return the present."""
        now = time.perf_counter()
        elapsed, self._charged_until = now - self._charged_until, now
        if self._trainer is not None:
            for name in self._open_spans:
                self._totals[name].busy += elapsed
            causes = self._causes()
            for name in causes:
                self._totals[name].seconds += elapsed / len(causes)
        return now

    def _causes(self) -> list[str]:
        """The stages that hold up the trainer right now."""
        if not self._trainer_stack:
            return [UNACCOUNTED]
        innermost = self._trainer_stack[-1]
        if not innermost.is_wait:
            return [innermost.name]
        own = [span.name for span in self._trainer_stack]
        others = [n for n, count in self._open_spans.items() if count > own.count(n) and n not in self._waits]
        return others or [innermost.name]
