"""Draws by a user's ``Selector``. It is told of the rows that the limits allow, and held to the budgets."""

import contextlib
import itertools
import json
import operator
from typing import Any

import numpy as np

from llm_data.kernels.arrays import Floats, Ints
from llm_replay.encoding.state import State
from llm_replay.samplers.draws import FIRST_ROOM, NO_LIMIT, Change, DrawRequest, Draws, Pick
from llm_replay.samplers.groups import GroupDraws

_PREFIX = "selector."


class CustomDraws(Draws):
    def upcoming(self, request: DrawRequest, count: int) -> list[Pick]:
        """Only the next pick, since a selector's ``commit`` cannot be taken back."""
        with contextlib.suppress(ValueError):
            return [self.pick(request)]
        return []

    def state(self) -> State:
        values, arrays = super().state()
        if (own := self._selector.state()) is None:
            return State(values, arrays)
        plain = {name: value for name, value in own.items() if not isinstance(value, np.ndarray)}
        values["selector"] = {name: self._as_json(name, value) for name, value in plain.items()}
        for name in own.keys() - plain.keys():
            if own[name].dtype.hasobject:
                raise TypeError(f"{self._name}.state gave {name!r} as an array of objects. Use numbers.")
            arrays[_PREFIX + name] = own[name]
        arrays["added"] = np.array(list(self._first_of.items()), np.int64).reshape(-1, 2)
        return State(values, arrays)

    def replay(self, change: Change, payload: Ints) -> None:
        if change == Change.UPDATED:
            self._changed(payload[self._is_seen(payload)])
        else:
            super().replay(change, payload)

    def _take_state(self, state: State) -> None:
        values, arrays = state
        if "selector" in values:
            own = {name.removeprefix(_PREFIX): a for name, a in arrays.items() if name.startswith(_PREFIX)}
            self._selector.load_state(values["selector"] | own)
            for key, first in arrays["added"].tolist():
                self._first_of[key] = first
                self._rows_of.setdefault(first, []).append(key)
            head, tail = self._index.head, self._index.tail
            self._withdraw([key for key, rows in self._rows_of.items() if key < head or rows[-1] >= tail])
        super()._take_state(state)

    @property
    def _name(self) -> str:
        return type(self._selector).__name__

    def _as_json(self, name: str, value: Any) -> Any:
        """JSON would turn the keys of a dict by row key into strings, and say nothing."""
        for item in (
            value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        ):
            if isinstance(item, dict | list | tuple):
                self._as_json(name, item)
        try:
            if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
                raise TypeError("a dict's keys must be strings, so save list(its.items())")
            return json.loads(json.dumps(value))
        except TypeError as error:
            raise TypeError(
                f"{self._name}.state gave {name!r}, which is no array or JSON value: {error}"
            ) from None

    def _reset(self) -> None:
        self._selector = self.sampler.selector()
        self.distinct, self._counts_uses = not self._selector.replacement, True
        self._rows_of: dict[int, list[int]] = {}
        """The rows that the selector has, by the first key of their draw."""
        self._first_of: dict[int, int] = {}
        super()._reset()

    def _assign(self, keys: Ints, weights: Floats) -> None:
        super()._assign(keys, weights)
        self._withdraw(keys[weights == 0].tolist())
        new = np.array([key for key in np.unique(keys[weights > 0]).tolist() if key not in self._rows_of])
        if len(new):
            rows, counts = self.expand(new), self.sizes(new)[0]
            self._selector.add(rows.tolist(), self._storage.summary(rows))
            for key, first in zip(rows.tolist(), np.repeat(new, counts).tolist(), strict=True):
                self._first_of[key] = first
                self._rows_of.setdefault(first, []).append(key)

    def _withdraw(self, firsts: list[int]) -> None:
        if rows := [key for first in firsts for key in self._rows_of.pop(first, ())]:
            for key in rows:
                del self._first_of[key]
            self._selector.remove(rows)

    def _take_updates(self, keys: Ints) -> None:
        if self.log:  # The selector's saved state may hold the old fields.
            self.log(Change.UPDATED, keys)
        super()._take_updates(keys)

    def _changed(self, keys: Ints) -> None:
        self._withdraw([self._first_of[key] for key in keys.tolist() if key in self._first_of])
        super()._changed(keys)

    def _count(self, draws: Ints, uses: int) -> None:
        self._selector.commit([key for first in draws.tolist() for key in self._rows_of.get(first, ())])
        super()._count(draws, uses)

    def _draw(self, request: DrawRequest) -> tuple[Ints, int, int]:
        rng = np.random.default_rng(self.cursor.random % 2**64)
        random = int(rng.integers(2**63))
        if not self._rows_of:
            return np.arange(0), random, -1
        held = [self.cursor.held] if self.cursor.held in self._rows_of else []
        draws: list[int] = []
        left: dict[int, int] = {}
        rows_left, tokens_left = request.rows or NO_LIMIT, request.tokens or NO_LIMIT
        used_up = passed_over = 0
        for key in itertools.chain(held, self._selector.pick(rng)):
            if (first := self._first_of.get(operator.index(key))) is None:
                raise ValueError(f"{self._name}.pick gave the key {key}, which was not added, or was removed")
            if not left.setdefault(first, self._uses_left(first)):
                passed_over += 1
                if passed_over > 100 * (len(self._first_of) + 100):  # It never picks the rows that are left.
                    break
                continue
            if not request.is_exact:
                rows, tokens = self.sizes(np.array([first]))
                rows_left, tokens_left = rows_left - int(rows[0]), tokens_left - int(tokens[0])
                if min(rows_left, tokens_left) < 0:
                    return np.array(draws, np.int64), random, first
            draws.append(first)
            left[first] -= 1
            used_up, passed_over = used_up + (not left[first]), 0
            if (
                len(draws) == request.draws
                or used_up == len(self._rows_of)
                or not (rows_left and tokens_left)
            ):
                break
            if len(draws) == FIRST_ROOM:
                self._check_memory(request, np.array(draws))
        return np.array(draws, np.int64), random, -1

    def _uses_left(self, first: int) -> int:
        """How often one batch may take this draw."""
        if self.distinct:
            return 1
        return self._max_uses - int(self._rings["uses"][first & self._mask]) if self._max_uses else NO_LIMIT


class CustomGroupDraws(CustomDraws, GroupDraws):
    pass
