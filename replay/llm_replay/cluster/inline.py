"""Rows that travel within Ray's call to another node, and not through its object store.

A value over 100 KiB is put in the sender's object store, pulled into the receiver's, and only then read.
Smaller ones go within the call or its reply. So cutting a batch's data into small values saves two hops.
On one node the object store is shared memory, and is the quicker way.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from llm_replay.encoding.wire import Encoded

_SLICE_BYTES = 100_000
_MOST_SLICES = 80
"""Ray keeps at most 10 MiB within one call."""


def slices_for(size: int) -> int:
    """How many slices to cut data of this size into, or 0 to leave it whole."""
    count = -(-size // _SLICE_BYTES)
    return count if 1 < count <= _MOST_SLICES else 0


def cut(encoded: Encoded, count: int) -> tuple[Encoded, list[bytes]]:
    """The batch less its data, and that in ``count`` slices. If it needs more, it stays in the batch."""
    data = encoded.rows.data
    if len(data) > count * _SLICE_BYTES:
        return encoded, [b""] * count
    slices = [data[at * _SLICE_BYTES : (at + 1) * _SLICE_BYTES].tobytes() for at in range(count)]
    return replace(encoded, rows=encoded.rows._replace(data=np.empty(0, np.uint8))), slices


def joined(encoded: Encoded, slices: Sequence[bytes]) -> Encoded:
    """The inverse of ``cut``."""
    if not any(slices):
        return encoded
    return replace(
        encoded, rows=encoded.rows._replace(data=np.frombuffer(bytearray().join(slices), np.uint8))
    )
