"""Writes and updates across shards. One that any shard would refuse reaches none."""

import numpy as np

from llm_data.kernels.arrays import Floats, Ints
from llm_replay.arguments import deadline_after
from llm_replay.cluster.parcels import Write
from llm_replay.cluster.shard_set import ShardSet
from llm_replay.late_fields import Given, chosen_rows
from llm_replay.samplers.slices import SliceSampler


class ShardWrites(ShardSet):
    def extend(self, write: Write, version: int | None, timeout: float | None) -> Ints:
        self._check(write)
        deadline = deadline_after(timeout)
        with self._turn:
            while self._limiter and not self._limiter.may_write():
                self._wait(self._changes, deadline, "The consumer has not caught up")
            homes = self._route(write)
        with self._holding(homes):
            known = self._arrivals.first_keys
            firsts = {at: known[part.digest] for at, part in enumerate(write.parts) if part.digest in known}
            while todo := {homes[at]: at for at in reversed(range(len(homes))) if at not in firsts}:
                firsts |= self._store(write, todo, version)
        keys = [
            (firsts[at] + np.arange(part.rows)) * self._count + homes[at]
            for at, part in enumerate(write.parts)
        ]
        return np.concatenate([np.arange(0), *keys])

    def _check(self, write: Write) -> None:
        """Refuse what any shard would, before one has stored its part."""
        for settings in self._shards.settings:
            for size, limit, unit in zip(
                write.largest_group, settings.capacity, ("rows", "tokens"), strict=True
            ):
                if limit and size > limit:
                    raise ValueError(
                        f"A group is kept whole, and one has {size} {unit}; a shard holds {limit}"
                    )
        if write.fields not in self._checked_fields:
            if isinstance(self._settings.sampler, SliceSampler) and not write.has_tokens:
                raise ValueError("A slice of TensorDicts can span writes, so it cannot be drawn from shards")
            with self._holding():
                self._call_all("check_fields", write.empty)
                self._checked_fields = {write.fields}

    def _route(self, write: Write) -> list[int]:
        """The shard of each part: where it went before, or one of those that were sent the least."""
        homes: list[int] = []
        for part in write.parts:
            home = self._arrivals.homes.get(part.digest or b"", part.shard)
            if home is None:
                home = min(
                    range(self._count),
                    key=lambda shard: (shard in homes, self._routed[shard] / self._capacities[shard]),
                )
            if part.digest:
                self._arrivals.homes[part.digest] = home
            self._routed[home] += part.rows
            homes.append(home)
        return homes

    def _store(self, write: Write, todo: dict[int, int], version: int | None) -> dict[int, int]:
        """Store one part on each of some shards, and return the parts' first keys."""
        for shard in self._unsure.intersection(todo):
            self._status[shard] = self._call("status", {shard: ()})[shard]
            self._unsure.remove(shard)
        top = max(status.top_priority for status in self._status)
        calls = {
            shard: (write.parts[at].encoded, version, self._status[shard].tail, top)
            for shard, at in todo.items()
        }
        results, firsts = self._shards.call("write", calls), {}
        with self._turn:
            for shard, at in sorted(todo.items(), key=lambda pair: pair[1]):
                if not isinstance(results[shard], Exception):
                    part, (firsts[at], status) = write.parts[at], results[shard]
                    self._status[shard] = status
                    self._arrivals.add(shard, status.tail - part.rows, status.head)
                    if part.digest:
                        self._arrivals.first_keys[part.digest] = firsts[at]
                    if self._limiter:
                        self._limiter.wrote(part.rows)
            self._changed()
        if failed := [shard for shard in todo if isinstance(results[shard], Exception)]:
            self._unsure.update(failed)
            raise results[failed[0]]
        return firsts

    def update(self, keys: Ints, given: Given) -> None:
        with self._holding():
            lengths = self._lengths(keys)
            calls = {}
            for shard, places in self._by_shard(keys).items():
                live = places[lengths[places] >= 0]
                calls[shard] = (keys[live] // self._count, chosen_rows(given, lengths, live.tolist()))
            if len(calls) > 1:
                self._call("check_update", calls)
            self._call("update", calls)
            self._checked_fields.clear()
            self._changed()

    def update_priorities(self, keys: Ints, priorities: Floats) -> None:
        with self._holding():
            self._lengths(keys)
            calls = {
                shard: (keys[at] // self._count, priorities[at]) for shard, at in self._by_shard(keys).items()
            }
            for shard, status in self._call("update_priorities", calls).items():
                self._status[shard] = status
            self._changed()

    def _lengths(self, keys: Ints) -> Ints:
        """Each row's tokens, or -1 if it is gone. A key that was never given out is refused."""
        places, lengths = self._by_shard(keys), np.zeros(len(keys), np.int64)
        for shard, own in self._call("lengths", self._own_keys(keys)).items():
            if own is None:
                key = keys.min() if keys.min() < 0 else keys[places[shard]].max()
                raise ValueError(f"The buffer never gave out the key {key}")
            lengths[places[shard]] = own
        return lengths
