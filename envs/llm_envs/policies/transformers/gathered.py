"""Sampling from a model that FSDP2 has sharded.

Ranks differ in how many passes they make and when, so no pass may involve another rank. Each rank therefore
gathers the weights before a batch, samples alone from a plain twin of the model, and frees them afterwards.
Only calls that every rank makes communicate, and ``generate`` is never one of them.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from llm_data.models.parts import unwrap
from llm_data.models.sharding import require_fsdp2_alone, shards_of, unsharded_twin, whole
from llm_envs.policies.peers import Peers
from llm_envs.policies.transformers.weights import with_weights
from llm_envs.policies.weights import Weights, fingerprint

_GATHERING = "gathering weights to sample from"


class GatheredModel:
    """Holds whole weights from the start, until its first ``gathered`` block ends.

    Args:
        lock: held by the policy's every step.
        drop_cache: makes the policy forget all that it made from the weights.
    """

    def __init__(
        self, source: Any, lock: AbstractContextManager[Any], drop_cache: Callable[[], None]
    ) -> None:
        require_fsdp2_alone(source)
        self._source, self._lock, self._drop_cache = source, lock, drop_cache
        self._kept = self._in_block = False
        self._fingerprint: object = None
        self._wholes: dict[int, Tensor] = {}
        """By the id of their shards. It is empty while the weights are freed."""
        self._twin: Any = unsharded_twin(source, _emptied)
        self.model: Any = self._twin
        """What samples: the twin, or a model that holds weights which came from elsewhere."""
        self._gather()

    @property
    def shared_model(self) -> nn.Module | None:
        return None if self._kept else self._source

    @contextmanager
    def gathered(self) -> Iterator[None]:
        if self._kept or self._in_block:
            yield
            return
        self._gather()
        self._in_block = True
        try:
            with Peers.of(self._source).together("sampling"):
                yield
        finally:
            self._in_block = False
            if not self._kept:
                self._free()

    def keep(self) -> None:
        """Hold whole weights for good, so that the policy can sample while the model trains."""
        if not self._kept:
            self._kept = True
            self._gather()

    def load(self, weights: Weights) -> Any:
        """Take new weights, and give the model that now samples."""
        peers = Peers.of(weights)
        if not peers.alone and isinstance(weights, nn.Module):
            if unwrap(weights) is not self._source:
                require_fsdp2_alone(weights)
                self._free()
                self._source, self._kept = unwrap(weights), True
                self._twin = unsharded_twin(self._source, _emptied)
            if self._kept or self._wholes:
                self._gather()
            return self.model
        self.keep()
        if not peers.alone and isinstance(weights, Mapping):
            weights = {name: whole(tensor, peers.device) for name, tensor in weights.items()}
        self.model = with_weights(self.model, weights, in_place=True)
        if self.model is not self._twin:
            self._free()
        return self.model

    def require_current(self, was_idle: bool) -> None:
        """Called before each step. Whole weights may have been freed, or left behind by training."""
        may_be_stale = was_idle and not self._kept
        is_freed = self.model is self._twin and not self._wholes
        if is_freed or (may_be_stale and fingerprint(self._source) != self._fingerprint):
            raise RuntimeError(
                "The model is sharded, and this rank does not hold its latest weights whole. Sample through "
                "a collector or evaluate, or inside `with policy.gathered():`, on every rank. If the model "
                "changes inside that block, enter it again or call update_weights."
            )

    @torch.inference_mode(False)
    @torch.no_grad()
    def _gather(self) -> None:
        peers, shards = Peers.of(self._source), shards_of(self._source)
        peers.exchange(_GATHERING, None)
        wholes = dict(self._wholes)

        @functools.cache  # Tied weights stay tied.
        def room_for(tensor: Tensor) -> Tensor:
            if (shard := shards.get(id(tensor))) is None:
                return tensor.detach().clone() if self._kept else tensor
            room = wholes.get(key := id(shard.tensor))
            if room is None or (room.shape, room.dtype) != (shard.tensor.shape, shard.dtype):
                empty = torch.empty(shard.tensor.shape, dtype=shard.dtype, device=shard.device)
                room = wholes[key] = nn.Parameter(empty, requires_grad=False)
            return room

        with peers.together(_GATHERING):  # A rank without the memory must fail before any waits for it.
            twin = unsharded_twin(self._source, room_for)
        room_for.cache_clear()
        with self._lock:
            self._drop_cache()
            self._wholes = {id(shard.tensor): wholes[id(shard.tensor)] for shard in shards.values()}
            for shard in shards.values():
                self._wholes[id(shard.tensor)].copy_(whole(shard.tensor, shard.device, shard.dtype))
            # What the probes found is kept by the root module, so that stays the same object.
            vars(self._twin).update(vars(twin))
            self.model, self._fingerprint = self._twin, fingerprint(self._source)

    def _free(self) -> None:
        with self._lock:
            self._drop_cache()
            vars(self._twin).update(vars(unsharded_twin(self._source, _emptied)))
            self._wholes = {}


def _emptied(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
