"""What every sampler does: weigh the rows, apply the limits on lag and reuse, and draw.

A sampler sees keys and entries. ``pick`` changes nothing that a later draw depends on, and ``spend`` makes
a pick count. So a draw that fails, or one made only to prefetch, leaves no trace.
"""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_replay.arguments import whole_number
from llm_replay.disk.checkpoint import State
from llm_replay.encoding.index import Index, Ints
from llm_replay.encoding.schema import Batch, Schema
from llm_replay.encoding.shelf import Shelf
from llm_replay.errors import NotEnoughRows
from llm_replay.storages.base import Storage

Floats = NDArray[np.float64]

_NO_LIMIT = 2**62
_NO_FLOOR = -(2**31)


class Request(NamedTuple):
    """The batch that is asked for: a number of draws, budgets that it must stay within, or both."""

    draws: int | None = None
    rows: int | None = None
    tokens: int | None = None
    version: int | None = None


class Cursor(NamedTuple):
    random: int
    held: int = -1
    """A key that was drawn but did not fit its batch. It opens the next, or long rows would be drawn less."""


class Pick(NamedTuple):
    draws: Ints
    """The first key of each row, group or slice that was drawn."""
    keys: Ints
    """The keys of all their rows."""
    after: Cursor


class Sampler:
    """Draws rows in proportion to their weights.

    Args:
        max_lag: draw only from groups whose oldest policy token is at most this many versions old.
        max_uses: draw each row, group or slice at most this many times.
    """

    distinct: ClassVar[bool] = False
    """Whether a batch never repeats a draw."""
    slot_types: ClassVar[dict[str, type]] = {"weight": np.float64, "uses": np.int32}
    """What is kept of each row, in arrays where key k has the slot ``k % len``."""
    _unit = "row"
    _slots: dict[str, NDArray[Any]]
    _history: str
    _seen: tuple[int, int]

    def __init__(self, *, max_lag: int | None = None, max_uses: int | None = None) -> None:
        self.max_lag = whole_number("max_lag", max_lag, least=0)
        self.max_uses = whole_number("max_uses", max_uses)
        self.cursor = Cursor(0)
        self.is_bound = False
        self._reset(Index(), "")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in self.settings().items())})"

    def settings(self) -> dict[str, Any]:
        return {"max_lag": self.max_lag, "max_uses": self.max_uses}

    def bind(self, seed: int | None) -> None:
        if self.is_bound:
            raise ValueError(
                f"This {type(self).__name__} belongs to another buffer. Give each buffer its own."
            )
        entropy = np.random.SeedSequence(whole_number("seed", seed, least=0))
        self.cursor = Cursor(int(entropy.generate_state(1, np.uint64).view(np.int64)[0]))
        self.is_bound = True

    # Following the storage

    def check_schema(self, schema: Schema) -> None:
        """Raise ValueError if this sampler cannot draw from such rows."""

    def sync(self, shelf: Shelf) -> None:
        """Catch up with writes and evictions."""
        index, (head, tail) = shelf.index, self._seen
        if shelf.history != self._history:
            self._reset(index, shelf.history)
            head = tail = 0
        self._index = index
        if (head, tail) != (index.head, index.tail) and self._has_weights:
            self._clear(np.arange(head, min(index.head, tail)))
            self._fit(range(max(head, index.head), tail))
            self._admit(shelf, np.arange(max(index.head, tail), index.tail))
        self._seen = (index.head, index.tail)

    @property
    def _has_weights(self) -> bool:
        """False where every row is always as likely as any other, and nothing need be kept."""
        return True

    def _admit(self, shelf: Shelf, keys: Ints) -> None:
        """Give new rows their weights."""
        self._set_weights(keys, 1.0)

    def _reset(self, index: Index, history: str) -> None:
        self._index, self._history, self._seen = index, history, (0, 0)
        self.cursor = Cursor(self.cursor.random)
        self._floor, self._fresh_from = _NO_FLOOR, 0
        self._allocate(int(self._has_weights))

    def _allocate(self, size: int) -> None:
        self._slots = {name: np.zeros(size, dtype) for name, dtype in self.slot_types.items()}
        self._tree, self._mask = np.zeros(2 * size), size - 1

    def _fit(self, known: range) -> None:
        """Make room for the live rows, keeping the state of the ``known`` keys."""
        if len(self._index) > self._mask + 1:
            kept, old, mask = np.arange(known.start, known.stop), self._slots, self._mask
            self._allocate(1 << (len(self._index) - 1).bit_length())
            for name, values in self._slots.items():
                values[kept & self._mask] = old[name][kept & mask]
            self._reweigh(kept)

    def _clear(self, keys: Ints) -> None:
        slots = keys & self._mask
        for values in self._slots.values():
            values[slots] = 0
        self._assign(slots, np.zeros(len(slots)))

    def _set_weights(self, keys: Ints, weights: Any) -> None:
        self._slots["weight"][keys & self._mask] = weights
        self._reweigh(keys)

    def _reweigh(self, keys: Ints) -> None:
        slots = keys & self._mask
        self._assign(slots, self._slots["weight"][slots] * self._eligible(keys, slots))

    def _eligible(self, keys: Ints, slots: Ints) -> Any:
        eligible: Any = True
        if self.max_uses:
            eligible &= self._slots["uses"][slots] < self.max_uses
        if self.max_lag is not None:
            eligible &= self._index.group_versions[keys - self._index.head] >= self._floor
        return eligible

    def _assign(self, slots: Ints, weights: Floats) -> None:
        from llm_replay.kernels.tree import assign

        assign(self._tree, slots, weights, False)

    def _apply_lag(self, version: int | None) -> None:
        """Reweigh the rows that a change of version makes stale or fresh. It skips the older stale rows."""
        if self.max_lag is None:
            return
        index, old = self._index, self._floor
        floor = (index.version if version is None else version) - self.max_lag
        if floor != old:
            start = max(index.head, self._fresh_from) if floor > old else index.head
            versions = index.group_versions[start - index.head :]
            fresh = versions >= floor
            self._floor, self._fresh_from = (
                floor,
                start + (int(fresh.argmax()) if fresh.any() else len(fresh)),
            )
            self._reweigh(start + np.flatnonzero(fresh != (versions >= old)))

    # Drawing

    def pick(self, request: Request) -> Pick:
        """Choose a batch, or raise ``NotEnoughRows``."""
        from llm_replay.kernels.tree import draw

        self._apply_lag(request.version)
        index, span = self._index, self._span
        draws, random, held = draw(
            self._tree,
            self._slots["uses"],
            (self.distinct, self.max_uses or 0, span),
            (index.head, index.group_rows, index.tokens_before),
            (request.draws or _NO_LIMIT, request.rows or _NO_LIMIT, request.tokens or -1),
            (self.cursor.random, self.cursor.held),
        )
        if held >= 0 and not len(draws):
            self.cursor = Cursor(random)
            raise ValueError(f"The {self._unit} with key {held} does not fit a batch of {_budgets(request)}")
        if not len(draws) or (held < 0 and self._is_short(request, draws)):
            raise NotEnoughRows(self._shortage(request, len(draws)))
        return Pick(draws, self._expand(draws), Cursor(random, held))

    def spend(self, pick: Pick) -> None:
        self.cursor = pick.after
        self._count(pick.draws, 1)

    def refund(self, pick: Pick) -> None:
        """Take back the uses of a pick that was spent."""
        self._count(pick.draws, -1)

    def read(self, storage: Storage, pick: Pick) -> Batch:
        return storage.read(pick.keys)

    def importance(self, pick: Pick) -> NDArray[np.float32]:
        return np.ones(pick.keys.shape, np.float32)

    def start_epoch(self, request: Request) -> bool:
        """Begin a new epoch if the last is over, and say so. Most samplers have no epochs."""
        return False

    @property
    def _span(self) -> int:
        """The rows in one draw; 0 for a group."""
        return 1

    def _expand(self, draws: Ints) -> Ints:
        return draws

    def _is_short(self, request: Request, draws: Ints) -> bool:
        """A budget is only an upper bound, but a number of draws is a promise."""
        return (
            request.draws is not None and len(draws) < request.draws and not (request.rows or request.tokens)
        )

    def _count(self, draws: Ints, uses: int) -> None:
        if self.max_uses:
            np.add.at(self._slots["uses"], draws & self._mask, np.int32(uses))
            self._reweigh(draws)

    def _shortage(self, request: Request, found: int) -> str:
        wanted = f"{request.draws} {self._unit}s" if request.draws else _budgets(request)
        version = self._index.version if request.version is None else request.version
        return (
            f"Asked for {wanted}, but {self} can draw only {found} "
            f"from the buffer's {len(self._index)} rows, at version {version}"
        )

    # Checkpoints

    def state(self) -> State:
        values = {"sampler": type(self).__name__, "settings": self.settings(), "cursor": list(self.cursor)}
        return State(values, dict(self._slots))

    def check_state(self, state: State) -> None:
        saved = state.values["sampler"], state.values["settings"]
        if saved[0] != type(self).__name__ or self._fixed(saved[1]) != self._fixed(self.settings()):
            raise ValueError(
                f"The checkpoint was saved with a {saved[0]} of {saved[1]}, and this buffer has {self}"
            )

    def load_state(self, shelf: Shelf, state: State) -> None:
        index = shelf.index
        self._reset(index, shelf.history)
        self._seen, self.cursor = (index.head, index.tail), Cursor(*state.values["cursor"])
        self._allocate(len(state.arrays["weight"]))
        self._slots = {name: state.arrays[name].astype(dtype) for name, dtype in self.slot_types.items()}
        if self._has_weights:
            self._reweigh(np.arange(index.head, index.tail))

    def _fixed(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The settings that the saved state depends on."""
        return settings


def _budgets(request: Request) -> str:
    budgets = {"rows": request.rows, "tokens": request.tokens}
    return " and ".join(f"at most {limit} {unit}" for unit, limit in budgets.items() if limit)
