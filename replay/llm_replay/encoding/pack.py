"""Columns to records. A ``plan`` and ``sources`` give each column's layout and address.

``bounds[axis]`` are the rows' offsets along that axis, and ``cursors`` the address at which each is written.
``flags`` has each row's bits, which say of a column that it is omitted or shared.
"""

from numpy import bool_, float32, int32, int64, uint8, uint16, uint32, uint64
from numpy.typing import NDArray

from llm_data.kernels.arrays import Ints
from llm_data.kernels.jit import kernel
from llm_replay.encoding import constants
from llm_replay.encoding.constants import HEADER_SIZE, NAN_BITS, RUN_FLAG_BITS, RUN_LOG_PROBS, RUN_MASK
from llm_replay.encoding.memory import copy, helper, load, store

Nodes = tuple[Ints, Ints, Ints]
"""A trie's leaf, bounds and parent."""
Fields = tuple[int, int, int]
"""The addresses of the mask, the log-probs and the versions."""

# What is measured of each row before it is packed: the columns of ``facts``.
SIZE, PIECES, RUNS, OLDEST, NEWEST, POLICY_TOKENS, INVALID = FACTS = range(7)
_BLOCK = 32
_ALL_SET = 0x0101010101010101
"""Eight true flags, read as one number."""


@helper
def _run_at(fields: Fields, start: int, end: int) -> tuple[int, int, int]:
    """The stop, flags and version of the run of like tokens that begins at ``start``."""
    masks, log_probs, versions = fields
    mask, version = load(uint8, masks, start), load(int32, versions, start)
    implied = NAN_BITS if mask else 0
    compared = 0xFFFFFFFF if mask else 0x7FFFFFFF  # Off the mask, -0.0 is absent as 0 is.
    stored = load(uint32, log_probs, start) & compared != implied
    stop = start + 1
    # A block has no branch, so it is compared by vector instructions. The run's end is then found singly.
    while stop + _BLOCK <= end:
        unlike = False
        for at in range(stop, stop + _BLOCK):
            unlike |= (load(uint8, masks, at) != mask) | (load(int32, versions, at) != version)
            unlike |= (uint32(load(uint32, log_probs, at) & compared) != uint32(implied)) != stored
        if unlike:
            break
        stop += _BLOCK
    while (
        stop < end
        and load(uint8, masks, stop) == mask
        and load(int32, versions, stop) == version
        and (load(uint32, log_probs, stop) & compared != implied) == stored
    ):
        stop += 1
    return stop, RUN_MASK * (mask != 0) + RUN_LOG_PROBS * stored, version


@helper
def _piece_start(parent: Ints, node: int) -> int:
    """The first node of the unbroken slots that end with ``node``."""
    while node > 0 and parent[node] == node - 1:
        node -= 1
    return node


@kernel
def measure_tokens(
    fields: Fields, offsets: Ints, leaf: Ints, parent: Ints, limits: tuple[float, float], facts: Ints
) -> None:
    """Set every fact. The size leaves out the plain columns.

    A row is invalid if it has a log-prob off the mask, or passes ``limits``: the lowest version and the
    highest log-prob. Its runs are in the cache here, so that costs next to nothing.
    """
    lowest, highest = limits[0], float32(limits[1])
    for row in range(len(leaf)):
        pieces = runs = stored = sampled = 0
        invalid = False
        node, start, oldest, newest = leaf[row], offsets[row], -1, -1
        while node >= 0:
            node, pieces = parent[_piece_start(parent, node)], pieces + 1
        while start < offsets[row + 1]:
            stop, flags, version = _run_at(fields, start, offsets[row + 1])
            if flags & RUN_MASK:
                oldest = version if version < oldest or not sampled else oldest
                newest, sampled = version if version > newest else newest, sampled + stop - start
            if flags & RUN_LOG_PROBS:
                stored += stop - start
                invalid |= not flags & RUN_MASK
                for at in range(start, stop):
                    invalid |= load(float32, fields[1], at) > highest
            invalid |= version < lowest
            runs, start = runs + 1, stop
        facts[row, SIZE] = HEADER_SIZE + 8 * (pieces + runs) + 4 * stored
        facts[row, PIECES], facts[row, RUNS], facts[row, INVALID] = pieces, runs, invalid
        facts[row, OLDEST], facts[row, NEWEST], facts[row, POLICY_TOKENS] = oldest, newest, sampled


@kernel
def measure_columns(plan: Ints, sources: Ints, bounds: Ints, flags: NDArray[uint8], facts: Ints) -> None:
    """Mark each plain column of each row as omitted, if it holds only its default, or add it to the size.

    A column whose address is 0 is one that the batch lacks.
    """
    for column in range(len(plan)):
        axis, size = plan[column, constants.AXIS], plan[column, constants.ITEM_SIZE]
        default, bit = plan[column, constants.DEFAULT], plan[column, constants.OMITTED_BIT]
        source, last_byte = sources[column], plan[column, constants.ELEMENT_SIZE] - 1
        for row in range(len(facts)):
            start, stop = bounds[axis, row] * size, bounds[axis, row + 1] * size
            at = start if source else stop
            while bit >= 0 and at < stop:
                shift = 8 * (at & last_byte)  # An element that has a default is 1, 2, 4 or 8 bytes.
                if load(uint8, source, at) != (default >> shift) & 255:
                    break
                at += 1
            if bit >= 0 and at == stop:
                flags[row, bit >> 3] |= 1 << (bit & 7)
            else:
                facts[row, SIZE] += stop - start


@kernel
def cut_spans(
    rows: tuple[Ints, Ints, Ints], absent: NDArray[bool_], items: tuple[int, int, int], spans: Ints
) -> tuple[int, int]:
    """Cut a column into spans, and copy the items that are new and not absent to a pool.

    ``rows`` has their order, how many items each shares with the one before, and their offsets. ``items`` has
    the column's address, an item's size and the pool's address. A span is its row, its start in the pool or
    -1, and its items. Returns the numbers of spans, or -1 if they do not fit, and of items in the pool.
    """
    (order, common, offsets), (source, item, pool) = rows, items
    count = pooled = previous = 0
    flags = int64(absent.ctypes.data)
    for i in range(len(order)):
        row, first = order[i], count
        at, inherited, end = offsets[row], offsets[row] + common[i], offsets[row + 1]
        while at < end:
            if count == len(spans):
                return -1, 0
            if at < inherited:
                start, size = spans[previous, 1], min(spans[previous, 2], inherited - at)
                previous += 1
            else:
                start, size, is_absent = -1, 1, absent[at]
                while at + size + 8 <= end and load(int64, flags + at + size, 0) == _ALL_SET * is_absent:
                    size += 8
                while at + size < end and absent[uint64(at + size)] == is_absent:
                    size += 1
                if not is_absent:
                    copy(pool + pooled * item, source + at * item, size * item)
                    start, pooled = pooled, pooled + size
            spans[count, 0], spans[count, 1], spans[count, 2] = row, start, size
            count, at = count + 1, at + size
        previous = first
    return count, pooled


@kernel
def pack_spans(spans: Ints, pool: int, records: Ints, table: tuple[Ints, Ints, Ints]) -> None:
    """End each record with its spans of the pool at ``pool``, and with its number of spans in all.

    ``table`` has, for each row, its record's end, that number, and the place of its first span of this pool.
    """
    ends, counts, places = table
    for row in range(len(records)):
        store(uint32, ends[row] - 4, 0, counts[row])
    for span in range(len(spans)):
        row, start = spans[span, 0], spans[span, 1]
        at = ends[row] - 4 - 8 * (counts[row] - places[row])
        store(uint32, at, 0, records[row] - pool - start if start >= 0 else 0)
        store(uint32, at, 1, spans[span, 2])
        places[row] += 1


@kernel
def pack_ids(ids: int, slots: Ints, origin: Ints, width: int, pool: int) -> None:
    """Write the ids of a trie, given by its bounds and source, to ``pool`` in ``width`` bytes each."""
    for node in range(len(origin)):
        source, target = ids + 8 * origin[node], pool + slots[node] * width
        count = slots[node + 1] - slots[node]
        if width == 2:
            for i in range(count):
                store(uint16, target, i, load(int64, source, i))
        elif width == 3:
            for i in range(count):
                store(uint16, target + 3 * i, 0, load(int64, source, i))
                store(uint8, target + 3 * i, 2, load(int64, source, i) >> 16)
        elif width == 4:
            for i in range(count):
                store(uint32, target, i, load(int64, source, i))
        else:
            copy(target, source, 8 * count)


@kernel
def pack_tokens(
    fields: Fields, offsets: Ints, nodes: Nodes, facts: Ints, pool_and_width: tuple[int, int], cursors: Ints
) -> None:
    """Write each record's token fields, and move its cursor past them."""
    (leaf, slots, parent), (pool, width) = nodes, pool_and_width
    for row in range(len(leaf)):
        record, node, pieces, runs = cursors[row], leaf[row], facts[row, PIECES], facts[row, RUNS]
        store(uint32, record, constants.PIECES, pieces)
        store(uint32, record, constants.RUNS, runs)
        store(uint8, record, constants.WIDTH, width)
        run = piece = record + HEADER_SIZE + 8 * pieces
        while node >= 0:  # from the last piece to the first
            first, piece = _piece_start(parent, node), piece - 8
            store(uint32, piece, 0, record - pool - slots[first] * width)
            store(uint32, piece, 1, slots[node + 1] - slots[first])
            node = parent[first]
        values, start = run + 8 * runs, offsets[row]
        while start < offsets[row + 1]:
            stop, flags, version = _run_at(fields, start, offsets[row + 1])
            store(uint32, run, 0, (stop - start) << RUN_FLAG_BITS | flags)
            store(int32, run, 1, version)
            if flags & RUN_LOG_PROBS:
                copy(values, fields[1] + 4 * start, 4 * (stop - start))
                values += 4 * (stop - start)
            run, start = run + 8, stop
        cursors[row] = values


@kernel
def pack_columns(
    plan: Ints, sources: Ints, bounds: Ints, flags: NDArray[uint8], headers: Ints, cursors: Ints
) -> None:
    """Write each row's flags and plain columns at its cursor. ``headers`` is empty if records lack one."""
    in_header = constants.HEADER_FLAG_BYTES if len(headers) else 0
    for row in range(len(cursors)):
        cursor = cursors[row]
        for byte in range(flags.shape[1]):
            if byte < in_header:
                store(uint8, headers[row], byte, flags[row, byte])
            else:
                store(uint8, cursor, 0, flags[row, byte])
                cursor += 1
        for column in range(len(plan)):
            bit = plan[column, constants.OMITTED_BIT]
            if bit < 0 or not flags[row, bit >> 3] >> (bit & 7) & 1:
                axis, size = plan[column, constants.AXIS], plan[column, constants.ITEM_SIZE]
                start, stop = bounds[axis, row] * size, bounds[axis, row + 1] * size
                copy(cursor, sources[column] + start, stop - start)
                cursor += stop - start
