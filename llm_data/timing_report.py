"""What a stage timer measured, as a table, as flat numbers and as a Chrome trace."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class StageTotals:
    """One line of the table."""

    seconds: float = 0.0
    """The trainer's time that is charged to the stage."""
    busy: float = 0.0
    """Seconds in which anyone was in the stage. Overlapping calls count once."""
    tokens: int = 0
    """The tokens of its finished calls."""
    calls: int = 0
    """How many calls have finished."""

    @property
    def tokens_per_second(self) -> float:
        """Tokens over busy seconds."""
        return self.tokens / self.busy if self.busy else 0.0


Pass = tuple[str, int, float, float, bool]
"""One finished pass through a stage: its name, tokens, start and stop, and whether the trainer made it."""


def flat_numbers(lines: Mapping[str, StageTotals], prefix: str) -> dict[str, float]:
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


def table(lines: Mapping[str, StageTotals], awaited: Mapping[str, str]) -> str:
    """The stages, and below them who waited for whom. ``awaited`` says whom each wait was for."""
    total = sum(line.seconds for line in lines.values())
    width = max(map(len, lines))
    text = [f"{'stage':<{width}}  seconds   share     busy   tokens/s"]
    for name, line in lines.items():
        if name in awaited and not line.seconds:
            continue
        busy = f"{line.busy:.2f}" if line.busy else ""
        rate = f"{line.tokens_per_second:,.0f}" if line.tokens else ""
        share = line.seconds / total if total else 0.0
        label = f"{awaited[name]} (other)" if name in awaited else name
        text.append(f"{label:<{width}} {line.seconds:8.2f} {share:7.1%} {busy:>8} {rate:>10}".rstrip())
    text.append(f"{'total':<{width}} {total:8.2f}")
    text += [f"{name}: {line.busy:.2f} s" for name, line in lines.items() if name in awaited]
    return "\n".join(text)


def chrome_trace(passes: Iterable[Pass]) -> dict[str, Any]:
    events: list[dict[str, Any]] = []
    for index, (name, tokens, start, stop, on_trainer) in enumerate(passes):
        event = {"name": name, "pid": 0, "tid": 0, "ts": start * 1e6, "args": {"tokens": tokens}}
        if on_trainer:
            events.append(event | {"ph": "X", "dur": (stop - start) * 1e6})
        else:  # Episodes overlap without nesting, which only async events may do.
            event |= {"cat": "background", "id": index}
            events += [event | {"ph": "b"}, event | {"ph": "e", "ts": stop * 1e6}]
    events.append({"name": "thread_name", "ph": "M", "pid": 0, "tid": 0, "args": {"name": "trainer"}})
    return {"traceEvents": events}
