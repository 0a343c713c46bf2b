"""A row's checksum. XXH64 is computed here, since a call to a library for each row would cost more."""

from typing import Any

import numpy as np
from numpy import int64, uint8, uint32, uint64
from numpy.typing import NDArray

from llm_data.kernels.jit import kernel
from llm_replay.encoding.decode import Records
from llm_replay.encoding.layout import (
    ENTRY_CHECKED,
    ENTRY_SIZE,
    HEADER_SIZE,
    PIECES,
    RUN_FLAG_BITS,
    RUNS,
    WIDTH,
)
from llm_replay.kernels.memory import helper, load, rotate

Ints = NDArray[np.int64]

ZERO = uint64(0)
P1 = uint64(0x9E3779B185EBCA87)
P2 = uint64(0xC2B2AE3D27D4EB4F)
P3 = uint64(0x165667B19E3779F9)
P4 = uint64(0x85EBCA77C2B2AE63)
P5 = uint64(0x27D4EB2F165667C5)


@helper
def _mix(lane: uint64, word: uint64) -> Any:
    return rotate(lane + word * P2, 31) * P1


@helper
def _xxh64(address: int, size: int, seed: uint64) -> Any:
    digest = seed + P5
    if size >= 32:
        a, b, c, d = seed + P1 + P2, seed + P2, seed, seed - P1
        for stripe in range(address, address + size - 31, 32):
            a, b = _mix(a, load(uint64, stripe, 0)), _mix(b, load(uint64, stripe, 1))
            c, d = _mix(c, load(uint64, stripe, 2)), _mix(d, load(uint64, stripe, 3))
        digest = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18)
        for lane in (a, b, c, d):
            digest = (digest ^ _mix(ZERO, lane)) * P1 + P4
    digest += uint64(size)
    at, end = address + (size & -32), address + size
    while at + 8 <= end:
        digest = rotate(digest ^ _mix(ZERO, load(uint64, at, 0)), 27) * P1 + P4
        at += 8
    if at + 4 <= end:
        digest = rotate(digest ^ uint64(load(uint32, at, 0)) * P1, 23) * P2 + P3
        at += 4
    while at < end:
        digest = rotate(digest ^ uint64(load(uint8, at, 0)) * P5, 11) * P1
        at += 1
    digest = (digest ^ (digest >> uint64(33))) * P2
    digest = (digest ^ (digest >> uint64(29))) * P3
    return digest ^ (digest >> uint64(32))


@helper
def _is_well_formed(record: int, offset: int, size: int, tokens: int) -> bool:
    """Whether the record's pieces lie in its file, and its pieces and runs each add up to its tokens."""
    if size < HEADER_SIZE:
        return False
    pieces, runs = load(uint32, record, PIECES), load(uint32, record, RUNS)
    if HEADER_SIZE + 8 * (pieces + runs) > size:
        return False
    width, table = load(uint8, record, WIDTH), record + HEADER_SIZE
    in_pieces: int = 0
    in_runs: int = 0
    for item in range(pieces + runs):
        first, second = load(uint32, table, 2 * item), load(uint32, table, 2 * item + 1)
        if item >= pieces:
            in_runs += first >> RUN_FLAG_BITS
        elif first > offset or second * width > first:
            return False
        else:
            in_pieces += second
    return in_pieces == tokens and in_runs == tokens


@kernel
def _compute(
    entries: NDArray[Any], places: Ints, records: Ints, first_key: int, has_tokens: bool, out: NDArray[uint64]
) -> None:
    for row in range(len(places)):
        entry, record = entries[places[row]], records[row]
        if has_tokens and not _is_well_formed(record, entry.offset, entry.size, entry.tokens):
            out[row] = ~entry.checksum
            continue
        # The chain is the entry, the record, and each piece. One call serves them all, to be compiled once.
        digest = uint64(first_key + places[row])
        for link in range(-2, load(uint32, record, PIECES) if has_tokens else 0):
            if link == -2:
                start = int64(entries.ctypes.data) + places[row] * ENTRY_SIZE + ENTRY_CHECKED
                size: Any = ENTRY_SIZE - ENTRY_CHECKED
            elif link == -1:
                start, size = record, int64(entry.size)
            else:
                start = record - load(uint32, record + HEADER_SIZE, 2 * link)
                size = load(uint32, record + HEADER_SIZE, 2 * link + 1) * load(uint8, record, WIDTH)
            digest = _xxh64(start, size, digest)
        out[row] = digest


def checksums(records: Records, first_key: int, has_tokens: bool) -> NDArray[uint64]:
    """What the rows' checksums should be. A row that is unsafe to decode gets one that its entry lacks.

    ``first_key`` is the key of ``records.entries[0]``.
    """
    out = np.empty(len(records.places), uint64)
    _compute(*records, first_key, has_tokens, out)
    return out


def are_intact(records: Records, first_key: int, has_tokens: bool) -> NDArray[np.bool_]:
    """Which rows match their checksums. Each record must lie in mapped memory, by its entry's size."""
    intact: NDArray[np.bool_] = (
        checksums(records, first_key, has_tokens) == records.entries["checksum"][records.places]
    )
    return intact
