"""Records to columns, all in one call. A target address of 0 skips that column."""

from typing import Any

from numpy import int8, int32, int64, uint8, uint16, uint32, uint64
from numpy.typing import NDArray

from llm_data.kernels.arrays import Ints
from llm_data.kernels.jit import kernel
from llm_replay.encoding import constants
from llm_replay.encoding.constants import HEADER_SIZE, NAN_BITS, RUN_FLAG_BITS, RUN_LOG_PROBS, RUN_MASK
from llm_replay.encoding.memory import copy, fill, helper, load, prefetch, store

_SHARED_SIZE = constants.SHARED.itemsize
_WARM_BYTES = 4096
"""Past this much of a span, the processor's own prefetcher has caught on. Less slows rows of a few KiB."""


@kernel
def fill_bounds(entries: NDArray[Any], places: Ints, bounds: Ints) -> None:
    """Set [axes, B + 1] zeros to the offsets, on the axes that entries count, of the rows at ``places``."""
    tokens = turns = info = 0
    for row in range(len(places)):
        entry = entries[places[row]]
        tokens, turns, info = tokens + entry.tokens, turns + entry.turns, info + entry.info
        bounds[constants.PER_ROW, row + 1], bounds[constants.PER_TOKEN, row + 1] = row + 1, tokens
        bounds[constants.PER_TURN, row + 1], bounds[constants.PER_INFO_BYTE, row + 1] = turns, info


@helper
def _read_ids(record: int, ids: int) -> None:
    width, table = load(uint8, record, constants.WIDTH), record + HEADER_SIZE
    for piece in range(load(uint32, record, constants.PIECES)):
        source, count = record - load(uint32, table, 2 * piece), load(uint32, table, 2 * piece + 1)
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
        ids += 8 * count


@helper
def _read_runs(record: int, masks: int, log_probs: int, versions: int, token: int) -> int:
    """Write the mask, log-probs and versions from ``token`` on. Returns where the other columns begin."""
    runs = record + HEADER_SIZE + 8 * load(uint32, record, constants.PIECES)
    values: int = runs + 8 * load(uint32, record, constants.RUNS)
    for run in range(load(uint32, record, constants.RUNS)):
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
def _fill_default(target: int, size: int, element: int, default: int) -> None:
    """Fill ``size`` bytes with elements of ``element`` bytes."""
    if element == 4:
        fill(uint32, target, size >> 2, default)
    elif element == 8:
        fill(int64, target, size >> 3, default)
    elif element == 2:
        fill(uint16, target, size >> 1, default)
    else:
        fill(uint8, target, size, default)


@helper
def _copy(target: int, source: int, size: int) -> None:
    if size == 4:  # Most columns are one number, for which a call to memcpy costs the most.
        copy(target, source, 4)
    elif size == 8:
        copy(target, source, 8)
    else:
        copy(target, source, size)


@helper
def _is_set(bit: int, header: int, in_header: int, rest: int) -> bool:
    """A record's first ``in_header`` flags are the number ``header``, and the others lie at ``rest``."""
    if bit < in_header:
        return bit >= 0 and (header >> bit) & 1 != 0
    return bool((load(uint8, rest, (bit - in_header) >> 3) >> (bit & 7)) & 1)


@helper
def _warm(address: int, size: int) -> None:
    stop = address + (size if size < _WARM_BYTES else _WARM_BYTES)
    while address < stop:
        prefetch(address)
        address += 64


@kernel
def unpack(
    plan: Ints,
    flag_bytes: int,
    targets: Ints,
    starts: Ints,
    own: Ints,
    rows: Ints,
    entries: NDArray[Any],
    places: Ints,
    records: Ints,
    shared: Ints,
) -> None:
    """Decode the ``records``, whose entries are ``entries[places]``, into the places ``rows`` of a batch.

    ``starts`` are the batch's offsets, and ``own`` those by these records' counts. They differ if a patch has
    replaced a list, which is then skipped. A shared column is left for ``expand``: ``shared[column, i]`` is
    set to the address of what the i-th record says of it.

    Sampled rows are far apart, so most of the time would go in waiting for memory. While one row is decoded,
    the next ones are on their way.
    """
    has_tokens = len(targets) > len(plan)
    in_header = 8 * constants.HEADER_FLAG_BYTES if has_tokens else 0
    for row in range(len(places)):
        if row + 2 < len(places):
            record, size = records[row + 2], entries[places[row + 2]].size
            _warm(record, size)
            prefetch(record + size - 1)
        if row + 1 < len(places) and has_tokens:
            record = records[row + 1]
            table, width = record + HEADER_SIZE, load(uint8, record, constants.WIDTH)
            for piece in range(load(uint32, record, constants.PIECES)):
                _warm(record - load(uint32, table, 2 * piece), load(uint32, table, 2 * piece + 1) * width)
        cursor, header, at = records[row], 0, uint64(rows[row])
        if has_tokens:
            header, token = load(uint32, cursor, constants.FLAGS), starts[constants.PER_TOKEN, at]
            if targets[-4]:
                _read_ids(cursor, targets[-4] + 8 * token)
            cursor = _read_runs(cursor, targets[-3], targets[-2], targets[-1], token)
        rest, cursor, after = cursor, cursor + flag_bytes - (in_header >> 3), at + uint64(1)
        for column in range(len(plan)):
            axis, item = uint64(plan[column, constants.AXIS]), plan[column, constants.ITEM_SIZE]
            target, start = targets[column], starts[axis, at]
            size = (starts[axis, after] - start) * item
            if axis >= constants.FURTHER:
                held = (own[axis, after] - own[axis, at]) * item
                target, size = target if held == size else 0, held
            if _is_set(plan[column, constants.OMITTED_BIT], header, in_header, rest):
                if target:
                    element, default = plan[column, constants.ELEMENT_SIZE], plan[column, constants.DEFAULT]
                    _fill_default(target + start * item, size, element, default)
            elif len(shared) and _is_set(plan[column, constants.SHARED_BIT], header, in_header, rest):
                shared[column, row] = cursor if target else 0
                cursor += _SHARED_SIZE
            else:
                if target:
                    _copy(target + start * item, cursor, size)
                cursor += size


@kernel
def unpack_fixed(plan: Ints, targets: Ints, records: Ints) -> None:
    """As ``unpack``, for a TensorDict's records, which are their columns end to end. It saves 10%."""
    record_size = 0
    for column in range(len(plan)):
        record_size += plan[column, constants.ITEM_SIZE]
    for row in range(len(records)):
        if row + 2 < len(records):
            _warm(records[row + 2], record_size)
            prefetch(records[row + 2] + record_size - 1)
        cursor = records[row]
        for column in range(len(plan)):
            size = plan[column, constants.ITEM_SIZE]
            if targets[column]:
                _copy(targets[column] + row * size, cursor, size)
            cursor += size


@kernel
def expand(
    plan: Ints,
    targets: Ints,
    starts: Ints,
    rows: Ints,
    entries: NDArray[Any],
    places: Ints,
    records: Ints,
    shared: Ints,
) -> None:
    """Write the spans of the shared columns that ``unpack`` left, with its arguments."""
    for column in range(len(plan)):
        axis, item = plan[column, constants.AXIS], plan[column, constants.ITEM_SIZE]
        element, default = plan[column, constants.ELEMENT_SIZE], plan[column, constants.DEFAULT]
        for row in range(len(records) if plan[column, constants.SHARED_BIT] >= 0 else 0):
            if shared[column, row]:
                target, end = (
                    targets[column] + starts[axis, rows[row]] * item,
                    records[row] + int64(entries[places[row]].size),
                )
                _write_spans(target, records[row], end, shared[column, row], (item, element, default))


@helper
def _write_spans(target: int, record: int, end: int, shared: int, column: tuple[int, int, int]) -> None:
    item, element, default = column
    first, width, base = load(uint32, shared, 0), load(uint8, shared, 8), load(int8, shared, 9)
    table = end - 4 - 8 * load(uint32, end - 4, 0)
    for span in range(first, first + load(uint32, shared, 1)):
        back, size = load(uint32, table, 2 * span), load(uint32, table, 2 * span + 1)
        if not back:  # Its size counts absent items.
            _fill_default(target, size * item, element, default)
            target += size * item
            continue
        source, count = record - back, size // width
        if width == element:
            copy(target, source, size)
        elif element == 2:
            for i in range(count):
                store(uint16, target, i, load(uint8, source, i) + base)
        else:
            kept = (1 << 8 * width) - 1  # A record follows, so four bytes are always there to read.
            for i in range(count):
                value = (load(uint32, source + width * i, 0) & kept) + base
                if element == 4:
                    store(uint32, target, i, value)
                else:
                    store(int64, target, i, value)
        target += count * element
