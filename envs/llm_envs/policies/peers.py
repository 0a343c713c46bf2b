"""The ranks that share a sharded model, and how they keep in step."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from llm_data.models.sharding import is_dtensor, shards_of

T = TypeVar("T")


class Peers:
    """All the ranks must make the same calls in the same order. With no mesh, this process is alone."""

    def __init__(self, mesh: Any = None, device: torch.device | str = "cpu") -> None:
        self._mesh = mesh
        self.alone = mesh is None
        self.rank = 0 if mesh is None else dist.get_rank()
        self.device = torch.device(device)
        """This rank's. The current GPU will not do, as that belongs to a thread."""

    @classmethod
    def of(cls, weights: object) -> "Peers":
        """Those that share a model or a state dict."""
        placed: list[tuple[Any, torch.device]] = []
        if dist.is_available() and dist.is_initialized():
            if isinstance(weights, nn.Module):
                placed = [(shard.tensor, shard.device) for shard in shards_of(weights).values()]
                weights = dict(weights.named_parameters())
            if isinstance(weights, Mapping):
                placed += [(tensor, tensor.device) for tensor in weights.values() if is_dtensor(tensor)]
        if not placed:
            return cls()
        tensor, device = max(placed, key=lambda pair: pair[0].device_mesh.size())
        if device.type != tensor.device_mesh.device_type:
            raise ValueError("The shards are offloaded or empty. Pass the loaded model, not its state dict.")
        return cls(tensor.device_mesh, device)

    def exchange(self, doing: str, value: T) -> dict[int, T]:
        """Each rank's ``value``, in the order of the ranks. All raise unless they are ``doing`` the same."""
        said = {self.rank: (doing, value)}
        for group in () if self._mesh is None else self._mesh.get_all_groups():
            heard: list[Any] = [None] * group.size()
            with torch.inference_mode(False), made_current(self.device):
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


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """Make a GPU this thread's current one, for calls that take no device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
