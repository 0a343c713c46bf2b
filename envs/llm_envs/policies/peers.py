"""The ranks that share a sharded model, and how they keep in step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from llm_data.models.sharding import is_dtensor, shards_of

T = TypeVar("T")


class Peers:
    """All the ranks must make the same calls in the same order. With no mesh, this process is alone."""

    def __init__(self, mesh: Any = None) -> None:
        self._mesh = mesh
        self.alone = mesh is None
        self.rank = 0 if mesh is None else dist.get_rank()
        # Objects travel through the current GPU, which belongs to a thread.
        self._gpu = torch.cuda.current_device() if mesh is not None and mesh.device_type == "cuda" else -1

    @classmethod
    def of(cls, weights: object) -> "Peers":
        """Those that share a model or a state dict."""
        tensors: list[Any] = []
        if dist.is_available() and dist.is_initialized():
            if isinstance(weights, nn.Module):
                tensors = [*(shard.tensor for shard in shards_of(weights).values()), *weights.parameters()]
            elif isinstance(weights, Mapping):
                tensors = list(weights.values())
        widest = max(filter(is_dtensor, tensors), key=lambda t: t.device_mesh.size(), default=None)
        if widest is None:
            return cls()
        with torch.cuda.device_of(widest.to_local()):
            return cls(widest.device_mesh)

    def exchange(self, doing: str, value: T) -> dict[int, T]:
        """Each rank's ``value``, in the order of the ranks. All raise unless they are ``doing`` the same."""
        said = {self.rank: (doing, value)}
        for group in () if self._mesh is None else self._mesh.get_all_groups():
            heard: list[Any] = [None] * group.size()
            with torch.inference_mode(False), torch.cuda.device(self._gpu):
                dist.all_gather_object(heard, said, group)
            said = dict(sorted(item for some in heard for item in some.items()))
        for rank, (other, _) in said.items():
            if other != doing:
                raise RuntimeError(
                    f"The model is sharded, so all its ranks must make the same calls. Rank {self.rank} is "
                    f"{doing}, while rank {rank} is {other}."
                )
        return {rank: value for rank, (_, value) in said.items()}

    @contextmanager
    def together(self, doing: str) -> Iterator[None]:
        """Wait until every rank has left the block. If it raised on any, it raises on all."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self.conclude(doing, error)
            raise
        self.conclude(doing, None)

    def conclude(self, doing: str, error: BaseException | None) -> None:
        """Tell the others how this rank fared. One that has no ``error`` of its own raises for theirs."""
        report = None if error is None or self.alone else f"{type(error).__name__}: {error}"
        failed = {rank: text for rank, text in self.exchange(f"done {doing}", report).items() if text}
        if error is None and failed:
            raise RuntimeError(f"Rank {min(failed)} failed while {doing}. {failed[min(failed)]}")
