"""Records to columns, all in one call. A target address of 0 skips that column."""

from typing import Any

import numpy as np
from numpy import int32, int64, uint8, uint16, uint32, uint64
from numpy.typing import NDArray

from llm_data.kernels.jit import kernel
from llm_replay.encoding import layout
from llm_replay.encoding.layout import HEADER_SIZE, NAN_BITS, RUN_FLAG_BITS, RUN_LOG_PROBS, RUN_MASK
from llm_replay.kernels.memory import copy, fill, helper, load, prefetch, store

Ints = NDArray[np.int64]

_WARM_BYTES = 4096
"""Past this much of a span, the processor's own prefetcher has caught on."""


@kernel
def bounds_of(entries: NDArray[Any], places: Ints) -> Ints:
    """[4, B + 1] The offsets, along each axis, of a batch of the rows at ``places``."""
    bounds = np.zeros((4, len(places) + 1), int64)
    for row, place in enumerate(places):
        entry = entries[place]
        bounds[layout.PER_ROW, row + 1] = row + 1
        bounds[layout.PER_TOKEN, row + 1] = bounds[layout.PER_TOKEN, row] + entry["tokens"]
        bounds[layout.PER_TURN, row + 1] = bounds[layout.PER_TURN, row] + entry["turns"]
        bounds[layout.PER_INFO_BYTE, row + 1] = bounds[layout.PER_INFO_BYTE, row] + entry["info"]
    return bounds


@helper
def _widen(ids: int, source: int, count: int, width: int) -> None:
    if width == 2:
        for i in range(count):
            store(int64, ids, i, load(uint16, source, i))
    elif width == 3:
        for i in range(count):  # A record follows the ids, so the fourth byte is always there to read.
            store(int64, ids, i, load(uint32, source + 3 * i, 0) & 0xFFFFFF)
    elif width == 4:
        for i in range(count):
            store(int64, ids, i, load(uint32, source, i))
    else:
        copy(ids, source, 8 * count)


@helper
def _read_ids(record: int, ids: int) -> None:
    width, table = load(uint8, record, layout.WIDTH), record + HEADER_SIZE
    for piece in range(load(uint32, record, layout.PIECES)):
        back, count = load(uint32, table, 2 * piece), load(uint32, table, 2 * piece + 1)
        _widen(ids, record - back, count, width)
        ids += 8 * count


@helper
def _read_runs(record: int, targets: Ints, token: int) -> int:
    """Write the mask, log-probs and versions from ``token`` on. Returns where the other columns begin."""
    masks, log_probs, versions = targets[-3], targets[-2], targets[-1]
    runs = record + HEADER_SIZE + 8 * load(uint32, record, layout.PIECES)
    values: int = runs + 8 * load(uint32, record, layout.RUNS)
    for run in range(load(uint32, record, layout.RUNS)):
        word = load(uint32, runs, 2 * run)
        count = word >> RUN_FLAG_BITS
        if masks:
            fill(uint8, masks + token, count, word & RUN_MASK)
            fill(int32, versions + 4 * token, count, load(int32, runs, 2 * run + 1))
            if word & RUN_LOG_PROBS:
                copy(log_probs + 4 * token, values, 4 * count)
            else:
                fill(uint32, log_probs + 4 * token, count, NAN_BITS if word & RUN_MASK else 0)
        if word & RUN_LOG_PROBS:
            values += 4 * count
        token += count
    return values


@helper
def _fill_default(target: int, count: int, size: int, value: int) -> None:
    if size == 4:
        fill(uint32, target, count, value)
    elif size == 8:
        fill(int64, target, count, value)
    else:
        fill(uint8, target, count, value)


@helper
def _move(target: int, source: int, size: int) -> None:
    """Most columns are one number, for which a call to memcpy costs more than the copy."""
    if size == 4:
        copy(target, source, 4)
    elif size == 8:
        copy(target, source, 8)
    else:
        copy(target, source, size)


@helper
def _read_record(plan: Ints, targets: Ints, bounds: Ints, row: int, cursor: int) -> None:
    omitted = 0
    if len(targets) > len(plan):
        omitted, token = load(uint32, cursor, layout.OMITTED), bounds[layout.PER_TOKEN, row]
        if targets[-4]:
            _read_ids(cursor, targets[-4] + 8 * token)
        cursor = _read_runs(cursor, targets, token)
    for column in range(len(plan)):
        axis, size = uint64(plan[column, 0]), plan[column, 1]
        start, count = bounds[axis, row], bounds[axis, row + 1] - bounds[axis, row]
        if omitted & plan[column, 2]:
            if targets[column]:
                _fill_default(targets[column] + start * size, count, size, plan[column, 3])
        else:
            if targets[column]:
                _move(targets[column] + start * size, cursor, count * size)
            cursor += count * size


@helper
def _warm(address: int, size: int) -> None:
    for line in range(0, min(size, _WARM_BYTES), 64):
        prefetch(address + line)


@kernel
def unpack(
    plan: Ints, targets: Ints, bounds: Ints, entries: NDArray[Any], places: Ints, records: Ints
) -> None:
    """Decode the records at the addresses ``records``, whose entries are ``entries[places]``.

    Sampled rows are far apart, so most of the time would go in waiting for memory. While one row is decoded,
    the next ones are on their way.
    """
    for row in range(len(places)):
        if row + 2 < len(places):
            size = entries[places[row + 2]]["size"]
            _warm(records[row + 2], size)
            prefetch(records[row + 2] + size - 1)
        if row + 1 < len(places) and len(targets) > len(plan):
            record = records[row + 1]
            for piece in range(load(uint32, record, layout.PIECES)):
                back, count = (
                    load(uint32, record + HEADER_SIZE, 2 * piece),
                    load(uint32, record + HEADER_SIZE, 2 * piece + 1),
                )
                _warm(record - back, count * load(uint8, record, layout.WIDTH))
        _read_record(plan, targets, bounds, row, records[row])
