"""One self-contained HTML page."""

import base64
import hashlib
import html
import json
import os
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from torch import Tensor, nn

from llm_data.arguments import require_tokenizer
from llm_data.auditing.checks import audit
from llm_data.auditing.report import Finding
from llm_data.chat.processor import tokenizer_of
from llm_data.durable import replacing
from llm_data.record.images import row_images
from llm_data.record.trajectories import Trajectories
from llm_replay.buffer import ReplayBuffer
from llm_replay.viewer.episodes import episodes_of
from llm_replay.viewer.sampling import Summary, choose_rows, from_the_end, summary_of
from llm_replay.viewer.text import Speller, printable
from llm_replay.viewer.thumbnails import Thumbnails, thumbnails
from llm_replay.viewer.trends import trends

MAX_EPISODES = 1000
MAX_TOKENS = 1_000_000
_SCRIPTS = (
    "dom.js",
    "charts.js",
    "colours.js",
    "conversation.js",
    "episodes.js",
    "findings.js",
    "live.js",
    "main.js",
)


@dataclass(frozen=True)
class Page:
    """The viewer's page. A notebook shows it, and ``save`` writes it."""

    html: str = field(repr=False)
    """The whole document, which needs no other file."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to the file ``path``, whole or not at all."""
        with replacing(Path(path)) as draft:
            draft.write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        return (
            f'<iframe sandbox="allow-scripts" title="Rollouts" srcdoc="{html.escape(self.html)}" '
            'style="width:100%;height:720px;border:0"></iframe>'
        )


def view(
    source: Trajectories | ReplayBuffer,
    tokenizer: Any = None,
    *,
    model: Any = None,
    title: str = "Rollouts",
    max_episodes: int = MAX_EPISODES,
    max_tokens: int = MAX_TOKENS,
) -> Page:
    """A page of charts, audit findings and conversations.

    Args:
        source: ``Trajectories``, or a replay buffer that holds them, on Ray too.
        tokenizer: turns ids into text. Without one, the page shows ids. A vision model's processor also lets
            the audit check images.
        model: adds the audit's checks of log-probs, and the gap between sampler and trainer on each token.
        title: the page's heading.
        max_episodes: past this many, the page holds a random sample of whole groups and says so. The charts
            still cover every episode.
        max_tokens: the same limit, in tokens.
    """
    if not (isinstance(source, Trajectories) or callable(getattr(source, "summary", None))):
        raise TypeError(
            f"view takes Trajectories or a replay buffer, not a {type(source).__name__}. "
            "Open a store with ReplayBuffer.open(path, readonly=True)."
        )
    if isinstance(tokenizer, nn.Module):
        raise TypeError("The second argument of view is the tokenizer. Pass a model as model=.")
    if tokenizer is not None:
        require_tokenizer(tokenizer_of(tokenizer))
    if not len(source):
        raise ValueError("There is nothing to view: the source has no rows")
    summary = summary_of(source)
    rows = choose_rows(summary, max_episodes, max_tokens)
    return Page(render(title, page_data(source, summary, rows, tokenizer, model, {})))


def page_data(
    source: Any, summary: Summary, rows: Tensor, tokenizer: Any, model: Any, known: Thumbnails
) -> dict[str, Any]:
    """What the page's script shows: charts of all of ``summary``, and these ``rows`` in full."""
    batch, numbers, speller = source[rows].cpu(), rows.tolist(), Speller(tokenizer)
    # The model is the newest policy of the whole source, whose rows a sample may have missed.
    newest = max(int(summary["version"].max()), int(batch.tokens.version.numpy().max(initial=-1)))
    report = audit(batch, model=model, tokenizer=tokenizer, version=newest)
    episodes, ages = episodes_of(batch, numbers, speller, report.gap), from_the_end(summary)
    return {
        "trends": trends(summary),
        "episodes": [episode | {"age": int(ages[episode["rows"][0]["number"]])} for episode in episodes],
        "pieces": speller.pieces,
        "images": thumbnails(row_images(batch.columns()), known),
        "hasText": tokenizer is not None,
        "findings": [_located(finding, numbers) for finding in report.findings],
        "remarks": [_located(remark, numbers) for remark in report.remarks],
        "skipped": report.skipped,
    }


def _located(finding: Finding, numbers: list[int]) -> dict[str, Any]:
    """The finding, with its places as [row of the source, start, stop]."""
    places = finding.tokens or [(row, 0, 0) for row in finding.rows]
    return {
        "fault": finding.fault,
        "evidence": printable(finding.evidence),
        "remedy": finding.remedy,
        "places": [(numbers[row], start, stop) for row, start, stop in places],
    }


def render(title: str, data: dict[str, Any] | None) -> str:
    """The whole document. With no ``data``, it asks its server for them, again and again."""
    script = '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS))
    return Template(_asset("page.html")).substitute(
        title=html.escape(printable(title)),
        connect="'self'" if data is None else "'none'",
        style=_asset("page.css"),
        script=script,
        # The page's policy runs this one script and loads nothing else, whatever a message holds.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (files("llm_replay.viewer") / "assets" / name).read_text(encoding="utf-8")
