"""Draws across shards: each offers what it would draw alone, and gives the rows that the merge chose."""

import numpy as np

from llm_data.kernels.arrays import Array
from llm_replay.arguments import deadline_after
from llm_replay.cluster.merging import Merged, merge
from llm_replay.cluster.parcels import Parcels
from llm_replay.cluster.shard_set import ShardSet
from llm_replay.errors import NotEnoughRows
from llm_replay.samplers.draws import Cursor, DrawRequest, draw_request, shortage
from llm_replay.samplers.prioritized import importance_weights


class ShardDraws(ShardSet):
    def draw(
        self,
        n: int | None,
        *,
        rows: int | None,
        tokens: int | None,
        version: int | None,
        timeout: float | None,
        beta: float | None,
    ) -> tuple[Parcels, Array, Array]:
        request = draw_request(n, rows, tokens, version, self._settings.batch_size)
        deadline = deadline_after(timeout)
        while True:
            with self._holding():
                rng = np.random.default_rng(self._random)
                merged = self._pick(
                    request._replace(version=self.version() if version is None else version), rng
                )
                if not isinstance(merged, str):
                    weights = importance_weights(self._settings.sampler, merged.log_ratios, beta)
                    return *self._take(merged, rng), np.repeat(weights, merged.rows)
                seen = self._changes
            with self._turn:
                self._wait(seen, deadline, merged)

    def _pick(self, request: DrawRequest, rng: np.random.Generator) -> Merged | str:
        """The next draw, or why the consumer has to wait."""
        try:
            merged = self._merge(request, rng)
            if not self._limiter or self._limiter.may_draw(
                merged.rows.sum(), self.size(), self._total("tail")
            ):
                return merged
            reason = "The rate limiter needs more rows to be written first"
        except NotEnoughRows as error:
            if not self._limiter:
                raise
            if self._call("can_never_give", {0: (request, sum(self._capacities))})[0]:
                raise ValueError(
                    f"{error}. Waiting would never end: the shards cannot hold enough."
                ) from None
            reason = str(error)
        with self._turn:
            if not self._limiter.may_write():
                self._limiter.starved()
                self._changed()
        return reason

    def _merge(self, request: DrawRequest, rng: np.random.Generator) -> Merged:
        settings, held = self._settings, dict([self._held] if self._held else [])
        randoms = rng.integers(2**63, size=self._count).tolist()
        calls = {
            shard: (request, Cursor(random, held.get(shard, -1))) for shard, random in enumerate(randoms)
        }
        offers = list(self._call("offer", calls).values())
        if settings.may_fall_short and not any(len(offer.draws) for offer in offers):
            self._call_all("start_epoch", request)
            offers = list(self._call("offer", calls).values())
        merged = merge(offers, request, rng)
        count = len(merged.draws)
        if merged.held and not count:
            self._random, self._held = int(rng.integers(2**63)), None
            raise ValueError(f"A {settings.unit} that was drawn does not fit a batch of {request.budgets}")
        if not count or (count != request.draws and request.is_exact and not settings.may_fall_short):
            raise shortage(settings.sampler, settings.unit, request, count, self.size(), request.version or 0)
        return merged

    def _take(self, merged: Merged, rng: np.random.Generator) -> tuple[Parcels, Array]:
        calls = {
            shard: (merged.draws[merged.shards == shard], int(rng.integers(2**63)))
            for shard in np.unique(merged.shards).tolist()
        }
        taken = self._with_keys(self._call("take", calls), np.repeat(merged.shards, merged.rows))
        self._random, self._held = int(rng.integers(2**63)), merged.held
        with self._turn:
            if self._limiter:
                self._limiter.drew(int(merged.rows.sum()))
                self._turn.notify_all()
        return taken
