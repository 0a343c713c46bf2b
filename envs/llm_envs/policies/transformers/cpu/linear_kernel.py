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
_MOST_OUTPUTS = 768  # So do the sums of one thread's share.


def _for_each_height(v: Vectors, kind: int, height: Any, emit: Callable[[int], None]) -> None:
    for rows in (16, 8, 4, 2) if kind == FLOAT32 else (8, 4, 2):
        with v.ir.if_then(v.ir.icmp_signed("==", height, height.type(rows))):
            emit(rows)


@inlined(constants=1)
def _pack(v: Vectors, kind: int, height: Any, left: Any, x: Any, inputs: Any, panel: Any) -> None:
    """A panel that overhangs the ``left`` rows repeats the last."""
    size, last = size_of(kind), v.at(left, -1)
    stride = v.ir.mul(inputs, inputs.type(size))

    def emit(rows: int) -> None:
        width = LANES // rows
        sources = [
            v.at(x, v.call("llvm.smin.i64", last.type, last, last.type(m)), stride) for m in range(rows)
        ]
        with v.loop(v.ir.udiv(inputs, inputs.type(width))) as loop:
            parts = [v.load(v.at(source, loop.index, width * size), width, kind) for source in sources]
            v.store(v.at(panel, loop.index, 4 * LANES), v.join(parts))

    _for_each_height(v, kind, height, emit)


@inlined(constants=1)
def _tile(v: Vectors, kind: int, height: Any, panel: Any, w: Any, inputs: Any, apart: Any, out: Any) -> None:
    """The tile's rows of ``w`` lie ``apart``, and so do their sums in ``out``, which is [output, height]."""
    size = size_of(kind)
    streams = [v.at(w, v.ir.mul(apart, inputs), n * size) for n in range(TILE)]

    def emit(rows: int) -> None:
        width = LANES // rows
        sums, load = [v.variable(v.full(0, LANES)) for _ in streams], v.loader(width, kind)
        with v.loop(v.ir.udiv(inputs, inputs.type(width))) as loop:
            x = v.load(v.at(panel, loop.index, 4 * LANES), LANES)
            for stream, total in zip(streams, sums, strict=True):
                weights = v.repeat(load(v.at(stream, loop.index, width * size)), LANES)
                v.ir.store(v.multiply_add(weights, x, v.ir.load(total)), total)
        for n, total in enumerate(map(v.ir.load, sums)):
            while (lanes := total.type.count) > rows:
                total = v.ir.fadd(*(v.pick(total, range(odd, lanes, 2)) for odd in (0, 1)))
            v.store(v.at(out, apart, 4 * rows * n), total)

    _for_each_height(v, kind, height, emit)


@inlined(constants=1)
def _unpack(v: Vectors, kind: int, sums: Any, stride: Any, tiles: Any, bias: Any, y: Any) -> None:
    """Write part of one row of ``y``, from sums that lie ``stride`` bytes apart."""
    step, added = TILE * size_of(kind), v.variable(v.full(0, TILE))
    with v.loop(tiles) as loop:
        first = v.at(sums, v.ir.mul(loop.index, stride), TILE)
        x = v.join([v.load(v.at(first, n, stride), 1) for n in range(TILE)])
        with v.ir.if_then(v.ir.icmp_signed("!=", bias, bias.type(0))):
            v.ir.store(v.load(v.at(bias, loop.index, step), TILE, kind), added)
        v.store(v.at(y, loop.index, step), v.ir.fadd(x, v.ir.load(added)), kind)


@register_jitable  # type: ignore[untyped-decorator]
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
        shares *= -(-outputs // (shares * _MOST_OUTPUTS))
        share = min(-(-outputs // (shares * TILE)), outputs // TILE) * TILE
        shares = -(-outputs // share)
        panels, packed = allocate(4 * block * (inputs + share)), -1
        sums = panels + 4 * block * inputs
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
                count = min(block, min(last, rows) - top)
                for n in range(apart):
                    m = 0
                    while m < count:
                        height, panel = _height(kind, count - m), panels + 4 * inputs * m
                        if top != packed and n == 0:
                            _pack(kind, height, count - m, x + (top + m) * row_bytes, inputs, panel)
                        tile, own = matrix + (start + n) * row_bytes, sums + 4 * share * m
                        _tile(kind, height, panel, tile, inputs, apart, own + 4 * height * n)
                        for row in range(min(height, count - m) if n == apart - 1 else 0):
                            target = y + ((top + m + row) * outputs + start) * size
                            added = bias + start * size if bias else 0
                            _unpack(kind, own + 4 * row, 4 * height, apart, added, target)
                        m += height
                packed = top
        release(panels)

    return multiply
