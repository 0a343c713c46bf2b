"""What holds chunks: a list, a ring or files."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_data.kernels.arrays import Ints
from llm_replay.encoding.constants import REWARDS_DIFFER
from llm_replay.encoding.decode import Records, Source, decode
from llm_replay.encoding.files import Files
from llm_replay.encoding.index import Index
from llm_replay.encoding.patches import Patches, subject_of
from llm_replay.encoding.schema import Axis, Name, Schema, Tensors
from llm_replay.encoding.sharing import absent_items
from llm_replay.encoding.writes import Placed, Write
from llm_replay.errors import NO_COPIES

_RECENT_UPDATES = 64


class ChunkStore(ABC):
    """Rows, with their index, patches and files. It is told what to evict, and knows nothing of sampling.

    Attributes:
        schema: every column that was ever written. Older rows keep the narrower schemas that they had.
        updates: how many patches have been taken in.
    """

    def __init__(self) -> None:
        self._history = os.urandom(8).hex()
        self._clear()

    def _clear(self) -> None:
        self.index, self.updates = Index(), 0
        self.schema: Schema | None = None
        self.patches: defaultdict[Name, Patches] = defaultdict(Patches)
        self.files: defaultdict[str, Files] = defaultdict(Files)
        self._schemas: deque[tuple[int, Schema]] = deque()  # each with the first key that has it
        self._updated: deque[Ints] = deque(maxlen=_RECENT_UPDATES)

    def __getstate__(self) -> dict[str, Any]:
        """The index holds addresses. A copy of it would read memory that the original has freed."""
        if self.schema is not None:
            raise TypeError(NO_COPIES)
        return vars(self)

    @property
    def history(self) -> str:
        """Changes if keys come to mean other rows, as when a store goes back to a checkpoint."""
        return self._history

    @abstractmethod
    def append(self, write: Write) -> None:
        """Add all of the write and let go of the rows before its head, or raise and change nothing."""

    def read(self, keys: Ints, names: Collection[Name] | None = None) -> Tensors:
        """New tensors with the live rows ``keys``: at least those of the named columns that exist, or all."""
        schema, (records, sources) = self.schema, self.locate(keys, names)
        assert schema is not None
        if not schema.by_digest:
            return decode(schema, records, names, sources)
        parts = {axis: schema.part("files", axis.name) for axis in schema.by_digest}
        parts = {
            axis: part for axis, part in parts.items() if names is None or not part.names.isdisjoint(names)
        }
        tensors = decode(schema, records, names and {*names, *(axis.named_by for axis in parts)}, sources)
        for axis, part in parts.items():
            records, sources = self._file_sources(axis, np.unique(tensors[axis.named_by].numpy()))
            tensors |= decode(part, records, names, sources)
        return tensors

    def locate(
        self, keys: Ints, names: Collection[Name] | None = None
    ) -> tuple[Records, list[Source] | None]:
        """The rows' records, and what stands in for them if some may have an older schema or patches."""
        records = self._records(keys)
        is_plain = not self.patches and len(self._schemas) == 1 and self._schemas[0][1] is self.schema
        return records, None if is_plain else self._sources(keys, records, names)

    def has(self, keys: Ints, name: Name) -> NDArray[np.bool_]:
        """Whether each row was written with a value of this column, or was given any by an update."""
        if self.schema is None or name not in self.schema.by_name:
            return np.zeros(len(keys), np.bool_)
        has = self.was_patched(keys, name)
        if not has.all():
            has[~has] = self.has_value(keys[~has], name)
        return has

    def was_patched(self, keys: Ints, name: Name) -> NDArray[np.bool_]:
        patched = np.zeros(len(keys), np.bool_)
        for patches in self.patches.values():
            if name in patches.schemas[-1].names:
                patched |= patches.covers(keys)
        return patched

    def has_value(self, keys: Ints, name: Name) -> NDArray[np.bool_]:
        """Whether any element that each row has of this column is not the absent one."""
        assert self.schema is not None
        column = self.schema.by_name[name]
        above = [
            axis.offsets for axis in self.schema.lists if axis.name in self.schema.ancestors(column.axis)
        ]
        tensors = self.read(keys, [name, *above])
        values = tensors[name]
        absent = absent_items(column, values)
        if values.is_floating_point() and values.numel():  # NaN has many spellings.
            absent |= values.isnan().reshape(len(values), -1).all(1).numpy()
        return self.schema.any_in_row(name, ~absent, tensors)

    def updated_since(self, updates: int) -> Ints:
        """The live keys that may have been patched since ``self.updates`` had that value."""
        count = self.updates - updates
        if not 0 <= count <= len(self._updated):
            return np.arange(self.index.head, self.index.tail)
        keys = np.unique(np.concatenate([np.arange(0), *list(self._updated)[len(self._updated) - count :]]))
        return keys[keys >= self.index.head]

    def _records(self, keys: Ints) -> Records:
        return self.index.records(keys)

    def _patch_sources(self, patches: Patches, keys: Ints) -> Iterable[Source]:
        return patches.sources(keys)

    def _file_sources(self, axis: Axis, digests: Ints) -> tuple[Records, list[Source]]:
        return self.files[axis.name].sources(digests)

    def _sources(self, keys: Ints, records: Records, names: Collection[Name] | None) -> list[Source]:
        numbers = np.searchsorted([key for key, _ in self._schemas], keys, side="right") - 1
        sources = [
            Source(schema, rows, records.take(rows))
            for number, (_, schema) in enumerate(self._schemas)
            if len(rows := np.flatnonzero(numbers == number))
        ]
        for patches in self.patches.values():
            newest = patches.schemas[-1]
            if names is None or newest.axes or not newest.names.isdisjoint(names):
                sources += self._patch_sources(patches, keys)
        return sources

    def _add_rows(
        self, schema: Schema, first_key: int, entries: NDArray[Any], addresses: Ints, state: tuple[int, int]
    ) -> None:
        """Take in rows of ``schema``. ``state`` is the head and the version after them."""
        if not self._schemas or self._schemas[-1][1] is not schema:
            self._schemas.append((first_key, schema))
        self.index.add(first_key, entries, addresses, *state)

    def _attach(self, placed: Placed) -> None:
        """Take in files, or a patch of rows that have been added."""
        if placed.schema.kind == "files":
            self.files[placed.schema.root].take_in(placed)
            return
        index, subject = self.index, subject_of(placed.schema)
        live = self.patches[subject].take_in(placed, index.head, index.tail)
        keys, entries = placed.labels[live, 0], placed.entries[live]
        if subject == "rows.reward":  # The entry's shift leads to its group's first row.
            index.rewards_differ[keys + entries["shift"] - index.head] = entries["flags"] & REWARDS_DIFFER
        self._updated.append(keys)
        self.updates += 1

    def _evict(self) -> None:
        """Let go of what only evicted rows had."""
        head = self.index.head
        while len(self._schemas) > 1 and self._schemas[1][0] <= head:
            self._schemas.popleft()
        for patches in self.patches.values():
            patches.evict(head)
        for files in self.files.values():
            files.evict(head)
