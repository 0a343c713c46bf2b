"""The coordinator of a sharded buffer. It sees keys and counts, and never a row's tokens."""

import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

from llm_data.kernels.arrays import Array, Ints
from llm_replay.arguments import deadline_after, positions_of, whole_number
from llm_replay.cluster.arrivals import Arrivals
from llm_replay.cluster.drawing import ShardDraws
from llm_replay.cluster.parcels import Parcels
from llm_replay.cluster.writing import ShardWrites
from llm_replay.disk.manifest import MANIFEST
from llm_replay.encoding.schema import Tensors
from llm_replay.errors import EVICTED
from llm_replay.joining import joined_summaries
from llm_replay.limiter import LimiterState
from llm_replay.locating import SAVED_SHARDS, buffer_folder, read_shards, shard_folder, write_shards


class ShardedBuffer(ShardWrites, ShardDraws):
    """The methods that ``RayBuffer`` calls, as in ``SingleBuffer``. Here are its reads and checkpoints."""

    def lacking(self, field: str, n: int | None, timeout: float, lease: float) -> tuple[Parcels, Array]:
        most, deadline = whole_number("n", n), deadline_after(timeout)
        while True:
            with self._holding():
                firsts, sizes = zip(*self._call_all("find_lacking", field, most), strict=True)
                order = self._arrivals.order(firsts)[:most]
                if len(order) or time.monotonic() >= deadline:
                    shards = np.repeat(np.arange(self._count), list(map(len, firsts)))[order]
                    chosen = np.concatenate(firsts)[order]
                    owners = np.repeat(shards, np.concatenate(sizes)[order])
                    calls = {
                        shard: (field, chosen[shards == shard], lease)
                        for shard in np.unique(shards).tolist() or [0]
                    }
                    return self._with_keys(self._call("hand_out", calls), owners)
                seen = self._changes
            with self._turn, contextlib.suppress(TimeoutError):  # A lease ends with no change to wake us.
                self._wait(seen, min(deadline, time.monotonic() + 1), "")

    def rows_at(self, index: Any) -> Parcels:
        with self._holding():
            return self._read(self._keys_at(index))

    def summary(self, index: Any) -> Tensors:
        with self._holding():
            keys = self._keys_at(index)
            calls = dict.fromkeys(range(self._count), (keys[:0],)) | self._own_keys(keys)
            return joined_summaries(list(self._call("summary", calls).values()), keys % self._count)

    def held_keys(self) -> Ints:
        with self._holding():
            return self._keys_at(slice(None))

    def read_keys(self, keys: Ints) -> Parcels:
        with self._holding():
            heads, tails = np.array([status[:2] for status in self._status])[keys % self._count].T
            if ((keys // self._count < heads) | (keys // self._count >= tails)).any():
                raise RuntimeError(EVICTED)
            return self._read(keys)

    def _keys_at(self, index: Any) -> Ints:
        """The keys in the shards' storages, each with its shard's number folded in."""
        own = [np.arange(status.head, status.tail) for status in self._status]
        keys = np.concatenate([each * self._count + shard for shard, each in enumerate(own)])
        return keys[self._arrivals.order(own)[positions_of(index, len(keys)).ravel()]]

    def _read(self, keys: Ints) -> Parcels:
        calls = self._own_keys(keys) or {0: (keys,)}
        return Parcels([rows for _, rows in self._call("read", calls).values()], keys % self._count)

    def save(self, folder: Path) -> None:
        """The shards save to a new folder, and one file then makes that the checkpoint."""
        name = f"shards-{os.urandom(8).hex()}"
        if (folder / MANIFEST).exists():
            raise FileExistsError(
                f"{folder} holds a store or a single buffer's checkpoint. Choose another folder."
            )
        with self._holding():
            try:
                self._call(
                    "save", {shard: (shard_folder(folder / name, shard),) for shard in range(self._count)}
                )
                limiter = self._limiter.state() if self._limiter else None
                state = {"random": self._random, "held": self._held, "limiter": limiter}
                write_shards(folder, state | {"folder": name, "arrivals": self._arrivals.parts})
            except BaseException:
                shutil.rmtree(folder / name, ignore_errors=True)
                raise
            for old in folder.iterdir():
                if old.name != name and SAVED_SHARDS.fullmatch(old.name):
                    shutil.rmtree(old)

    def load(self, folder: Path) -> None:
        folder = buffer_folder(folder)
        saved = read_shards(folder)
        if len(saved["arrivals"]) != self._count:
            raise ValueError(
                f"{folder} was saved from {len(saved['arrivals'])} shards, and this buffer has {self._count}"
            )
        calls = {shard: (shard_folder(folder / saved["folder"], shard),) for shard in range(self._count)}
        with self._holding():
            self._call("check_load", calls)
            self._unsure.update(calls)  # If one fails, the others have gone back all the same.
            statuses = list(self._call("load", calls).values())
            with self._turn:
                self._status, self._routed = statuses, [status.tail for status in statuses]
                self._arrivals, self._checked_fields = Arrivals(self._count, saved["arrivals"]), set()
                self._random, self._held = saved["random"], saved["held"] and tuple(saved["held"])
                if self._limiter:
                    self._limiter = LimiterState(self._limiter.limiter, self._total("head"), saved["limiter"])
                self._changed()
