"""Each step's previous values, without a copy for each place in the window."""

import torch
from torch import Tensor

from llm_data.kernels.ragged import row_index


class Windows:
    """For each token of flat ``values`` [T, ...], the ``size`` values before it in its row, oldest first.

    Places before the start of a row hold ``fill``. The values are copied once, with a gap of ``size`` ahead
    of each row, and every window is a view of that copy. Gradients flow through to ``values``.
    """

    def __init__(self, values: Tensor, offsets: Tensor, size: int, fill: float = 0) -> None:
        if size < 1:
            raise ValueError(f"size must be at least 1; got {size}")
        self._offsets: list[int] = offsets.tolist()
        total, rows = values.shape[0], len(self._offsets) - 1
        if self._offsets[-1] != total:
            raise ValueError(f"offsets end at {self._offsets[-1]}, but there are {total} values")
        self._size = size
        self._starts = torch.arange(total, device=values.device) + size * row_index(offsets, total)
        spaced = values.new_full((total + size * max(rows, 1), *values.shape[1:]), fill)
        self._view = spaced.index_copy_(0, self._starts + size, values).unfold(0, size, 1).movedim(-1, 1)

    def __len__(self) -> int:
        return self._starts.shape[0]

    def __getitem__(self, tokens: int | slice | Tensor) -> Tensor:
        """[..., size, ...]: a copy of the windows of just these tokens, by flat index or by mask."""
        return self._view[self._starts[tokens]]

    def row(self, index: int) -> Tensor:
        """[length, size, ...]: the windows of one row, as a view. They overlap, so do not write to it."""
        index = range(len(self._offsets) - 1)[index]
        gap = index * self._size
        return self._view[self._offsets[index] + gap : self._offsets[index + 1] + gap]
