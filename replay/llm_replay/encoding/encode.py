"""A batch to a chunk."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_data.kernels.trie import build_trie
from llm_replay.encoding import layout
from llm_replay.encoding.layout import ENTRY, PER_INFO_BYTE, PER_ROW, PER_TOKEN, PER_TURN
from llm_replay.encoding.schema import BOUNDS, Schema, Tensors

Ints = NDArray[np.int64]


class Chunk(NamedTuple):
    data: NDArray[np.uint8]
    entries: NDArray[Any]
    newest: int
    """The newest policy version among its tokens."""


def encode(schema: Schema, tensors: Tensors, rows: int) -> Chunk:
    """Encode ``rows`` rows that match ``schema``. The entries say nothing of groups yet."""
    bounds = checked_bounds(schema, tensors, rows)
    sources = np.array([tensors[column.name].data_ptr() for column in schema.columns], np.int64)
    if schema.has_tokens:
        return _encode_trajectories(schema, sources, bounds, tensors["tokens.ids"].numpy())
    from llm_replay.kernels.pack import pack_fixed

    size = sum(column.size for column in schema.columns)
    _check_limit(size, layout.MAX_UINT32, "bytes in a row")
    data, entries = np.empty(rows * size, np.uint8), np.zeros(rows, ENTRY)
    pack_fixed(schema.plan, sources, rows, data)
    entries["offset"], entries["size"], entries["version"] = bounds[PER_ROW, :-1] * size, size, -1
    return Chunk(data, entries, -1)


def _encode_trajectories(schema: Schema, sources: Ints, bounds: Ints, ids: Ints) -> Chunk:
    from llm_replay.kernels import pack

    counts = np.diff(bounds)
    _check_limit(counts[PER_TOKEN].max(), layout.MAX_ROW_TOKENS, "tokens in a row")
    trie = build_trie(ids, bounds[PER_TOKEN])
    nodes = (trie.leaf, trie.bounds, trie.parent, trie.source)
    table = pack.measure(schema.plan, sources, bounds, nodes)
    width, sizes = _id_width(ids), table[:, pack.SIZE]
    ends = trie.size * width + np.cumsum(sizes)
    _check_limit(ends[-1], layout.MAX_UINT32, "encoded bytes in one write of Trajectories")
    data, entries = np.empty(ends[-1], np.uint8), np.zeros(len(sizes), ENTRY)
    pack.pack(schema.plan, sources, bounds, nodes, table, width, data)
    entries["offset"], entries["size"], entries["version"] = ends - sizes, sizes, table[:, pack.OLDEST]
    entries["tokens"], entries["turns"], entries["info"] = counts[[PER_TOKEN, PER_TURN, PER_INFO_BYTE]]
    entries["flags"] = layout.HAS_POLICY_TOKENS * (table[:, pack.POLICY_TOKENS] > 0)
    return Chunk(data, entries, int(table[:, pack.NEWEST].max()))


def checked_bounds(schema: Schema, tensors: Tensors, rows: int) -> Ints:
    """The rows' offsets along each axis. The kernels trust these, so they are checked here."""
    bounds = np.zeros((4, rows + 1), np.int64)
    bounds[PER_ROW] = np.arange(rows + 1)
    for name, axis in BOUNDS.items() if schema.has_tokens else ():
        offsets = tensors[name].numpy()
        if offsets.shape != (rows + 1,) or offsets[0] != 0 or (offsets[1:] < offsets[:-1]).any():
            raise ValueError(f"{name} must hold {rows + 1} values that start at 0 and never fall")
        bounds[axis] = offsets
    totals = bounds[:, -1].tolist()
    for column in schema.columns:
        if tensors[column.name].shape[0] != totals[column.axis]:
            raise ValueError(
                f"{column.name!r} has {len(tensors[column.name])} items, not {totals[column.axis]}"
            )
    return bounds


def _id_width(ids: Ints) -> int:
    """The bytes that each id of this write takes. A negative id counts as huge."""
    bits = int(np.bitwise_or.reduce(ids.view(np.uint64))).bit_length()
    return next(width for width in (2, 3, 4, 8) if bits <= 8 * width)


def _check_limit(value: int, limit: int, what: str) -> None:
    if value > limit:
        raise ValueError(f"A storage takes at most {limit:,} {what}, and this batch has {value:,}")
