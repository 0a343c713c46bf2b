"""Stored records copied into one array, with no decoding. What several of them share is copied once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import int64, uint8, uint32
from numpy.typing import NDArray

from llm_data.kernels.arrays import Ints
from llm_data.kernels.jit import kernel
from llm_replay.encoding.constants import HAS_SPANS, HEADER_SIZE, PIECES, WIDTH
from llm_replay.encoding.decode import Records, Source
from llm_replay.encoding.memory import copy, load

# A record and each piece or span that it points back to is a range of memory. A line of ``ranges`` has its
# address and size, the address of its record, and that of the word which holds the distance between them.
_START, _SIZE, _RECORD, _WORD = _FIELDS = range(4)


def gather(sources: Sequence[Source]) -> tuple[NDArray[np.uint8], list[NDArray[Any]]]:
    """The data of the sources' records, and each source's entries, with offsets into it.

    The ranges keep their order in memory, so a piece still lies before its record, and no further from it.
    """
    ranges = np.concatenate([_ranges(source.records, source.schema.has_tokens) for source in sources])
    ranges = ranges[ranges[:, _START].argsort()]
    starts, stops = ranges[:, _START], np.maximum.accumulate(ranges[:, _START] + ranges[:, _SIZE])
    copied = np.maximum(starts, np.append(0, stops[:-1]))  # An earlier range has all that lies before this.
    ends = (stops - copied).cumsum()
    data = np.empty(ends[-1] if len(ends) else 0, np.uint8)
    _copy_ranges(copied, stops, data.ctypes.data)

    def moved(addresses: Ints) -> Ints:
        offsets: Ints = addresses + (ends - stops)[starts.searchsorted(addresses, "right") - 1]
        return offsets

    links = ranges[ranges[:, _WORD] > 0]
    distances = moved(links[:, _RECORD]) - moved(links[:, _START])
    data[moved(links[:, _WORD])[:, None] + np.arange(4)] = distances.astype("<u4")[:, None].view(np.uint8)
    entries = [source.records.entries[source.records.places] for source in sources]
    for own, source in zip(entries, sources, strict=True):
        own["offset"], own["shift"], own["checksum"] = moved(source.records.addresses), 0, 0
    return data, entries


def _ranges(records: Records, has_tokens: bool) -> Ints:
    ranges = np.empty((0, len(_FIELDS)), np.int64)
    ranges = np.empty((_list_ranges(*records, has_tokens, ranges), len(_FIELDS)), np.int64)
    _list_ranges(*records, has_tokens, ranges)
    return ranges


@kernel
def _list_ranges(entries: NDArray[Any], places: Ints, records: Ints, has_tokens: bool, ranges: Ints) -> int:
    """Fill as many lines of ``ranges`` as it has, and return how many it needs."""
    count = 0
    for row in range(len(places)):
        entry, record = entries[places[row]], records[row]
        end = record + int64(entry.size)
        pieces = load(uint32, record, PIECES) if has_tokens else 0
        spans = load(uint32, end - 4, 0) if entry.flags & HAS_SPANS else 0
        for link in range(-1, pieces + spans):
            start, size, word = record, end - record, 0
            if link >= 0:
                word = (
                    record + HEADER_SIZE + 8 * link
                    if link < pieces
                    else end - 4 - 8 * (pieces + spans - link)
                )
                start, size = record - load(uint32, word, 0), load(uint32, word, 1)
                if link < pieces:
                    size *= load(uint8, record, WIDTH)
                elif start == record:  # A span of absent items has no bytes.
                    continue
            if count < len(ranges):
                ranges[count, _START], ranges[count, _SIZE] = start, size
                ranges[count, _RECORD], ranges[count, _WORD] = record, word
            count += 1
    return count


@kernel
def _copy_ranges(starts: Ints, stops: Ints, target: int) -> None:
    for at in range(len(starts)):
        copy(target, starts[at], stops[at] - starts[at])
        target += stops[at] - starts[at]
