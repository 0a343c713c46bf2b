"""Tensors to a chunk."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from llm_data.kernels.arrays import Array, Ints
from llm_data.kernels.trie import build_trie
from llm_data.record.table import COLUMNS
from llm_replay.encoding import constants
from llm_replay.encoding.batches import check_limit
from llm_replay.encoding.constants import ENTRY, FURTHER, PER_ROW, PER_TOKEN, SHARED
from llm_replay.encoding.decode import Records, addresses_of
from llm_replay.encoding.schema import COUNTED, Schema, Tensors
from llm_replay.encoding.sharing import Pool, share

_NO_HEADERS = np.zeros(0, np.int64)


class Chunk(NamedTuple):
    data: NDArray[np.uint8]
    entries: NDArray[Any]
    newest: int = -1
    """The newest policy version among its tokens."""

    @property
    def records(self) -> Records:
        addresses = self.entries["offset"] + self.data.ctypes.data
        return Records(self.entries, np.arange(len(addresses)), addresses)


def bounds_of(schema: Schema, tensors: Tensors, rows: int) -> Ints:
    """The rows' offsets along each axis. The kernels trust these, so they are checked here."""
    bounds = np.zeros((len(schema.numbers), rows + 1), np.int64)
    bounds[PER_ROW] = np.arange(rows + 1)
    if schema.kind != "tensordict":
        lists = [(axis, schema.root, name) for axis, name in COUNTED.items()]
        for axis, parent, name in lists + [axis[:3] for axis in schema.lists]:
            if name in tensors:
                offsets, above = tensors[name].numpy(), bounds[schema.numbers[parent]]
                count = int(above[-1]) + 1
                if offsets.shape != (count,) or offsets[0] != 0 or (offsets[1:] < offsets[:-1]).any():
                    raise ValueError(f"{name} must hold {count} values that start at 0 and never fall")
                bounds[schema.numbers[axis]] = offsets if parent == schema.root else offsets[above]
    totals = bounds[:, -1].tolist()
    for key, number, _, _, _ in schema.outputs[schema.length_columns :]:
        if key in tensors and (not (shape := tensors[key].shape) or shape[0] != totals[number]):
            raise ValueError(f"{key!r} has shape {list(shape)}, not {totals[number]} items")
    return bounds


def encode(schema: Schema, tensors: Tensors, bounds: Ints, refuse: Callable[[], None] | None = None) -> Chunk:
    """Encode the rows at ``bounds``, which may lack the columns that have a default.

    ``refuse`` is called if a token field breaks the record's rules. The entries say nothing of groups yet.
    """
    from llm_replay.encoding import pack

    rows = bounds.shape[1] - 1
    entries, facts = np.zeros(rows, ENTRY), np.zeros((rows, len(pack.FACTS)), np.int64)
    if not rows:
        return Chunk(np.zeros(0, np.uint8), entries)
    if schema.kind == "tensordict":
        return _encode_fixed(schema, tensors, bounds, entries)
    counts = bounds[:, 1:] - bounds[:, :-1]
    entries["tokens"], entries["turns"], entries["info"] = counts[PER_TOKEN:FURTHER]
    columns = _PlainColumns(schema, tensors, bounds, counts)
    id_bytes = 0
    if schema.has_tokens:
        ids = tensors["tokens.ids"].numpy()
        trie, width = build_trie(ids, bounds[PER_TOKEN]), _id_width(ids)
        mask, log_probs, versions = (tensors[column.name].data_ptr() for column in schema.token_fields[1:])
        fields, id_bytes = (mask, log_probs, versions), trie.size * width
        limits = float(COLUMNS["tokens.version"].low), float(COLUMNS["tokens.log_probs"].high)
        pack.measure_tokens(fields, trie.offsets, trie.leaf, trie.parent, limits, facts)
        if refuse and (width == 8 or facts[:, pack.INVALID].any()):
            refuse()
    pack.measure_columns(columns.plan, columns.sources, bounds, columns.flags, facts)
    sizes = facts[:, pack.SIZE] + columns.extra_bytes
    ends = sizes.cumsum() + (id_bytes + sum(len(pool.data) for pool in columns.pools))
    check_limit(ends[-1], constants.MAX_UINT32, "encoded bytes in one write of Trajectories")
    data, starts = np.empty(ends[-1], np.uint8), ends - sizes
    address = data.ctypes.data
    entries["offset"], entries["size"] = starts, sizes
    cursors, headers, newest = starts + address, _NO_HEADERS, -1
    if schema.has_tokens:
        headers, nodes = cursors.copy(), (trie.leaf, trie.bounds, trie.parent)
        pack.pack_ids(tensors["tokens.ids"].data_ptr(), trie.bounds, trie.source, width, address)
        pack.pack_tokens(fields, trie.offsets, nodes, facts, (address, width), cursors)
        entries["version"], newest = facts[:, pack.OLDEST], int(facts[:, pack.NEWEST].max())
        entries["flags"] = constants.HAS_POLICY_TOKENS * (facts[:, pack.POLICY_TOKENS] > 0)
    pack.pack_columns(columns.plan, columns.sources, bounds, columns.flags, headers, cursors)
    if columns.pools:
        columns.write_pools(data, id_bytes, entries)
    return Chunk(data, entries, newest)


def _encode_fixed(schema: Schema, tensors: Tensors, bounds: Ints, entries: NDArray[Any]) -> Chunk:
    from llm_replay.encoding import pack

    rows, size = len(entries), sum(column.size for column in schema.columns)
    check_limit(size, constants.MAX_UINT32, "bytes in a row")
    sources = np.array([tensors[column.name].data_ptr() for column in schema.columns], np.int64)
    data, offsets, flags = (
        np.empty(rows * size, np.uint8),
        bounds[PER_ROW, :-1] * size,
        np.empty((rows, 0), "u1"),
    )
    pack.pack_columns(schema.plan, sources, bounds, flags, _NO_HEADERS, offsets + data.ctypes.data)
    entries["offset"], entries["size"], entries["version"] = offsets, size, -1
    return Chunk(data, entries)


class _PlainColumns:
    """What the kernels copy into each record. A column that has a pool gives way to a ``SHARED`` a row."""

    def __init__(self, schema: Schema, tensors: Tensors, bounds: Ints, counts: Ints) -> None:
        rows = counts.shape[1]
        self._tensors = tensors | _list_sizes(schema, tensors, counts) if schema.lists else tensors
        self.plan, self.flags = schema.plan, np.zeros((rows, schema.flag_bytes), np.uint8)
        self.sources = addresses_of(self._tensors, schema.stored_names)
        self.extra_bytes: Any = schema.flag_bytes - constants.HEADER_FLAG_BYTES * schema.has_tokens
        self.pools: list[Pool] = []
        if schema.has_shared:
            self._share(schema, bounds)

    def _share(self, schema: Schema, bounds: Ints) -> None:
        self.plan, self._spans = schema.plan.copy(), np.zeros(len(self.flags), np.int64)
        self._stand_ins: list[Array] = []
        for at, column in enumerate(schema.stored):
            line, values = self.plan[at], self._tensors.get(column.name) if column.shared else None
            if values is None or (pool := share(column, values, bounds[line[constants.AXIS]])) is None:
                continue
            spans = np.bincount(pool.spans[:, 0], minlength=len(self.flags))
            stand_in = np.zeros(len(self.flags), SHARED)
            stand_in["first"], stand_in["spans"] = self._spans, spans
            stand_in["width"], stand_in["base"] = pool.width, pool.base
            stand_in[spans == 0] = 0  # This is now the default, so a row with no span leaves the column out.
            line[: constants.OMITTED_BIT] = PER_ROW, SHARED.itemsize, 1, 0
            self.flags[:, line[constants.SHARED_BIT] >> 3] |= 1 << int(line[constants.SHARED_BIT] & 7)
            self.sources[at], self._spans = stand_in.ctypes.data, self._spans + spans
            self._stand_ins.append(stand_in)
            self.pools.append(pool)
        if self.pools:
            self.extra_bytes += 8 * self._spans + 4

    def write_pools(self, data: Array, at: int, entries: NDArray[Any]) -> None:
        """Write the pools from ``at`` on, and end each record with its spans and their number."""
        from llm_replay.encoding.pack import pack_spans

        records = entries["offset"] + data.ctypes.data
        for pool, stand_in in zip(self.pools, self._stand_ins, strict=True):
            data[at : at + len(pool.data)] = pool.data
            table = records + entries["size"], self._spans, stand_in["first"].astype(np.int64)
            pack_spans(pool.spans, data.ctypes.data + at, records, table)
            at += len(pool.data)
        entries["flags"] |= constants.HAS_SPANS


def _list_sizes(schema: Schema, tensors: Tensors, counts: Ints) -> Tensors:
    """The columns that stand for the further axes' offsets."""
    sizes: Tensors = {}
    for axis in schema.lists:
        count = counts[schema.numbers[axis.name]]
        check_limit(count.max(), constants.MAX_INT32, f"{axis.name} in one row or file")
        sizes[axis.name, "count"] = torch.from_numpy(count.astype(np.int32))
        if axis.offsets in tensors:
            sizes[axis.offsets] = tensors[axis.offsets].diff().int()
    return sizes


def _id_width(ids: Ints) -> int:
    """The bytes that each id of this write takes. A negative id counts as huge."""
    bits = int(np.bitwise_or.reduce(ids.view(np.uint64))).bit_length()
    return 2 if bits <= 16 else 3 if bits <= 24 else 4 if bits <= 32 else 8
