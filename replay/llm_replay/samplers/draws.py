"""One buffer's draws: the limits, the budgets and the random state, which every sampler shares.

``pick`` changes nothing that a later draw depends on, and ``commit`` makes a pick count. So a draw that
fails, or one made only to prefetch, leaves no trace.
"""

import contextlib
import math
import os
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_data.kernels.arrays import Floats, Ints
from llm_replay.arguments import whole_number
from llm_replay.encoding.schema import Batch, Schema
from llm_replay.encoding.state import State
from llm_replay.errors import NotEnoughRows
from llm_replay.samplers.base import Sampler, describe
from llm_replay.samplers.weights import Weights
from llm_replay.storages.base import Storage

NO_LIMIT = 2**62
FIRST_ROOM = 8192
"""A batch of more draws than this is checked against the machine's memory before it goes on."""
_BYTES_A_TOKEN, _BYTES_A_ROW = 17, 64
"""About what a decoded batch takes beyond its rows' records."""


class DrawRequest(NamedTuple):
    """The batch that is asked for: a number of draws, budgets that it must stay within, or both."""

    draws: int | None = None
    rows: int | None = None
    tokens: int | None = None
    version: int | None = None

    @property
    def is_exact(self) -> bool:
        """A budget is only an upper bound, but a number of draws alone is a promise."""
        return not (self.rows or self.tokens)

    @property
    def budgets(self) -> str:
        limits = {"rows": self.rows, "tokens": self.tokens}
        return " and ".join(f"at most {limit} {unit}" for unit, limit in limits.items() if limit)

    def count_within(self, rows: Ints, tokens: Ints) -> int:
        """How many draws of these sizes, taken in order, the request has room for."""
        fits = (rows.cumsum() <= (self.rows or NO_LIMIT)) & (tokens.cumsum() <= (self.tokens or NO_LIMIT))
        return min(int(fits.sum()), self.draws or NO_LIMIT)


def draw_request(
    n: int | None, rows: int | None, tokens: int | None, version: int | None, batch_size: int | None
) -> DrawRequest:
    if n is None and rows is None and tokens is None and (n := batch_size) is None:
        raise ValueError("Ask for n, rows or tokens, or give the buffer a batch_size")
    sizes = whole_number("n", n), whole_number("rows", rows), whole_number("tokens", tokens)
    return DrawRequest(*sizes, whole_number("version", version, least=-1))


class Cursor(NamedTuple):
    random: int
    held: int = -1
    """A draw that exceeded its batch's budget. It opens the next: discarding it would favour short rows."""


class Pick(NamedTuple):
    draws: Ints
    """The first key of each row, group or slice that was drawn."""
    keys: Ints
    """The keys of all their rows."""
    after: Cursor


class Offer(NamedTuple):
    """The draws that one shard would make alone, with what it takes to merge them with other shards'."""

    draws: Ints
    rows: Ints
    tokens: Ints
    log_weights: Floats
    log_totals: Floats
    """The weight of all that was eligible just before each draw."""
    log_least: float
    """The least weight of an eligible row."""
    starts_with_held: bool


class Change(IntEnum):
    """What a store logs between two copies of the sampler's state. The values are in stored files."""

    DRAWN = 0
    NEW_EPOCH = 1
    PRIORITIES = 2
    UPDATED = 3


class Draws(Weights):
    """Draws rows in proportion to their weights."""

    unit = "row"
    distinct = False
    """Whether a batch never repeats a draw."""
    may_fall_short = False
    """Whether a batch may have fewer draws than were asked for."""
    log: Callable[[Change, Ints], None] | None = None
    """Is given each change before it is made, for a store to keep."""

    def __init__(self, sampler: Sampler, storage: Storage, seed: int | None) -> None:
        self.cursor = Cursor(int(np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64)[0]))
        self._counts_uses = bool(sampler.max_uses)
        super().__init__(sampler, storage)

    def check_schema(self, schema: Schema) -> None:
        """Raise ValueError if this sampler cannot draw from such rows."""

    def pick(self, request: DrawRequest) -> Pick:
        """Choose a batch, or raise ``NotEnoughRows``."""
        self._prepare(request)
        draws, random, held = self._draw(request)
        if held >= 0 and not len(draws):
            self.cursor = Cursor(random)
            raise ValueError(f"The {self.unit} with key {held} does not fit a batch of {request.budgets}")
        if not len(draws) or (len(draws) != request.draws and request.is_exact and not self.may_fall_short):
            version = self._index.version if request.version is None else request.version
            raise shortage(self.sampler, self.unit, request, len(draws), len(self._index), version)
        return Pick(draws, self.expand(draws), Cursor(random, held))

    def commit(self, pick: Pick) -> None:
        if self._counts_uses:
            if self.log:
                self.log(Change.DRAWN, pick.draws)
            self._count(pick.draws, 1)
        self.cursor = pick.after

    def upcoming(self, request: DrawRequest, count: int) -> list[Pick]:
        """The next ``count`` picks, or as many as there are, if this request came each time."""
        picks: list[Pick] = []
        cursor = self.cursor
        with contextlib.suppress(ValueError):
            while len(picks) < count:
                picks.append(self.pick(request))
                self.cursor = picks[-1].after
                self._count(picks[-1].draws, 1)
        for pick in reversed(picks):
            self._count(pick.draws, -1)
        self.cursor = cursor
        return picks

    def offer(self, request: DrawRequest, cursor: Cursor) -> Offer:
        """The draws from ``cursor`` on, with the one that exceeds the budget. Nothing is used up."""
        self._prepare(request)
        self.cursor = cursor
        draws, _, held = self._draw(request)
        draws = np.append(draws, held) if held >= 0 else draws
        weights, totals = np.ones(len(draws)), np.full(len(draws), float(len(self._index)))
        if self._has_weights:
            weights = self._tree[self._mask + 1 :][draws & self._mask]
            gone = weights * (self.distinct or self._is_last_use(draws))
            totals = np.maximum(self._tree[1] - (gone.cumsum() - gone), weights)
        unit, least = self._log_scale()
        is_held = draws[:1].tolist() == [cursor.held]
        return Offer(draws, *self.sizes(draws), np.log(weights) + unit, np.log(totals) + unit, least, is_held)

    def expand(self, draws: Ints) -> Ints:
        """The keys of the rows of these draws."""
        return draws

    def sizes(self, draws: Ints) -> tuple[Ints, Ints]:
        """The rows and the tokens of each draw. An empty one costs a token, so that a budget always ends."""
        places, tokens_before = draws - self._index.head, self._index.tokens_before
        rows = np.full(len(draws), self._span) if self._span else self._index.group_rows[places].astype(int)
        return rows, np.maximum(tokens_before[places + rows] - tokens_before[places], 1)

    def read(self, pick: Pick) -> Batch:
        return self._storage.read(pick.keys)

    def importance(self, pick: Pick, beta: float | None) -> NDArray[np.float32]:
        """The importance weights of a pick that is not committed yet."""
        if beta is not None:
            raise TypeError(f"beta needs a PrioritizedSampler, and this buffer has {self.sampler}")
        return np.ones(pick.keys.shape, np.float32)

    def set_priorities(self, keys: Ints, priorities: Floats) -> None:
        raise TypeError(f"Priorities need a PrioritizedSampler, and this buffer has {self.sampler}")

    def start_epoch(self, request: DrawRequest) -> bool:
        """Begin a new epoch if the last is over, and say so. Most samplers have no epochs."""
        return False

    def can_never_give(self, request: DrawRequest, capacity: int) -> bool:
        """Whether the request is for more draws than ``capacity`` rows could ever give one batch."""
        is_promise = request.is_exact and not self.may_fall_short
        return is_promise and (request.draws or 0) > self._most_draws(capacity)

    def _most_draws(self, rows: float) -> float:
        """The most draws that one batch can take from that many rows."""
        return rows * (1 if self.distinct else self._max_uses or math.inf)

    @property
    def _span(self) -> int:
        """The rows in one draw; 0 for a group."""
        return 1

    def _prepare(self, request: DrawRequest) -> None:
        if request.tokens and (schema := self._storage.chunks.schema) and not schema.has_tokens:
            raise ValueError("A TensorDict has no tokens to count. Ask for rows.")
        self._apply_lag(request.version)

    def _reset(self) -> None:
        super()._reset()
        self.cursor = Cursor(self.cursor.random)

    def _draw(self, request: DrawRequest) -> tuple[Ints, int, int]:
        """The draws, and the cursor after them. If they fill their array, they are made again in a larger."""
        from llm_replay.samplers.sum_tree import draw

        index, most = self._index, request.draws or NO_LIMIT
        room = min(most, FIRST_ROOM)
        while True:
            keys = np.empty(room, np.int64)
            count, random, held = draw(
                self._tree,
                self._rings["uses"],
                (self.distinct, self._max_uses or 0, self._span),
                (index.head, index.group_rows, index.tokens_before),
                (min(request.rows or NO_LIMIT, NO_LIMIT), min(request.tokens or -1, NO_LIMIT)),
                (self.cursor.random, self.cursor.held),
                (keys, np.empty(room)),
            )
            if count == most:
                return keys, random, held
            if count < room:
                return keys[:count].copy(), random, held
            self._check_memory(request, keys)
            room = min(most, 16 * room)

    def _is_last_use(self, draws: Ints) -> NDArray[np.bool_]:
        order = np.argsort(draws, kind="stable")
        earlier = np.empty(len(draws), np.int64)
        earlier[order] = np.arange(len(draws)) - draws[order].searchsorted(draws[order])
        uses: Ints = self._rings["uses"][draws & self._mask] + earlier + 1
        return uses >= (self._max_uses or NO_LIMIT)

    def _log_scale(self) -> tuple[float, float]:
        """The logs of what a weight of 1 in the tree stands for, and of the least eligible weight."""
        return 0.0, 0.0

    def _check_memory(self, request: DrawRequest, first_draws: Ints) -> None:
        """Refuse a batch that, judged by its first draws, would not fit in this machine's memory."""
        rows, tokens = (float(sizes.mean()) for sizes in self.sizes(first_draws))
        limits = [(request.draws, 1.0), (request.rows, rows), (request.tokens, tokens)]
        count = min(self._most_draws(len(self._index)), *(limit / each for limit, each in limits if limit))
        record = float(self._index.entries["size"][first_draws - self._index.head].mean())
        size = count * (rows * (record + _BYTES_A_ROW) + tokens * _BYTES_A_TOKEN)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 2**40
        if size > memory:
            raise ValueError(
                f"A batch of about {count:.3g} {self.unit}s would take {size / 2**30:.3g} GiB, and this "
                f"machine has {memory / 2**30:.3g}. Ask for a smaller n, rows or tokens."
            )

    def _count(self, draws: Ints, uses: int) -> None:
        if self._max_uses:
            np.add.at(self._rings["uses"], draws & self._mask, np.int32(uses))
            self._reweigh(draws)

    # Checkpoints and stores

    def state(self) -> State:
        values = {"cursor": list(self.cursor), "seen": list(self._seen), "floor": self._floor}
        return State(describe(self.sampler) | values, dict(self._rings))

    def load_state(self, state: State) -> None:
        """Go back to ``state``. Rows that were evicted since are forgotten, and ``sync`` adds newer ones."""
        self._reset()
        self.cursor = Cursor(*state.values["cursor"])
        self._take_state(state)

    def resume(self, state: State, changes: list[Ints]) -> None:
        """Go on from a store's copy of the state, and the changes that it logged, with a new random state."""
        cursor = self.cursor
        self.load_state(state)
        for change in changes:
            self.sync(until=int(change[1]))
            self.replay(Change(change[0]), change[2:])
        self.cursor = cursor
        self.sync()

    def replay(self, change: Change, payload: Ints) -> None:
        """Make a change that ``log`` was given."""
        self._count(payload[self._is_seen(payload)], 1)

    def _take_state(self, state: State) -> None:
        if len(keys := self._load_rings(state)):
            self._restored(keys)

    def _restored(self, keys: Ints) -> None:
        """Rebuild what is derived from the rings."""
        self._reweigh(keys)

    def _is_seen(self, keys: Ints) -> NDArray[np.bool_]:
        return (keys >= self._seen[0]) & (keys < self._seen[1])


def shortage(
    sampler: Sampler, unit: str, request: DrawRequest, found: int, rows: int, version: int
) -> NotEnoughRows:
    wanted = f"{request.draws} {unit}s" if request.draws else request.budgets
    return NotEnoughRows(
        f"Asked for {wanted}, but {sampler} can draw only {found} "
        f"from the buffer's {rows} rows, at version {version}"
    )
