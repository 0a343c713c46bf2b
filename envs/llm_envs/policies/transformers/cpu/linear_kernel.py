"""``y = x @ w.T + bias``, reading ``w`` in place.

``x`` is packed into *panels* of 16, 8, 4 or 2 rows. A vector of 16 lanes holds the next 1, 2, 4 or 8 numbers
of each row of a panel, and is multiplied by as many weights, repeated. A *tile* does that for 6 rows of
``w``: 6 sums, the inputs and a weight fill the registers of AVX2, and no lane is idle however few the rows.

Those 6 rows lie far apart, and the next tile takes the row after each. The processor then prefetches 6 long
streams by itself, and reads memory faster than it does one stream, even with prefetch instructions.
"""

from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from llm_envs.policies.transformers.cpu.simd import (
    FLOAT32,
    Vectors,
    allocate,
    inlined,
    int32s,
    release,
    size_of,
    take_ticket,
)

ARGUMENTS = 9
TILE, LANES = 6, 16
_PACKED_BYTES = 1 << 18  # A block of panels stays in the second-level cache while the weights pass.


def _for_each_height(v: Vectors, kind: int, height: Any, emit: Callable[[int], None]) -> None:
    for rows in (16, 8, 4, 2) if kind == FLOAT32 else (8, 4, 2):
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

    _for_each_height(v, kind, height, emit)


@inlined(constants=1)
def _tile(v: Vectors, kind: int, height: Any, left: Any, panel: Any, addresses: Any, sizes: Any) -> None:
    """The tile's rows of ``w``, and so its columns of ``y`` and ``bias``, lie ``apart``."""
    w, bias, y = (v.ir.extract_value(addresses, i) for i in range(3))
    inputs, outputs, apart = (v.ir.extract_value(sizes, i) for i in range(3))
    size = size_of(kind)
    streams = [v.at(w, v.ir.mul(apart, inputs), n * size) for n in range(TILE)]

    def emit(rows: int) -> None:
        width = LANES // rows
        sums = [v.variable(v.full(0, LANES)) for _ in streams]
        load = v.loader(width, kind)
        with v.loop(v.ir.udiv(inputs, inputs.type(width))) as loop:
            x = v.load(v.at(panel, loop.index, 4 * LANES), LANES)
            for stream, total in zip(streams, sums, strict=True):
                weights = v.repeat(load(v.at(stream, loop.index, width * size)), LANES)
                v.ir.store(v.multiply_add(weights, x, v.ir.load(total)), total)
        targets = _row_addresses(v, y, v.ir.mul(outputs, outputs.type(size)), rows, left)
        for n, total in enumerate(sums):
            while (lanes := (x := v.ir.load(total)).type.count) > rows:
                total = v.variable(v.ir.fadd(*(v.pick(x, range(odd, lanes, 2)) for odd in (0, 1))))
            with v.ir.if_then(v.ir.icmp_signed("!=", bias, bias.type(0))):
                v.ir.store(v.ir.fadd(x, v.load(v.at(bias, apart, n * size), 1, kind, rows)), total)
            column = v.rounded(v.ir.load(total), kind)
            for m, target in enumerate(targets):
                v.store(v.at(target, apart, n * size), v.pick(column, [m]), kind)

    _for_each_height(v, kind, height, emit)


@register_jitable
def _height(kind: int, left: int) -> int:
    """The rows of the next panel. Each row costs the same in any panel, so few are wasted.

    Weights of 16 bits cannot be repeated one at a time as cheaply, so their panels have at most 8 rows.
    """
    return 16 if left > 12 and kind == FLOAT32 else 8 if left > 6 else 4 if left > 2 else 2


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
        share = min(-(-outputs // (shares * TILE)), outputs // TILE) * TILE
        shares = -(-outputs // share)
        panels = allocate(4 * inputs * block)
        while True:
            ticket = take_ticket(task)
            if ticket >= groups * shares:
                break
            group, start = ticket // shares, ticket % shares * share
            apart = -(-min(share, outputs - start) // TILE)
            start = min(start, outputs - apart * TILE)  # A few results may be stored twice, alike.
            matrix, first, last = w, group * block, (group + 1) * block
            if ends:
                matrix = w + group * outputs * row_bytes
                first, last = max(int32s(ends)[group - 1], 0) if group else 0, int32s(ends)[group]
            for top in range(first, min(last, rows), block):
                count, m = min(block, min(last, rows) - top), 0
                while m < count:
                    height = _height(kind, count - m)
                    _pack(kind, height, count - m, x + (top + m) * row_bytes, inputs, panels + 4 * inputs * m)
                    m += height
                for n in range(start, start + apart):
                    m = 0
                    while m < count:
                        height, target = _height(kind, count - m), y + ((top + m) * outputs + n) * size
                        addresses = matrix + n * row_bytes, bias + n * size if bias else 0, target
                        sizes = inputs, outputs, apart
                        _tile(kind, height, count - m, panels + 4 * inputs * m, addresses, sizes)
                        m += height
        release(panels)

    return multiply
