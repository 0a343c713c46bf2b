"""Rows as Markdown tables and an SVG chart, and their place in docs/performance.md."""

import html
import math
import re
from dataclasses import dataclass

from benchmarks.peers.harness import Row

SECONDS = [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")]
BYTES = [(2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B")]
RESULTS = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)


@dataclass(frozen=True)
class Topic:
    """One topic's rows, with what was measured and on what."""

    name: str
    title: str
    workload: str
    machine: str
    rows: list[Row]


def quantity(value: float | None, unit: str) -> str:
    """``value`` to three figures, in the unit that suits its size."""
    if value is None:
        return ""
    scales = {"s": SECONDS, "B": BYTES}.get(unit, [(1, unit)])
    scale, name = next((entry for entry in scales if abs(value) >= entry[0]), scales[-1])
    value /= scale
    return (f"{value:,.0f} {name}" if abs(value) >= 999.5 else f"{value:.3g} {name}").strip()


def table(rows: list[Row]) -> str:
    """A Markdown table, without the columns that no row fills."""
    columns = {
        "Case": [row.case for row in rows],
        "Ours": [quantity(row.ours, row.unit) for row in rows],
        "Peer": [row.peer for row in rows],
        "Theirs": [quantity(row.theirs, row.unit) for row in rows],
        "Ratio": [f"{row.ratio:,.2f}x" if row.ratio else "" for row in rows],
        "Limit": [
            "" if row.limit is None else f"{quantity(row.limit, row.unit)} ({row.limit_name})" for row in rows
        ],
        "Note": [row.note for row in rows],
    }
    filled = [[name, "-", *cells] for name, cells in columns.items() if any(cells)]
    lines = zip(*filled, strict=True)
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def section(topic: Topic) -> str:
    """A topic's part of the page."""
    source = f"`python -m benchmarks.peers {topic.name}`, on {topic.machine}."
    return "\n\n".join(filter(None, [f"### {topic.title}", topic.workload, table(topic.rows), source])) + "\n"


def rewrite(page: str, topics: list[Topic]) -> str:
    """``page`` with the text between its results markers replaced."""
    page, found = RESULTS.subn(lambda _: "\n".join(map(section, topics)), page)
    if not found:
        raise ValueError("The page lacks the lines <!-- results --> and <!-- end of results -->")
    return page


def chart(topics: list[Topic]) -> str:
    """A bar for each ratio on a log scale: to the right where we win, to the left where the peer does."""
    shapes, y, axis, per_decade = [], 44, 600, 100
    for topic in topics:
        rows = [row for row in topic.rows if row.ratio]
        if rows:
            y += 26
            shapes.append(f'<text x="8" y="{y}" font-weight="bold">{html.escape(topic.title)}</text>')
        for row in rows:
            y += 18
            end = axis + per_decade * min(max(math.log10(row.ratio), -0.8), 2.5)
            colour = "#2b7bba" if row.ratio >= 1 else "#d9622b"
            shapes += [
                f'<text x="16" y="{y}">{html.escape(f"{row.case} ({row.peer})"[:84])}</text>',
                f'<path d="M{axis} {y - 4}H{end:.1f}" stroke="{colour}" stroke-width="12"/>',
                f'<text x="{max(end, axis) + 5:.1f}" y="{y}">{row.ratio:,.1f}x</text>',
            ]
    grid = [
        f'<path d="M{axis + per_decade * power} 48V{y + 8}" stroke="#ccc"/>'
        f'<text x="{axis + per_decade * power}" y="42" text-anchor="middle">{10**power}x</text>'
        for power in range(3)
    ]
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 920 {y + 16}" font-family="sans-serif" '
        'font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="8" y="20" font-size="15">How many times faster or smaller than the peer (log scale)</text>',
    ]
    return "\n".join([*head, *grid, *shapes, "</svg>\n"])
