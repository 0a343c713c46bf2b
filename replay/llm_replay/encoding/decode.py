"""Records to tensors, on the CPU."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm_replay.encoding.schema import BOUNDS, Column, Name, Schema, Tensors

Ints = NDArray[np.int64]

_NUMPY_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
}


class Records(NamedTuple):
    """The rows to read."""

    entries: NDArray[Any]
    places: Ints
    """Each row's place in ``entries``."""
    addresses: Ints


class Check(NamedTuple):
    """Asks for checksums to be checked."""

    first_key: int
    """The key of ``entries[0]``."""
    error: Callable[[int], Exception]
    """What to raise for a damaged row's key."""


def decode(
    schema: Schema, records: Records, names: Collection[Name] | None, check: Check | None = None
) -> Tensors:
    """New tensors for the named columns, or for all. Name all of ``TOKEN_FIELDS`` or none."""
    from llm_replay.kernels.unpack import bounds_of, unpack

    bounds = bounds_of(records.entries, records.places)
    counts = bounds[:, -1].tolist()
    tensors: Tensors = {}
    addresses = []
    for column in schema.columns:
        if names is None or column.name in names:
            values = tensors[column.name] = _empty(column, counts[column.axis])
            addresses.append(values.data_ptr())
        else:
            addresses.append(0)
    first_key = check.first_key if check else -1
    failed = unpack(schema.plan, np.array(addresses, np.int64), bounds, *records, first_key)
    if check and failed >= 0:
        raise check.error(first_key + int(records.places[failed]))
    if schema.has_tokens:
        for name, axis in BOUNDS.items():
            tensors[name] = torch.from_numpy(bounds[axis])
    return tensors


def _empty(column: Column, count: int) -> Tensor:
    """NumPy allocates faster than torch, and asks for huge pages."""
    dtype = _NUMPY_TYPES.get(column.dtype)
    if dtype is None:
        return torch.empty((count, *column.shape), dtype=column.dtype, device="cpu")
    return torch.from_numpy(np.empty((count, *column.shape), dtype))
