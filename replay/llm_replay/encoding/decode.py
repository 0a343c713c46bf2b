"""Records to tensors, on the CPU."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from llm_data.kernels.arrays import Ints
from llm_replay.encoding.constants import FURTHER, PER_ROW
from llm_replay.encoding.schema import COUNTED, TOKEN_FIELDS, Name, Schema, Tensors

_RUN_FIELDS = frozenset(TOKEN_FIELDS[1:])
_NONE_SHARED = np.zeros((0, 0), np.int64)


class Records(NamedTuple):
    """The records to read."""

    entries: NDArray[Any]
    places: Ints
    """Each one's place in ``entries``."""
    addresses: Ints

    def take(self, chosen: Any) -> "Records":
        return Records(self.entries, self.places[chosen], self.addresses[chosen])


class Source(NamedTuple):
    """Records of one schema, and the rows of a batch that they go to."""

    schema: Schema
    rows: Ints
    records: Records


def decode(
    schema: Schema,
    records: Records,
    names: Collection[Name] | None = None,
    sources: Sequence[Source] | None = None,
) -> Tensors:
    """New tensors for at least the named columns, or for all.

    ``sources`` stand in for the records where some have an older schema, or patches. A later one overwrites
    an earlier one, and a column that a row has from none of them is absent.
    """
    if schema.kind == "tensordict" and not sources:
        tensors, targets = _allocate(schema, names, [len(records.places)])
        _kernels().unpack_fixed(schema.plan, np.array(targets, np.int64), records.addresses)
        return tensors
    bounds = np.zeros((len(schema.numbers), len(records.places) + 1), np.int64)
    if schema.has_tokens:
        _kernels().fill_bounds(records.entries, records.places, bounds)
    else:
        bounds[PER_ROW] = np.arange(bounds.shape[1])
    if names is not None and not _RUN_FIELDS.isdisjoint(names):
        names = {*names, *_RUN_FIELDS}
    if sources or schema.lists:
        tensors = _merge(schema, sources or [Source(schema, bounds[PER_ROW, :-1], records)], names, bounds)
    else:  # The usual case, in the fewest steps.
        tensors, targets = _allocate(schema, names, bounds[:, -1].tolist())
        rows = bounds[PER_ROW, :-1]
        _run_kernels(schema, schema.plan, np.array(targets, np.int64), bounds, bounds, rows, records)
    if schema.has_tokens:
        for number, name in enumerate(COUNTED.values(), 1):
            tensors[name] = torch.from_numpy(bounds[number])
    for further in schema.lists:
        if further.parent == schema.root:
            tensors[further.offsets] = torch.from_numpy(bounds[schema.numbers[further.name]])
        elif further.offsets in tensors:
            offsets = np.zeros(len(tensors[further.offsets]) + 1, np.int64)
            tensors[further.offsets].numpy().cumsum(out=offsets[1:])
            tensors[further.offsets] = torch.from_numpy(offsets)
    return tensors


def addresses_of(tensors: Tensors, names: Iterable[Name]) -> Ints:
    """Where each tensor's data is, or 0 for one that is missing."""
    return np.array([tensors[name].data_ptr() if name in tensors else 0 for name in names], np.int64)


def _allocate(schema: Schema, names: Collection[Name] | None, counts: list[int]) -> tuple[Tensors, list[int]]:
    """The named outputs for these counts of each axis, and the address of every output or 0."""
    tensors: Tensors = {}
    addresses = []
    for name, axis, numpy_type, dtype, shape in schema.outputs:
        if names is not None and name not in names:
            addresses.append(0)
            continue
        if numpy_type is None:
            values = torch.empty((counts[axis], *shape), dtype=dtype, device="cpu")
        else:  # NumPy allocates faster, and asks for huge pages.
            values = torch.from_numpy(np.empty((counts[axis], *shape) if shape else counts[axis], numpy_type))
        tensors[name] = values
        addresses.append(values.data_ptr())
    return tensors, addresses


def _merge(
    schema: Schema, sources: Sequence[Source], names: Collection[Name] | None, bounds: Ints
) -> Tensors:
    """Decode each source in turn. This also completes ``bounds``, with the offsets of the further axes."""
    own = [_count_lists(schema, source, bounds) for source in sources] if schema.lists else None
    if own:
        bounds[FURTHER:] = bounds[FURTHER:].cumsum(1)
    tensors, _ = _allocate(schema, names, bounds[:, -1].tolist())
    _fill_lacking(schema, sources, tensors)
    for at, source in enumerate(sources):
        starts = (
            bounds if source.schema is schema else bounds[[schema.numbers[a] for a in source.schema.numbers]]
        )
        _unpack(source, tensors, starts, own[at] if own else starts)
    return tensors


def _count_lists(schema: Schema, source: Source, bounds: Ints) -> Ints:
    """Note in ``bounds`` each row's items on the source's further axes. Returns the source's offsets."""
    own = np.zeros((len(source.schema.numbers), bounds.shape[1]), np.int64)
    own[:FURTHER] = bounds[:FURTHER]
    if lists := source.schema.lists:
        counts = np.zeros((len(lists), bounds.shape[1] - 1), np.int32)
        tensors = {
            (axis.name, "count"): torch.from_numpy(row) for axis, row in zip(lists, counts, strict=True)
        }
        _unpack(source, tensors, own, own, len(lists))
        own[FURTHER:, 1:] = counts.cumsum(1)
        for axis, row in zip(lists, counts, strict=True):
            bounds[schema.numbers[axis.name], source.rows + 1] = row[source.rows]
    return own


def _fill_lacking(schema: Schema, sources: Sequence[Source], tensors: Tensors) -> None:
    older = [s.schema for s in sources if s.schema.kind == schema.kind and s.schema is not schema]
    for column in schema.stored if older else ():
        values = tensors.get(column.name)
        if values is not None and values.numel() and not all(column.name in other.names for other in older):
            bits = values.view(-1).view(torch.uint8).numpy().view(f"u{len(column.default)}")
            bits[:] = int.from_bytes(column.default, "little")


def _unpack(source: Source, tensors: Tensors, starts: Ints, own: Ints, columns: int | None = None) -> None:
    """Write the source's first ``columns`` columns, or all, to those of ``tensors`` that have their names."""
    schema = source.schema
    targets = addresses_of(tensors, [*schema.stored_names[:columns], *TOKEN_FIELDS * schema.has_tokens])
    _run_kernels(schema, schema.plan[:columns], targets, starts, own, source.rows, source.records)


def _run_kernels(
    schema: Schema, plan: Ints, targets: Ints, starts: Ints, own: Ints, rows: Ints, records: Records
) -> None:
    shared = np.zeros((len(plan), len(rows)), np.int64) if schema.has_shared else _NONE_SHARED
    _kernels().unpack(plan, schema.flag_bytes, targets, starts, own, rows, *records, shared)
    if schema.has_shared and np.count_nonzero(shared):
        _kernels().expand(plan, targets, starts, rows, *records, shared)


@functools.cache
def _kernels() -> Any:
    """They load numba, so they are imported on first use. An import in each draw would cost more."""
    from llm_replay.encoding import unpack

    return unpack
