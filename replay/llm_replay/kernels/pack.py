"""Columns to records. A ``plan`` and ``sources`` describe the columns, as ``Schema.plan`` explains."""

from typing import Any

import numpy as np
from numpy import int32, int64, uint8, uint16, uint32
from numpy.typing import NDArray

from llm_data.kernels.jit import kernel
from llm_replay.encoding import layout
from llm_replay.encoding.layout import (
    HEADER_SIZE,
    NAN_BITS,
    PER_TOKEN,
    RUN_FLAG_BITS,
    RUN_LOG_PROBS,
    RUN_MASK,
)
from llm_replay.kernels.memory import address_of, copy, helper, load, store

Ints = NDArray[np.int64]
Nodes = tuple[Ints, Ints, Ints, Ints]
"""A trie's leaf, bounds, parent and source."""

# The columns of the table that ``measure`` makes for ``pack``.
SIZE, OMITTED, PIECES, RUNS, OLDEST, NEWEST, POLICY_TOKENS = range(7)


@helper
def _run_at(sources: Ints, start: int, end: int) -> tuple[int, int, int]:
    """The stop, flags and version of the run of like tokens that begins at ``start``."""
    masks, log_probs, versions = sources[-3], sources[-2], sources[-1]
    mask, version = load(uint8, masks, start), load(int32, versions, start)
    implied = NAN_BITS if mask else 0
    stored = load(uint32, log_probs, start) != implied
    stop = start + 1
    while (
        stop < end
        and load(uint8, masks, stop) == mask
        and load(int32, versions, stop) == version
        and (load(uint32, log_probs, stop) != implied) == stored
    ):
        stop += 1
    return stop, RUN_MASK * (mask != 0) + RUN_LOG_PROBS * stored, version


@helper
def _piece_ending(nodes: Nodes, node: int) -> tuple[int, int, int]:
    """The unbroken slots that end with ``node``: their start and stop, and the node before them."""
    _, bounds, parent, _ = nodes
    stop = bounds[node + 1]
    while node > 0 and parent[node] == node - 1:
        node -= 1
    return bounds[node], stop, parent[node]


@helper
def _holds_only(address: int, count: int, size: int, value: int) -> bool:
    for byte in range(size):
        for item in range(count):
            if load(uint8, address, item * size + byte) != (value >> 8 * byte) & 255:
                return False
    return True


@helper
def _measure_tokens(sources: Ints, start: int, end: int, nodes: Nodes, node: int, facts: Ints) -> None:
    while node >= 0:
        node = _piece_ending(nodes, node)[2]
        facts[PIECES] += 1
    facts[OLDEST] = facts[NEWEST] = -1
    while start < end:
        stop, flags, version = _run_at(sources, start, end)
        if flags & RUN_MASK:
            facts[OLDEST] = min(facts[OLDEST], version) if facts[POLICY_TOKENS] else version
            facts[NEWEST] = max(facts[NEWEST], version)
            facts[POLICY_TOKENS] += stop - start
        if flags & RUN_LOG_PROBS:
            facts[SIZE] += 4 * (stop - start)
        facts[RUNS] += 1
        start = stop
    facts[SIZE] += HEADER_SIZE + 8 * (facts[PIECES] + facts[RUNS])


@kernel
def measure(plan: Ints, sources: Ints, bounds: Ints, nodes: Nodes) -> Ints:
    """What each row of Trajectories will hold. ``bounds[axis]`` are the rows' offsets along that axis."""
    table = np.zeros((bounds.shape[1] - 1, 7), int64)
    for row in range(len(table)):
        facts = table[row]
        _measure_tokens(
            sources, bounds[PER_TOKEN, row], bounds[PER_TOKEN, row + 1], nodes, nodes[0][row], facts
        )
        for column in range(len(plan)):
            axis, size, bit, default = plan[column, 0], plan[column, 1], plan[column, 2], plan[column, 3]
            start, count = bounds[axis, row], bounds[axis, row + 1] - bounds[axis, row]
            if bit and _holds_only(sources[column] + start * size, count, size, default):
                facts[OMITTED] |= bit
            else:
                facts[SIZE] += count * size
    return table


@helper
def _narrow(target: int, ids: int, count: int, width: int) -> None:
    if width == 2:
        for i in range(count):
            store(uint16, target, i, load(int64, ids, i))
    elif width == 3:
        for i in range(count):
            store(uint16, target + 3 * i, 0, load(int64, ids, i))
            store(uint8, target + 3 * i, 2, load(int64, ids, i) >> 16)
    elif width == 4:
        for i in range(count):
            store(uint32, target, i, load(int64, ids, i))
    else:
        copy(target, ids, 8 * count)


@helper
def _write_pieces(record: int, pool: int, width: int, nodes: Nodes, node: int) -> None:
    for piece in range(load(uint32, record, layout.PIECES) - 1, -1, -1):
        start, stop, node = _piece_ending(nodes, node)
        store(uint32, record + HEADER_SIZE, 2 * piece, record - pool - start * width)
        store(uint32, record + HEADER_SIZE, 2 * piece + 1, stop - start)


@helper
def _write_runs(runs: int, values: int, sources: Ints, start: int, end: int) -> int:
    while start < end:
        stop, flags, version = _run_at(sources, start, end)
        store(uint32, runs, 0, (stop - start) << RUN_FLAG_BITS | flags)
        store(int32, runs, 1, version)
        if flags & RUN_LOG_PROBS:
            copy(values, sources[-2] + 4 * start, 4 * (stop - start))
            values += 4 * (stop - start)
        runs, start = runs + 8, stop
    return values


@kernel
def pack(
    plan: Ints, sources: Ints, bounds: Ints, nodes: Nodes, table: Ints, width: int, data: NDArray[Any]
) -> None:
    """Write the chunk of a batch of Trajectories into ``data``."""
    leaf, slots, _, origin = nodes
    pool = address_of(data)
    for node in range(len(origin)):
        _narrow(
            pool + slots[node] * width, sources[-4] + 8 * origin[node], slots[node + 1] - slots[node], width
        )
    cursor = pool + slots[-1] * width
    for row in range(len(table)):
        store(uint32, cursor, layout.OMITTED, table[row, OMITTED])
        store(uint32, cursor, layout.PIECES, table[row, PIECES])
        store(uint32, cursor, layout.RUNS, table[row, RUNS])
        store(uint8, cursor, layout.WIDTH, width)
        _write_pieces(cursor, pool, width, nodes, leaf[row])
        runs = cursor + HEADER_SIZE + 8 * table[row, PIECES]
        values = runs + 8 * table[row, RUNS]
        cursor = _write_runs(runs, values, sources, bounds[PER_TOKEN, row], bounds[PER_TOKEN, row + 1])
        for column in range(len(plan)):
            axis, size = plan[column, 0], plan[column, 1]
            if not table[row, OMITTED] & plan[column, 2]:
                length = (bounds[axis, row + 1] - bounds[axis, row]) * size
                copy(cursor, sources[column] + bounds[axis, row] * size, length)
                cursor += length


@kernel
def pack_fixed(plan: Ints, sources: Ints, rows: int, data: NDArray[Any]) -> None:
    """Write the chunk of a TensorDict into ``data``: each row's fields, end to end."""
    cursor = address_of(data)
    for row in range(rows):
        for column in range(len(plan)):
            size = plan[column, 1]
            copy(cursor, sources[column] + row * size, size)
            cursor += size
