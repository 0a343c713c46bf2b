"""Attention for a few queries a sequence, which reads keys and values where they lie in the cache.

torch would first gather them into a copy, and then multiply each query of a block with every key of it.
"""

import math
from collections.abc import Callable
from typing import Any

from llm_envs.policies.transformers.cpu.simd import (
    FLOAT32,
    INT,
    Vectors,
    allocate,
    convert,
    flags,
    floats,
    inlined,
    int64s,
    release,
    size_of,
    take_ticket,
)

ARGUMENTS = 16
_AHEAD = 8  # How many keys before its use each is prefetched.
_TOGETHER = 4  # How many values are added to a sum between a load and a store of it.


def _in_eights(v: Vectors, address: Any, length: int, kind: int = FLOAT32) -> list[Any]:
    return [v.load(v.at(address, start * size_of(kind)), 8, kind) for start in range(0, length, 8)]


@inlined(constants=3)
def _score(
    v: Vectors, kind: int, dim: int, shared_by: int, queries: Any, key: Any, ahead: Any, out: Any, stride: Any
) -> None:
    """One key's product with the query of each head that shares it."""
    v.prefetch(ahead, dim * size_of(kind))
    own = _in_eights(v, key, dim, kind)
    for head in range(shared_by):
        v.store(v.at(out, head, stride), v.dot(_in_eights(v, v.at(queries, 4 * dim * head), dim), own))


def _exp(v: Vectors, x: Any) -> Any:
    """For x <= 0, as 2^n * exp(r) with r small. It is 0 under -60, since denormal numbers are slow."""
    n = v.call("llvm.rint.v8f32", x.type, v.ir.fmul(x, v.full(1 / math.log(2), 8)))
    r = v.multiply_add(n, v.full(-math.log(2), 8), x)
    series = v.full(1 / math.factorial(7), 8)
    for power in reversed(range(7)):
        series = v.multiply_add(series, r, v.full(1 / math.factorial(power), 8))
    # Adding 2^23 leaves an integer in the low bits, from where it is shifted into the exponent.
    bits = v.ir.bitcast(v.ir.fadd(n, v.full(2**23 + 127, 8)), v.full(0, 8, INT).type)
    result = v.ir.fmul(series, v.ir.bitcast(v.ir.shl(bits, v.full(23, 8, INT)), x.type))
    return v.ir.select(v.ir.fcmp_ordered("<", x, v.full(-60, 8)), v.full(0, 8), result)


@inlined()
def _softmax(v: Vectors, scores: Any, eights: Any, scale_bits: Any) -> None:
    """Of ``scale * scores``, in place. The scale is positive."""

    def larger(a: Any, b: Any) -> Any:
        return v.ir.select(v.ir.fcmp_ordered(">", a, b), a, b)

    most, total = v.variable(v.full(-math.inf, 8)), v.variable(v.full(0, 8))
    with v.loop(eights) as loop:
        v.ir.store(larger(v.load(v.at(scores, loop.index, 32), 8), v.ir.load(most)), most)
    peak, scale = v.repeat(v.fold(v.ir.load(most), larger), 8), v.repeat(v.from_bits(scale_bits), 8)
    with v.loop(eights) as loop:
        address = v.at(scores, loop.index, 32)
        weights = _exp(v, v.ir.fmul(v.ir.fsub(v.load(address, 8), peak), scale))
        v.store(address, weights)
        v.ir.store(v.ir.fadd(v.ir.load(total), weights), total)
    share = v.repeat(v.ir.fdiv(v.full(1, 1), v.fold(v.ir.load(total), v.ir.fadd)), 8)
    with v.loop(eights) as loop:
        address = v.at(scores, loop.index, 32)
        v.store(address, v.ir.fmul(v.load(address, 8), share))


@inlined(constants=3)
def _weigh(v: Vectors, kind: int, dim: int, shared_by: int, reads: Any, weights: Any, sums: Any) -> None:
    """Add the values of the next few ``nodes`` to the sum of each head that shares them."""
    values, node_bytes, nodes, stride = (v.ir.extract_value(reads, i) for i in range(4))

    def value(index: int) -> Any:
        node = v.ir.load(v.ir.inttoptr(v.at(nodes, 8 * index), nodes.type.as_pointer()))
        return v.at(values, node, node_bytes)

    rows = [value(j) for j in range(_TOGETHER)]
    for j in range(_TOGETHER):
        v.prefetch(value(j + _AHEAD), dim * size_of(kind))
    for head in range(shared_by):
        shares = [v.repeat(v.load(v.at(v.at(weights, head, stride), 4 * j), 1), 8) for j in range(_TOGETHER)]
        for start in range(0, dim, 8):
            address = v.at(sums, 4 * (head * dim + start))
            total = v.load(address, 8)
            for row, share in zip(rows, shares, strict=True):
                total = v.multiply_add(v.load(v.at(row, start * size_of(kind)), 8, kind), share, total)
            v.store(address, total)


def specialised(kind: int, key_dim: int, value_dim: int, shared_by: int) -> Callable[[Any], None]:
    """The dims are multiples of 8. ``shared_by`` query heads read each head of keys."""
    size = size_of(kind)
    value_bytes = value_dim * size

    def attend(task: Any) -> None:
        """Write the output of each slot whose ``order`` lies in one bucket, which starts at ``first``."""
        threads, query, slot_stride, head_stride, keys = task[1], task[2], task[3], task[4], task[5]
        values, output, slots, key_heads, scale_bits = task[6], task[7], task[8], task[9], task[10]
        order, nodes, visible, first = int64s(task[11]), int64s(task[12]), flags(task[13]), task[14]
        blocks, width, length = task[15], task[16], task[17]
        # A node's heads lie together, so a thread takes them all unless other threads would be idle.
        parts = min(key_heads, -(-4 * threads // (blocks * width)))
        heads, room = key_heads * shared_by, (length + 7) // 8 * 8
        queries = allocate(4 * heads * (key_dim + value_dim + room) + 8 * (room + _AHEAD))
        sums, scores = queries + 4 * heads * key_dim, queries + 4 * heads * (key_dim + value_dim)
        listed = scores + 4 * heads * room
        seen = int64s(listed)
        while True:
            ticket = take_ticket(task)
            if ticket >= slots * parts:
                break
            part, slot = ticket // slots, ticket % slots
            place, count = order[slot] - first, 0
            if not 0 <= place < blocks * width:
                continue
            for k in range(length):
                seen[count] = nodes[place // width * length + k]
                count += visible[place * length + k]
            padded = (count + 7) // 8 * 8
            for j in range(count, padded + _AHEAD):
                seen[j] = seen[0]
            low, high = part * key_heads // parts, (part + 1) * key_heads // parts
            for head in range(low * shared_by, high * shared_by):
                source = query + (slot * slot_stride + head * head_stride) * size
                convert(kind, FLOAT32, source, queries + 4 * head * key_dim, key_dim)
            for j in range(count):
                for h in range(low, high):
                    key = keys + (seen[j] * key_heads + h) * key_dim * size
                    ahead = keys + (seen[j + _AHEAD] * key_heads + h) * key_dim * size
                    own, out = queries + 4 * h * shared_by * key_dim, scores + 4 * (h * shared_by * room + j)
                    _score(kind, key_dim, shared_by, own, key, ahead, out, 4 * room)
            for head in range(low * shared_by, high * shared_by):
                for j in range(count, padded):
                    floats(scores)[head * room + j] = -math.inf
                _softmax(scores + 4 * head * room, padded // 8, scale_bits)
                for d in range(value_dim):
                    floats(sums)[head * value_dim + d] = 0
            for j in range(0, count, _TOGETHER):
                for h in range(low, high):
                    reads = values + h * value_bytes, key_heads * value_bytes, listed + 8 * j, 4 * room
                    weights = scores + 4 * (h * shared_by * room + j)
                    _weigh(kind, value_dim, shared_by, reads, weights, sums + 4 * h * shared_by * value_dim)
            start, stop = low * shared_by * value_dim, high * shared_by * value_dim
            target = output + (slot * heads * value_dim + start) * size
            convert(FLOAT32, kind, sums + 4 * start, target, stop - start)
        release(queries)

    return attend
