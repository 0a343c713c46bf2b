"""``y = x @ w.T + bias``, reading ``w`` in place and ahead of its use.

``x`` is packed into *panels* of 16, 8, 4 or 2 rows. A vector of 16 lanes holds the next 1, 2, 4 or 8 numbers
of each row of a panel, and is multiplied by as many weights, repeated. A *tile* does that for 6 rows of
``w``: 6 sums, the inputs and a weight fill the registers of AVX2, and no lane is idle however few the rows.
"""

from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from llm_envs.policies.transformers.cpu.simd import (
    FLOAT32,
    LINE,
    Vectors,
    allocate,
    convert,
    inlined,
    int32s,
    release,
    size_of,
    take_ticket,
)

ARGUMENTS = 9
TILE, LANES = 6, 16
_PACKED_BYTES = 1 << 18  # A block of panels stays in the second-level cache while the weights pass.


def _for_each_height(v: Vectors, height: Any, emit: Callable[[int], None]) -> None:
    for rows in (16, 8, 4, 2):
        with v.ir.if_then(v.ir.icmp_signed("==", height, height.type(rows))):
            emit(rows)


def _row_addresses(v: Vectors, first: Any, stride: Any, rows: int, left: Any) -> list[Any]:
    """A panel that overhangs the ``left`` rows repeats the last, and so stores its results again."""
    last = v.at(left, -1)
    return [v.at(first, v.call("llvm.smin.i64", last.type, last, last.type(m)), stride) for m in range(rows)]


@inlined(constants=1)
def _pack(v: Vectors, kind: int, height: Any, left: Any, x: Any, inputs: Any, panel: Any) -> None:
    def emit(rows: int) -> None:
        width, size = LANES // rows, size_of(kind)
        sources = _row_addresses(v, x, v.ir.mul(inputs, inputs.type(size)), rows, left)
        with v.loop(v.ir.udiv(inputs, inputs.type(width))) as loop:
            parts = [v.load(v.at(source, loop.index, width * size), width, kind) for source in sources]
            v.store(v.at(panel, loop.index, 4 * LANES), v.join(parts))

    _for_each_height(v, height, emit)


@inlined(constants=1)
def _tile(v: Vectors, kind: int, height: Any, left: Any, reads: Any, writes: Any, prefetches: Any) -> None:
    panel, w, inputs = (v.ir.extract_value(reads, i) for i in range(3))
    y, y_stride, bias = (v.ir.extract_value(writes, i) for i in range(3))
    ahead, pace = (v.ir.extract_value(prefetches, i) for i in range(2))

    def emit(rows: int) -> None:
        width = LANES // rows
        sums = [v.variable(v.full(0, LANES)) for _ in range(TILE)]
        with v.loop(v.ir.udiv(inputs, inputs.type(width))) as loop:
            v.prefetch(v.at(ahead, loop.index, pace), TILE * width * size_of(kind))
            x = v.load(v.at(panel, loop.index, 4 * LANES), LANES)
            for n, total in enumerate(sums):
                weights = v.load(v.at(v.at(w, inputs, 4 * n), loop.index, 4 * width), width)
                v.ir.store(v.multiply_add(v.repeat(weights, LANES), x, v.ir.load(total)), total)
        totals = [v.ir.load(total) for total in sums]
        while (lanes := totals[0].type.count) > rows:
            totals = [v.ir.fadd(*(v.pick(x, range(odd, lanes, 2)) for odd in (0, 1))) for x in totals]
        added = v.load(bias, TILE, kind)
        for m, target in enumerate(_row_addresses(v, y, y_stride, rows, left)):
            v.store(target, v.ir.fadd(v.join([v.pick(x, [m]) for x in totals]), added), kind)

    _for_each_height(v, height, emit)


@inlined()
def _clear(v: Vectors, address: Any) -> None:
    v.store(address, v.full(0, TILE))


@register_jitable
def _height(left: int) -> int:
    """The rows of the next panel. Each row costs the same in any panel, so few are wasted."""
    return 16 if left > 12 else 8 if left > 6 else 4 if left > 2 else 2


def specialised(kind: int) -> Callable[[Any], None]:
    size = size_of(kind)

    def multiply(task: Any) -> None:
        """``inputs`` is a multiple of 8, and ``outputs`` at least 6. ``bias`` and ``ends`` may be 0.

        With ``ends``, there are ``groups`` matrices in ``w``, and each takes the rows of ``x`` up to its end.
        """
        threads, x, w, bias, y, rows = task[1], task[2], task[3], task[4], task[5], task[6]
        outputs, inputs, ends, groups = task[7], task[8], task[9], task[10]
        row_bytes = inputs * size
        block = min(max(_PACKED_BYTES // (4 * inputs * LANES), 1), -(-rows // LANES)) * LANES
        groups = groups if ends else -(-rows // block)
        shares = min(threads, -(-8 * threads // groups))
        share = -(-outputs // (shares * TILE)) * TILE
        panels = allocate(4 * inputs * (block + TILE) + LINE)
        widened, zeros = panels + 4 * inputs * block, panels + 4 * inputs * (block + TILE)
        _clear(zeros)
        while True:
            ticket = take_ticket(task)
            if ticket >= groups * shares:
                break
            group, start = ticket // shares, ticket % shares * share
            matrix, first, last = w, group * block, (group + 1) * block
            if ends:
                matrix = w + group * outputs * row_bytes
                first, last = max(int32s(ends)[group - 1], 0) if group else 0, int32s(ends)[group]
            for top in range(first, min(last, rows), block):
                count, m = min(block, min(last, rows) - top), 0
                while m < count:
                    height = _height(count - m)
                    _pack(kind, height, count - m, x + (top + m) * row_bytes, inputs, panels + 4 * inputs * m)
                    m += height
                pace = -(-TILE * size * LANES // m)  # The panels prefetch the next tile between them.
                for column in range(start, min(start + share, outputs), TILE):
                    n = min(column, outputs - TILE)  # The last tile overlaps the one before.
                    tile = matrix + n * row_bytes
                    ahead, m = tile + TILE * row_bytes, 0
                    if kind != FLOAT32:
                        convert(kind, FLOAT32, tile, widened, TILE * inputs)
                        tile = widened
                    while m < count:
                        height, target = _height(count - m), y + ((top + m) * outputs + n) * size
                        reads = panels + 4 * inputs * m, tile, inputs
                        writes = target, outputs * size, bias + n * size if bias else zeros
                        _tile(kind, height, count - m, reads, writes, (ahead, pace))
                        ahead, m = ahead + pace * inputs * height // LANES, m + height
        release(panels)

    return multiply
