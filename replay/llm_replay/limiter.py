"""When a producer or a consumer has to wait for the other."""

import math
from typing import Any

from llm_replay.arguments import whole_number


class RateLimiter:
    """Keeps a producer and a consumer in step. With one, ``extend`` and ``sample`` wait for each other.

    They never both wait: a consumer that cannot draw lets the producer go on, however far ahead it is.

    Args:
        samples_per_insert: the consumer draws at most this many rows for each row written. None is no limit.
        min_size: the consumer waits until the buffer holds this many rows.
        max_ahead: the producer waits while this many of its rows are not yet drawn that many times over
            (once, if there is no ratio). None never holds it back.
    """

    def __init__(
        self, samples_per_insert: float | None = None, *, min_size: int = 1, max_ahead: int | None = None
    ) -> None:
        if samples_per_insert is not None and not 0 < samples_per_insert < math.inf:
            raise ValueError(f"samples_per_insert must be positive and finite, not {samples_per_insert}")
        self.samples_per_insert = samples_per_insert
        self.min_size = whole_number("min_size", min_size) or 1
        self.max_ahead = whole_number("max_ahead", max_ahead)
        self._first_key, self._drawn, self._ahead = 0, 0, 0.0

    def may_write(self) -> bool:
        return self.max_ahead is None or self._ahead < self.max_ahead

    def may_draw(self, rows: int, size: int, written: int) -> bool:
        """Whether ``rows`` may be drawn from a buffer of ``size`` rows, to which ``written`` ever came."""
        allowed = (written - self._first_key) * (self.samples_per_insert or math.inf)
        return size >= self.min_size and self._drawn + rows <= allowed

    def start(self, head: int, state: list[Any] | None = None) -> None:
        """Go on from a saved state, or count from the key ``head``: rows evicted earlier earn no draws."""
        self._first_key, self._drawn, self._ahead = state or (head, 0, 0.0)

    def wrote(self, rows: int) -> None:
        self._ahead += rows

    def drew(self, rows: int) -> None:
        self._drawn += rows
        self._ahead = max(0.0, self._ahead - rows / (self.samples_per_insert or 1))

    def starved(self) -> None:
        """The rows that the producer is ahead by are of no use: stale, skipped, or too few."""
        self._ahead = 0.0

    def state(self) -> list[Any]:
        return [self._first_key, self._drawn, self._ahead]
