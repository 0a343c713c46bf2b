"""The keys that users hold. None is ever reused.

A storage numbers its rows without gaps, so after a ``load`` it uses the numbers of the dropped rows again.
The keys that users get skip those. Otherwise a late reward or priority could land on the wrong row.
"""

import weakref

import numpy as np
import torch

from llm_data.kernels.arrays import Ints
from llm_replay.storages.base import Storage


class KeyMap:
    """Turns a storage's keys into users' keys, and back. Buffers that share a storage share its map."""

    def __init__(self) -> None:
        self.shifts: list[list[int]] = []
        """Pairs, in order: a storage's key, and what is added to it and to those after it."""
        self.has_given = False
        """Whether any key has been given out in this process."""
        self.history = ""
        """In a reader, the store's history that ``shifts`` belongs to."""

    @staticmethod
    def of(storage: Storage) -> "KeyMap":
        return _MAPS.setdefault(storage, KeyMap())

    def public(self, keys: Ints) -> Ints:
        starts, shifts = np.array([[0, 0], *self.shifts]).T
        shifted: Ints = keys + shifts[starts.searchsorted(keys, "right") - 1]
        return shifted

    def stored(self, keys: Ints, tail: int) -> Ints:
        """The storage's keys, with -1 for the rows that a ``load`` dropped."""
        stored = keys
        if self.shifts:
            starts, shifts = np.array([[0, 0], *self.shifts]).T
            run = (starts + shifts).searchsorted(keys, "right") - 1
            stored = keys - shifts[run]
            stored[stored >= np.append(starts[1:], np.iinfo(np.int64).max)[run]] = -1
        if len(keys) and (keys.min() < 0 or stored.max() >= tail):
            raise ValueError(f"The buffer never gave out the key {keys[(keys < 0) | (stored >= tail)][0]}")
        return stored

    def go_back(self, old_tail: int, shifts: list[list[int]], tail: int) -> None:
        """Take a checkpoint's ``shifts``, and skip the keys that were given out since it was saved."""
        given = old_tail + (self.shifts[-1][1] if self.shifts else 0) if self.has_given else 0
        skips = given - tail > (shifts[-1][1] if shifts else 0)
        self.shifts = [*shifts, [tail, given - tail]] if skips else shifts


class Keys:
    """One buffer's use of its storage's map."""

    def __init__(self, storage: Storage) -> None:
        self.map, self._storage = KeyMap.of(storage), storage
        self.follows_writer = False
        """A reader takes the writer's shifts, so that its keys mean the same."""

    @property
    def shifts(self) -> list[list[int]]:
        if self.follows_writer and (history := self._storage.chunks.history) != self.map.history:
            saved = self._storage.kept_state()
            self.map.shifts = saved[0].values.get("keys", []) if saved else []
            self.map.history = history if saved else ""
        return self.map.shifts

    def public(self, keys: Ints) -> torch.Tensor:
        self.map.has_given = True
        return torch.from_numpy(self.map.public(keys) if self.shifts else keys)

    def stored(self, keys: Ints) -> Ints:
        return self.map.stored(keys, self._storage.chunks.index.tail)


_MAPS: weakref.WeakKeyDictionary[Storage, KeyMap] = weakref.WeakKeyDictionary()
