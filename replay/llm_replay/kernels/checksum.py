"""A row's checksum. XXH64 is computed here, since a call to a library for each row would cost more."""

from typing import Any

import numpy as np
from numpy import uint8, uint32, uint64
from numpy.typing import NDArray

from llm_data.kernels.jit import kernel
from llm_replay.encoding.layout import (
    ENTRY_CHECKED,
    ENTRY_SIZE,
    HEADER_SIZE,
    PIECES,
    RUN_FLAG_BITS,
    RUNS,
    WIDTH,
)
from llm_replay.kernels.memory import address_of, helper, load

Ints = NDArray[np.int64]

P1 = uint64(0x9E3779B185EBCA87)
P2 = uint64(0xC2B2AE3D27D4EB4F)
P3 = uint64(0x165667B19E3779F9)
P4 = uint64(0x85EBCA77C2B2AE63)
P5 = uint64(0x27D4EB2F165667C5)


@helper
def _rotate(value: uint64, bits: int) -> uint64:
    return (value << uint64(bits)) | (value >> uint64(64 - bits))


@helper
def _mix(lane: uint64, word: uint64) -> uint64:
    return _rotate(lane + word * P2, 31) * P1


@helper
def _stripes(address: int, count: int, seed: uint64) -> uint64:
    a, b, c, d = seed + P1 + P2, seed + P2, seed, seed - P1
    for stripe in range(count):
        a = _mix(a, load(uint64, address, 4 * stripe))
        b = _mix(b, load(uint64, address, 4 * stripe + 1))
        c = _mix(c, load(uint64, address, 4 * stripe + 2))
        d = _mix(d, load(uint64, address, 4 * stripe + 3))
    digest = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
    for lane in (a, b, c, d):
        digest = (digest ^ _mix(uint64(0), lane)) * P1 + P4
    return digest


@helper
def xxh64(address: int, size: int, seed: uint64) -> uint64:
    digest = (_stripes(address, size // 32, seed) if size >= 32 else seed + P5) + uint64(size)
    for word in range(size // 32 * 4, size // 8):
        digest = _rotate(digest ^ _mix(uint64(0), load(uint64, address, word)), 27) * P1 + P4
    if size & 4:
        digest = _rotate(digest ^ uint64(load(uint32, address, size // 8 * 2)) * P1, 23) * P2 + P3
    for byte in range(size // 4 * 4, size):
        digest = _rotate(digest ^ uint64(load(uint8, address, byte)) * P5, 11) * P1
    digest = (digest ^ (digest >> uint64(33))) * P2
    digest = (digest ^ (digest >> uint64(29))) * P3
    return digest ^ (digest >> uint64(32))


@helper
def _is_well_formed(entry: Any, record: int) -> bool:
    """Whether the record's pieces lie in its file, and its pieces and runs each add up to its tokens."""
    if entry["size"] < HEADER_SIZE:
        return False
    pieces, runs = load(uint32, record, PIECES), load(uint32, record, RUNS)
    if HEADER_SIZE + 8 * (pieces + runs) > entry["size"]:
        return False
    width, table = load(uint8, record, WIDTH), record + HEADER_SIZE
    in_pieces = in_runs = 0
    for piece in range(pieces):
        back, count = load(uint32, table, 2 * piece), load(uint32, table, 2 * piece + 1)
        if back > entry["offset"] or count * width > back:
            return False
        in_pieces += count
    for run in range(pieces, pieces + runs):
        in_runs += load(uint32, table, 2 * run) >> RUN_FLAG_BITS
    return bool(in_pieces == in_runs == entry["tokens"])


@helper
def _checksum(entries: NDArray[Any], row: int, record: int, key: int, has_tokens: bool) -> uint64:
    checked = address_of(entries) + row * ENTRY_SIZE + ENTRY_CHECKED
    digest = xxh64(checked, ENTRY_SIZE - ENTRY_CHECKED, uint64(key))
    digest = xxh64(record, entries[row]["size"], digest)
    if has_tokens:
        width, table = load(uint8, record, WIDTH), record + HEADER_SIZE
        for piece in range(load(uint32, record, PIECES)):
            back, count = load(uint32, table, 2 * piece), load(uint32, table, 2 * piece + 1)
            digest = xxh64(record - back, count * width, digest)
    return digest


@helper
def _is_intact(entries: NDArray[Any], row: int, record: int, key: int, has_tokens: bool) -> bool:
    if has_tokens and not _is_well_formed(entries[row], record):
        return False
    return bool(_checksum(entries, row, record, key, has_tokens) == entries[row]["checksum"])


@kernel
def seal(entries: NDArray[Any], base: int, first_key: int, has_tokens: bool) -> None:
    """Fill in the checksum of each entry, whose offset counts from the address ``base``."""
    for row in range(len(entries)):
        record = base + entries[row]["offset"]
        entries[row]["checksum"] = _checksum(entries, row, record, first_key + row, has_tokens)


@kernel
def check(entries: NDArray[Any], base: int, size: int, first_key: int, has_tokens: bool) -> NDArray[np.bool_]:
    """Which rows are intact in the ``size`` bytes at ``base``. The entries may be damaged too."""
    intact = np.zeros(len(entries), np.bool_)
    for row in range(len(entries)):
        offset = entries[row]["offset"]
        if 0 <= offset <= size - entries[row]["size"]:
            intact[row] = _is_intact(entries, row, base + offset, first_key + row, has_tokens)
    return intact


@kernel
def first_damaged(
    entries: NDArray[Any],
    places: Ints,
    records: Ints,
    checked: NDArray[np.bool_],
    head: int,
    has_tokens: bool,
) -> int:
    """Check and mark those rows at ``places`` that are not marked yet. Returns a damaged one's key, or -1."""
    for row, place in enumerate(places):
        if not checked[place]:
            if not _is_intact(entries, place, records[row], head + place, has_tokens):
                return int(head + place)
            checked[place] = True
    return -1
