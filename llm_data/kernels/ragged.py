"""Operations on flat values and offsets, on any device, with no host sync per row."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm_data.kernels.jit import kernel


def offsets_of(lengths: Tensor) -> Tensor:
    """[B] lengths to [B + 1] int64 offsets that start at 0."""
    offsets = lengths.new_zeros(len(lengths) + 1, dtype=torch.int64)
    torch.cumsum(lengths, 0, dtype=torch.int64, out=offsets[1:])
    return offsets


def longest(lengths: Tensor) -> int:
    return int(lengths.max()) if len(lengths) else 0


def row_index(offsets: Tensor, total: int) -> Tensor:
    """[total]: the row that each value belongs to."""
    if offsets.is_cpu and not torch.compiler.is_compiling():  # NumPy's repeat is several times as fast
        return torch.from_numpy(np.repeat(np.arange(len(offsets) - 1), np.diff(offsets.numpy())))
    return torch.repeat_interleave(offsets.diff(), output_size=total)


def positions(offsets: Tensor, total: int) -> Tensor:
    """[total]: each value's place in its row."""
    return torch.arange(total, device=offsets.device) - offsets[row_index(offsets, total)]


def gather_spans(values: Tensor, starts: Tensor, lengths: Tensor, total: int | None = None) -> Tensor:
    """Join ``values[start : start + length]`` for each span. The spans must lie within ``values``.

    ``total`` is the sum of the lengths. Passing it saves a GPU a host sync.
    """
    total = int(lengths.sum()) if total is None else total
    if not values.is_cpu or values.requires_grad or not values.is_contiguous() or not values.numel():
        offsets = offsets_of(lengths)
        shift = (starts - offsets[:-1])[row_index(offsets, total)]
        return values.index_select(0, torch.arange(total, device=values.device) + shift)
    out = torch.empty((total, *values.shape[1:]), dtype=values.dtype, device="cpu")
    if total:
        width = values.nbytes // len(values)
        _copy_spans(_raw(values), starts.long().numpy(), lengths.long().numpy(), width, _raw(out))
    return out


def _raw(values: Tensor) -> NDArray[np.uint8]:
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy()


@kernel
def _copy_spans(
    source: NDArray[np.uint8],
    starts: NDArray[np.int64],
    lengths: NDArray[np.int64],
    width: int,
    out: NDArray[np.uint8],
) -> None:
    at = 0
    for span in range(len(starts)):
        start, size = starts[span] * width, lengths[span] * width
        read, write = source[start : start + size], out[at : at + size]
        for i in range(min(len(read), len(write))):
            write[i] = read[i]
        at += size
