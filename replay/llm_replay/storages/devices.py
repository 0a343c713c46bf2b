"""A batch's move from the host to a storage's device."""

import torch
from torch import Tensor

from llm_data.record.trajectories import Trajectories
from llm_replay.encoding.batches import flatten, nest
from llm_replay.encoding.schema import Batch, Tensors

CPU = torch.device("cpu")


def batch_on(device: torch.device, batch: Batch) -> Batch:
    if isinstance(batch, Trajectories):
        return Trajectories.from_columns(tensors_on(device, batch.columns()))
    return nest(tensors_on(device, flatten(batch)), batch.batch_size, device)


def tensors_on(device: torch.device, tensors: Tensors) -> Tensors:
    if device.type == "cuda":
        return in_one_copy(device, tensors)
    return tensors if device == CPU else {name: values.to(device) for name, values in tensors.items()}


def in_one_copy(device: torch.device, tensors: Tensors) -> Tensors:
    """Send the tensors in one pinned block, on the current stream, and split it there. The host never waits.

    torch's pinned allocator hands the block out again only once the copy has run. The results are no views
    of the block: views share a version counter, so an edit of one field would break autograd for the others.
    """
    moved = {name: torch.empty(t.shape, dtype=t.dtype, device=device) for name, t in tensors.items()}
    if names := [name for name, values in tensors.items() if values.numel()]:
        sizes = [tensors[name].nbytes for name in names]
        block = torch.empty(sum(sizes), dtype=torch.uint8, device=CPU, pin_memory=device.type == "cuda")
        torch.cat([_bytes(tensors[name]) for name in names], out=block)
        arrived = block.to(device, non_blocking=True)
        torch.split_with_sizes_copy(arrived, sizes, out=[_bytes(moved[name]) for name in names])
    return moved


def _bytes(values: Tensor) -> Tensor:
    """A lone element counts as contiguous whatever its stride, which ``view`` would refuse."""
    return values.contiguous().as_strided((values.numel(),), (1,)).view(torch.uint8)
