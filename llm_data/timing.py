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
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch

from llm_data.arguments import require_numbers, require_type
from llm_data.durable import replacing
from llm_data.timing_report import Pass, StageTotals, chrome_trace, flat_numbers, table

UNACCOUNTED = "unaccounted"

_timers: list["StageTimer"] = []


class Span:
    """One pass through a stage, as a context manager."""

    __slots__ = ("_awaited", "_begun", "_name", "tokens")

    tokens: int
    """The tokens that it works on. Set this inside the block when the count is known only then."""

    def __init__(self, name: str, tokens: int, awaited: str | None) -> None:
        self._name, self.tokens, self._awaited = name, tokens, awaited

    def __enter__(self) -> Self:
        self._begun = [(timer, timer._open(self)) for timer in tuple(_timers)] if _timers else ()
        return self

    def __exit__(self, *exception: object) -> None:
        for timer, start in self._begun:
            timer._close(self, start)


def stage(name: str, *, tokens: int = 0) -> Span:
    """Mark a ``with`` block as the stage ``name``, which works on that many ``tokens``.

    It works in any thread or task, and records nothing while no timer runs.
    """
    if type(name) is not str or type(tokens) is not int:  # a turn marks several stages, so look cheaply first
        require_type("name", name, str, "a string")
        require_numbers(tokens=tokens)
    return Span(name, tokens, None)


def waiting(who: str, on: str) -> Span:
    """Mark a block in which ``who`` can do nothing until ``on`` is ready."""
    return Span(f"{who} waits for {on}", 0, on)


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

    ``print(timer)`` shows the table.

    Args:
        max_spans: How many of the latest spans the Chrome trace keeps. Totals cover every span.
    """

    def __init__(self, *, max_spans: int = 100_000) -> None:
        require_type("max_spans", max_spans, int, "an integer")
        self._lock = threading.Lock()
        self._totals: defaultdict[str, StageTotals] = defaultdict(StageTotals)
        self._passes: deque[Pass] = deque(maxlen=max_spans)
        self._trainer: tuple[int, object] | None = None
        self._trainer_stack: list[Span] = []
        self._open_spans: dict[str, int] = {}
        self._waits: dict[str, str] = {}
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
            self._passes.clear()

    def totals(self) -> dict[str, StageTotals]:
        """Every stage, wait and "unaccounted", costliest first."""
        with self._lock:
            self._charge()
            lines = {name: replace(line) for name, line in self._totals.items()}
        lines.setdefault(UNACCOUNTED, StageTotals())
        return dict(sorted(lines.items(), key=lambda item: -item[1].seconds))

    def to_dict(self, *, prefix: str = "time/") -> dict[str, float]:
        """Flat numbers for any logger, with keys that start with ``prefix``, as ``time/generate/seconds``."""
        return flat_numbers(self.totals(), prefix)

    def __str__(self) -> str:
        return table(self.totals(), self._waits)

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the spans to a JSON file at ``path``, for Perfetto or ``chrome://tracing``."""
        with self._lock:
            passes = list(self._passes)
        with replacing(Path(path)) as draft:
            draft.write_text(json.dumps(chrome_trace(passes)), encoding="utf-8")

    def _open(self, span: Span) -> float:
        on_trainer = _caller() == self._trainer
        if on_trainer:
            _drain_device()
        with self._lock:
            start = self._charge()
            self._open_spans[span._name] = self._open_spans.get(span._name, 0) + 1
            if span._awaited is not None:
                self._waits[span._name] = span._awaited
            if on_trainer:
                self._trainer_stack.append(span)
        return start

    def _close(self, span: Span, start: float) -> None:
        on_trainer = span in self._trainer_stack
        if on_trainer:
            _drain_device()
        with self._lock:
            stop = self._charge()
            self._open_spans[span._name] -= 1
            if not self._open_spans[span._name]:
                del self._open_spans[span._name]
            if on_trainer:
                self._trainer_stack.remove(span)
            if self._trainer is not None:
                tokens = int(span.tokens)  # often a mask's sum, which no logger or JSON would take
                self._passes.append((span._name, tokens, start, stop, on_trainer))
                self._totals[span._name].tokens += tokens
                self._totals[span._name].calls += 1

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
        if innermost._awaited is None:
            return [innermost._name]
        own = [span._name for span in self._trainer_stack]
        others = [n for n, count in self._open_spans.items() if count > own.count(n) and n not in self._waits]
        return others or [innermost._name]
