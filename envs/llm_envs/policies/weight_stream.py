"""Weights on their way to an engine, a bucket at a time, so that no rank holds a sharded model whole."""

import asyncio
import itertools
import re
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager

import torch

from llm_data.models.sharding import whole
from llm_envs.policies.peers import Peers
from llm_envs.policies.weights import Tensors

BUCKET_BYTES = 256 * 2**20
"""The most in one bucket, unless a single layer is larger."""

_LAYER = re.compile(r"(.*?\.)?\d+\.")


class WeightStream:
    """Tensors that may be sharded, and the steps that each bucket goes through once it is whole.

    Every rank gathers every bucket exactly once and in order, whatever fails meanwhile, so no rank waits
    for a gather that another has skipped. Tensors that are not sharded can be read any number of times.
    """

    def __init__(self, tensors: Tensors, owner: object = None) -> None:
        """``owner`` is the model or the state dict that the tensors come from."""
        self.peers, self.size = Peers.of(owner), len(tensors)
        self.steps: list[Callable[[Tensors], Tensors]] = []
        self.device = (
            next(iter(tensors.values())).device if tensors and self.peers.alone else self.peers.device
        )
        self._buckets = _in_buckets(tensors)
        self._gathered, self._lock = 0, threading.Lock()

    def outline(self) -> Tensors:
        """What iteration will give, on the meta device. Nothing is gathered."""
        empty = (
            {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in bucket.items()}
            for bucket in self._buckets
        )
        return {name: tensor for bucket in empty for name, tensor in self._finished(bucket).items()}

    def buckets(self) -> Iterator[Tensors]:
        for number in range(len(self._buckets)):
            yield self._finished(self._gather(number))

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        for bucket in self.buckets():
            for name in list(bucket):
                yield name, bucket.pop(name)

    @asynccontextmanager
    async def on_all_ranks(self, doing: str, *, gathers: bool) -> AsyncIterator[None]:
        """As ``Peers.together``. If ranks may read the stream in the block, it gathers what this one left."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        if not self.peers.alone:
            await asyncio.to_thread(self._conclude, doing, gathers, failure)
        if failure is not None:
            raise failure

    def _conclude(self, doing: str, gathers: bool, error: Exception | None) -> None:
        with self._lock:
            while gathers and self._gathered < len(self._buckets):
                self._gathered += 1
                for tensor in self._buckets[self._gathered - 1].values():
                    whole(tensor, self.device)
        self.peers.conclude(doing, error)

    def _gather(self, number: int) -> Tensors:
        if self.peers.alone:
            return dict(self._buckets[number])
        with self._lock:
            if number != self._gathered:
                raise RuntimeError(
                    "The engine was lost in the middle of a sharded model's weights, which one rank cannot "
                    "gather again. Call update_weights again on every rank."
                )
            self._gathered += 1
            return {name: whole(tensor, self.device) for name, tensor in self._buckets[number].items()}

    def _finished(self, bucket: Tensors) -> Tensors:
        with torch.no_grad():
            for step in self.steps:
                bucket = step(bucket)
        return bucket


def _in_buckets(tensors: Tensors) -> list[Tensors]:
    """A layer stays in one bucket, since its tensors may be merged or fused. So do those between layers."""
    buckets: list[Tensors] = []
    room = -1
    for _, items in itertools.groupby(tensors.items(), lambda item: (x := _LAYER.match(item[0])) and x[0]):
        layer = dict(items)
        size = sum(tensor.numel() * tensor.element_size() for tensor in layer.values())
        if size > room:
            buckets.append({})
            room = BUCKET_BYTES
        buckets[-1] |= layer
        room -= size
    return buckets
