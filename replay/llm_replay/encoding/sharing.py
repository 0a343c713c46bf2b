"""A token column with each shared prefix once, no absent items, and integers in as few bytes as hold them.

What is left of the column is its *pool*. A row is a list of *spans*: items of the pool, or absent ones.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm_data.kernels.arrays import Array, Ints
from llm_data.kernels.trie import build_trie
from llm_replay.encoding.constants import SHARED
from llm_replay.encoding.schema import Column

_NARROWED = (torch.int16, torch.int32, torch.int64)
_SPAN_BYTES = 8
_ROW_BYTES = SHARED.itemsize + 4


class Pool(NamedTuple):
    data: NDArray[np.uint8]
    width: int
    """The bytes in an element."""
    base: int
    """What was taken from each element."""
    spans: Ints
    """A line a span: its row, its start in ``data`` and its bytes, or else -1 and its absent items.

    A row's spans are in order, and a row that is wholly absent has none.
    """


def share(column: Column, values: Tensor, offsets: Ints) -> Pool | None:
    """The pool of a column whose rows lie at ``offsets``, or None if that would save nothing."""
    from llm_replay.encoding.pack import cut_spans

    if not values.numel():
        return None
    raw, size = values.view(-1).view(torch.uint8).numpy(), column.size
    word = min(column.dtype.itemsize, 8)
    trie = build_trie(raw.view(f"i{word}"), offsets * (size // word))
    common = trie.shared // (size // word) * (trie.shared > 2 * _SPAN_BYTES // word)
    absent = absent_items(column, values)
    if not (column.dtype in _NARROWED or np.count_nonzero(common) or absent.any()):
        return None
    spans = np.empty((len(raw) // _SPAN_BYTES + 1, 3), np.int64)  # With more, the plain column is smaller.
    pool = np.empty(len(raw), np.uint8)
    count, pooled = cut_spans(
        (trie.order, common, offsets), absent, (raw.ctypes.data, size, pool.ctypes.data), spans
    )
    if count < 0:
        return None
    spans, (data, width, base) = spans[:count], _narrow(column, pool[: pooled * size])
    is_pooled, present = spans[:, 1] >= 0, np.zeros(len(offsets) - 1, np.bool_)
    present[spans[is_pooled, 0]] = True
    spans[is_pooled, 1:] *= size // column.dtype.itemsize * width
    spans, lengths = spans[present[spans[:, 0]]], (offsets[1:] - offsets[:-1])[present]
    if len(data) + _SPAN_BYTES * len(spans) + _ROW_BYTES * len(lengths) >= lengths.sum() * size:
        return None
    return Pool(data, width, base, spans)


def absent_items(column: Column, values: Tensor) -> NDArray[np.bool_]:
    """Whether every element of each item has the bits of the column's default."""
    if not column.default or not values.numel():
        return np.zeros(len(values), np.bool_)
    bits = values.view(-1).view(torch.uint8).numpy().view(f"u{len(column.default)}").reshape(len(values), -1)
    default = int.from_bytes(column.default, "little")
    absent: NDArray[np.bool_] = bits[:, 0] == default
    if bits.shape[1] > 1:
        absent[absent] = (bits[absent] == default).all(1)
    return absent


def _narrow(column: Column, data: Array) -> tuple[Array, int, int]:
    size = column.dtype.itemsize
    if column.dtype not in _NARROWED or not len(data):
        return data, size, 0
    values = data.view(f"i{size}")
    base = min(int(values.min()), 0)
    width = max(-(-(int(values.max()) - base).bit_length() // 8), 1)
    if base < -128 or width >= size or width > 4:
        return data, size, 0
    narrow = (values - base if base else values).astype(f"u{width if width < 3 else 4}").view(np.uint8)
    return narrow.reshape(-1, 4)[:, :3].ravel() if width == 3 else narrow, width, base
