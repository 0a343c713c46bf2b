"""RMS normalisation, in the two forms of ``llm_data.models.norms``."""

from collections.abc import Callable
from typing import Any

from llm_envs.policies.transformers.cpu.simd import FLOAT, Vectors, inlined, size_of, take_ticket

ARGUMENTS = 6


@inlined(constants=2)
def _normalise(
    v: Vectors, kind: int, centred: int, x: Any, weight: Any, y: Any, width: Any, epsilon: Any
) -> None:
    eights, step, squares = v.ir.lshr(width, width.type(3)), 8 * size_of(kind), v.variable(v.full(0, 8))
    with v.loop(eights) as loop:
        part = v.load(v.at(x, loop.index, step), 8, kind)
        v.ir.store(v.multiply_add(part, part, v.ir.load(squares)), squares)
    total = v.fold(v.ir.load(squares), v.ir.fadd)
    mean = v.ir.fdiv(total, v.ir.bitcast(v.ir.sitofp(width, FLOAT), total.type))
    root = v.call("llvm.sqrt.v1f32", mean.type, v.ir.fadd(mean, v.from_bits(epsilon)))
    scale = v.repeat(v.ir.fdiv(v.full(1, 1), root), 8)
    with v.loop(eights) as loop:
        source, factor, target = (v.at(address, loop.index, step) for address in (x, weight, y))
        normal, weights = v.ir.fmul(v.load(source, 8, kind), scale), v.load(factor, 8, kind)
        if centred:
            weights = v.ir.fadd(weights, v.full(1, 8))
        else:
            v.store(target, normal, kind)
            normal = v.load(target, 8, kind)
        v.store(target, v.ir.fmul(normal, weights), kind)


def specialised(kind: int, centred: int) -> Callable[[Any], None]:
    size = size_of(kind)

    def normalise(task: Any) -> None:
        """``width`` is a multiple of 8."""
        threads, x, weight, y, rows, width = task[1], task[2], task[3], task[4], task[5], task[6]
        for _ in range(threads):
            share = take_ticket(task)
            for row in range(share * rows // threads, min((share + 1) * rows // threads, rows)):
                _normalise(
                    kind, centred, x + row * width * size, weight, y + row * width * size, width, task[7]
                )

    return normalise
