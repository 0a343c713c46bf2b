"""An outcome as terminal text, Markdown and JSON."""

import json
import re
import statistics
import textwrap
from collections import Counter
from typing import Any

from llm_gate.accept import FILE
from llm_gate.gate import Outcome
from llm_gate.verdict import MEMORY_FLOORS, Result, Status

HEADER = ["Name", "Max", "Mean", "Ops", "Ops on Repo HEAD", "Change", "Peak", "Peak on HEAD", "Verdict"]
SECONDS = [(1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")]
OPS = [(1e6, "MOps/s"), (1e3, "KOps/s"), (1, "Ops/s")]
BYTES = [(2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")]


def _record(result: Result) -> dict[str, Any]:
    """One benchmark's figures, in seconds, calls a second, fractions and bytes."""
    times = [seconds for m in result.measurements for seconds in m.change.times]
    base_times = [seconds for m in result.measurements if m.base for seconds in m.base.times]
    estimate = result.estimate
    peaks = {gauge: result.peaks(gauge) for gauge in MEMORY_FLOORS}
    return {
        "name": result.name,
        "group": result.measurements[0].group if result.measurements else None,
        "status": result.status,
        "max": max(times, default=None),
        "mean": statistics.fmean(times) if times else None,
        "ops": 1 / statistics.fmean(times) if times else None,
        "ops_on_head": 1 / statistics.fmean(base_times) if base_times else None,
        "change": estimate and estimate.value,
        "interval": estimate and [estimate.low, estimate.high],
        "measurements": [m.estimate.value for m in result.measurements if m.base],
        "rounds": len(times),
        "peak_bytes": {gauge: change for gauge, (change, _) in peaks.items()},
        "peak_bytes_on_head": {gauge: base for gauge, (_, base) in peaks.items()},
        "detail": result.detail,
    }


def _totals(outcome: Outcome) -> dict[str, int]:
    counts = Counter(result.status for result in outcome.results)
    worsened = sum(counts[status] for status in (Status.SLOWER, Status.MORE_MEMORY, Status.ACCEPTED))
    head = {"benchmarks": len(outcome.results), "improved": counts[Status.IMPROVED], "worsened": worsened}
    return head | {status.value: counts[status] for status in Status}


def _scaled(value: float | None, scales: list[tuple[Any, str]]) -> str:
    if value is None:
        return ""
    scale, unit = next((entry for entry in scales if value >= entry[0]), scales[-1])
    return f"{value / scale:.2f} {unit}"


def _tables(outcome: Outcome) -> dict[str, list[list[str]]]:
    """The rows of each benchmark group's table. Benchmarks without a group come first, under ""."""
    tables: dict[str, list[list[str]]] = {}
    for record in map(_record, outcome.results):
        interval = record["interval"]
        tables.setdefault(record["group"] or "", []).append(
            [
                record["name"],
                *(_scaled(record[key], SECONDS) for key in ("max", "mean")),
                *(_scaled(record[key], OPS) for key in ("ops", "ops_on_head")),
                f"{record['change']:+.1%} [{interval[0]:+.1%}, {interval[1]:+.1%}]" if interval else "",
                *(_scaled(record[key]["call"], BYTES) for key in ("peak_bytes", "peak_bytes_on_head")),
                record["status"].upper() if record["status"].fails else record["status"],
            ]
        )
    return dict(sorted(tables.items()))


def warnings(outcome: Outcome) -> list[str]:
    """What a reader should know before trusting a pass."""
    notes = []
    if not any(result.estimate for result in outcome.results):
        notes.append("No benchmark ran on both sides, so nothing was compared.")
    elif not outcome.imported["base"]:
        notes.append("The benchmarks imported none of the repository's code, so both sides ran the same.")
    if outcome.shared_extensions:
        notes.append(
            f"Both sides used the working tree's build of {', '.join(outcome.shared_extensions)}. "
            "To compare compiled code, pass --benchmark-gate-build."
        )
    if count := _totals(outcome)[Status.NOT_COMPARED]:
        notes.append(f"{count} could not run on {outcome.settings.ref}, and so could not be compared.")
    return notes


def _summary(outcome: Outcome) -> list[str]:
    totals, settings = _totals(outcome), outcome.settings
    others = (Status.ACCEPTED, Status.CRASHED, Status.NEW, Status.REMOVED, Status.SKIPPED)
    lines = [
        f"Repo HEAD is {settings.ref} ({outcome.commit[:12]}). "
        "Change is in time per call, with its 95% interval: + is slower.",
        f"Each side imported its own code. Modules: {len(outcome.imported['change'])} of the working tree, "
        f"{len(outcome.imported['base'])} of {settings.ref}.",
        *(f"Warning: {note}" for note in warnings(outcome)),
        f"Total benchmarks: {totals['benchmarks']}. Improved: {totals['improved']}. "
        f"Worsened: {totals['worsened']}."
        + "".join(f" {status.capitalize()}: {totals[status]}." for status in others if totals[status]),
    ]
    if totals[Status.SLOWER] or totals[Status.MORE_MEMORY]:
        lines.append(f"If that is deliberate, record it with its reason in {FILE}.")
    return lines


def _verdict(outcome: Outcome) -> str:
    settings = outcome.settings
    limits = f"thresholds: time {settings.threshold * 100:g}%, memory {settings.memory_threshold * 100:g}%"
    return f"Benchmark gate {'FAILED' if outcome.failures else 'passed'} ({limits})"


def _details(outcome: Outcome) -> list[tuple[str, str]]:
    """Each distinct explanation once, under a title that names the first benchmark it applies to."""
    names: dict[tuple[Status | None, str], list[str]] = {}
    for result in outcome.results:
        if result.detail:
            names.setdefault((result.status, result.detail), []).append(result.name)
    return [
        (f"{status}: {first}" + (f" and {len(rest)} more" if rest else ""), detail)
        for (status, detail), (first, *rest) in names.items()
    ]


def as_text(outcome: Outcome) -> str:
    blocks = [f"{title}\n{textwrap.indent(detail, '    ')}" for title, detail in _details(outcome)]
    for group, rows in _tables(outcome).items():
        widths = [max(map(len, column)) for column in zip(HEADER, *rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in [HEADER, *rows]
        ]
        blocks.append("\n".join([f"Group {group}"] * bool(group) + lines))
    return "\n\n".join([*blocks, "\n".join([*_summary(outcome), _verdict(outcome)])]) + "\n"


def _escape(text: str) -> str:
    """Names, refs and reasons are users' text, and must not become markup."""
    return re.sub(r"[\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(", r"\\\g<0>", " ".join(text.split()))


def as_markdown(outcome: Outcome) -> str:
    blocks = [f"## {_verdict(outcome)}", *map(_escape, _summary(outcome))]
    for group, rows in _tables(outcome).items():
        rule = ["-", *["-:"] * (len(HEADER) - 2), "-"]
        lines = [f"| {' | '.join(map(_escape, row))} |" for row in [HEADER, rule, *rows]]
        blocks += [f"### {_escape(group)}"] * bool(group) + ["\n".join(lines)]
    for title, detail in _details(outcome):
        blocks += [f"**{_escape(title)}**", textwrap.indent("\n".join(detail.splitlines()), "    ")]
    return "\n\n".join(blocks) + "\n"


def as_json(outcome: Outcome) -> str:
    document = {
        "passed": not outcome.failures,
        "ref": outcome.settings.ref,
        "commit": outcome.commit,
        "threshold": outcome.settings.threshold,
        "memory_threshold": outcome.settings.memory_threshold,
        "totals": _totals(outcome),
        "warnings": warnings(outcome),
        "imported": outcome.imported,
        "benchmarks": [_record(result) for result in outcome.results],
    }
    return json.dumps(document, indent=2) + "\n"
