"""Deliberate slowdowns, recorded in ``benchmark-accept.toml`` at the top of the repository.

An entry counts only while the revision lacks it. Once the change has been merged, the slower code is the
baseline and the entry excuses nothing more.
"""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from llm_gate.repository import GateError

FILE = "benchmark-accept.toml"


@dataclass(frozen=True)
class Acceptance:
    """Allows the benchmarks that match to be up to ``slowdown`` percent slower, and ``memory`` larger."""

    benchmark: str
    reason: str
    slowdown: float = 0
    memory: float = 0

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) and text.strip() for text in (self.benchmark, self.reason)):
            raise ValueError("`benchmark` and `reason` must be text, and not empty")
        limits = (self.slowdown, self.memory)
        if not all(isinstance(limit, int | float) and limit >= 0 for limit in limits) or not any(limits):
            raise ValueError("`slowdown` or `memory` must be a positive number of percent, such as 30")

    def matches(self, name: str) -> bool:
        """``*`` stands for any text. Brackets are plain, and the path and parameters may be left off."""
        pattern = ".*".join(map(re.escape, self.benchmark.split("*")))
        return re.fullmatch(rf"(.*(/|::))?{pattern}(\[.*\])?", name) is not None


def acceptances(work: Path, orig: Path) -> list[Acceptance]:
    """The entries that the working tree has and the revision lacks."""
    try:
        old = _read(orig / FILE)
    except GateError:  # A broken file in the revision must not block the change that mends it.
        old = []
    return [entry for entry in _read(work / FILE) if entry not in old]


def _read(path: Path) -> list[Acceptance]:
    if not path.exists():
        return []
    entries, place = [], FILE
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if document.keys() - {"accept"} or not isinstance(document.get("accept", []), list):
            raise ValueError("each entry must start with the line [[accept]]")
        for number, entry in enumerate(document.get("accept", []), 1):
            place = f"{FILE}, entry {number}"
            entries.append(Acceptance(**entry))
    except (TypeError, ValueError) as error:
        raise GateError(f"{place}: {str(error).replace('Acceptance.__init__() ', '')}") from None
    return entries
