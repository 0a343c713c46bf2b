"""What the kernels are built from. Their loops are numba's, and their vector arithmetic is in LLVM's terms.

numba cannot vectorise a loop that prefetches or reads bfloat16. Vectors here may have any length, and LLVM
splits them into the registers of the processor. An address is an integer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import cgutils
from numba.extending import intrinsic

from llm_data.kernels.jit import LEAN, compile_cached

types: Any = numba.types

FLOAT32, BFLOAT16, FLOAT16 = range(3)  # as in launch.KINDS
LINE = 64
"""The bytes in a cache line."""

FLOAT, INT = ir.FloatType(), ir.IntType(32)
_STORED = ir.FloatType(), ir.IntType(16), ir.HalfType()
_BYTES = ir.IntType(8).as_pointer()


def size_of(kind: int) -> int:
    return 4 if kind == FLOAT32 else 2


class Vectors:
    """Emits operations on vectors of float32."""

    def __init__(self, builder: Any) -> None:
        self.ir = builder

    def at(self, address: Any, index: Any, stride: Any = 1) -> Any:
        """``address + index * stride``, of which the last two may be Python's integers."""
        index, stride = (address.type(x) if isinstance(x, int) else x for x in (index, stride))
        return self.ir.add(address, self.ir.mul(index, stride))

    def loop(self, count: Any) -> Any:
        return cgutils.for_range(self.ir, count)

    def variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.ir, value)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, signature, name), arguments)

    def full(self, value: float, length: int, element: Any = FLOAT) -> Any:
        return ir.VectorType(element, length)([value] * length)

    def from_bits(self, bits: Any) -> Any:
        """``launch.bits_of``, undone, as a vector of one."""
        return self.ir.bitcast(self.ir.trunc(bits, INT), ir.VectorType(FLOAT, 1))

    def load(self, address: Any, length: int, kind: int = FLOAT32, lanes: int = 0) -> Any:
        """``length`` numbers, repeated to fill ``lanes``."""
        lanes = lanes or length
        stored, floats = ir.VectorType(_STORED[kind], length), ir.VectorType(FLOAT, lanes)
        x = self.ir.load(self.ir.inttoptr(address, stored.as_pointer()), align=size_of(kind))
        if kind == BFLOAT16:
            bits = self.ir.zext(self.repeat(x, lanes), ir.VectorType(INT, lanes))
            return self.ir.bitcast(self.ir.shl(bits, self.full(16, lanes, INT)), floats)
        return self.ir.fpext(self.repeat(x, lanes), floats) if kind == FLOAT16 else self.repeat(x, lanes)

    def loader(self, length: int, kind: int) -> Callable[[Any], Any]:
        """``load`` into 8 lanes, for an inner loop. In bfloat16, ``length`` is at least 2."""
        config: Any = numba.config  # A user may have numba compile for a processor without AVX2.
        if kind != BFLOAT16 or config.CPU_NAME or config.CPU_FEATURES is not None or not config.ENABLE_AVX:
            return lambda address: self.load(address, length, kind, 8)
        # One broadcast and one shuffle of bytes. If LLVM could see the order, it would choose three or more.
        b, order = self.ir, [n for i in range(8) for n in (-1, -1, i % length * 2, i % length * 2 + 1)]
        octets = ir.VectorType(ir.IntType(8), 32)
        hidden = b.asm(ir.FunctionType(octets, [octets]), "", "=x,0", [octets(order)], False)

        def load(address: Any) -> Any:
            pairs = b.bitcast(self.load(address, length // 2, FLOAT32, 8), octets)
            return b.bitcast(
                self.call("llvm.x86.avx2.pshuf.b", octets, pairs, hidden), ir.VectorType(FLOAT, 8)
            )

        return load

    def store(self, address: Any, x: Any, kind: int = FLOAT32) -> None:
        """Rounds to the nearest value, and of two to the even one."""
        b, length = self.ir, x.type.count
        stored = ir.VectorType(_STORED[kind], length)
        if kind == BFLOAT16:
            one, shift, half, nan = (self.full(n, length, INT) for n in (1, 16, 0x7FFF, 0x7FC0))
            bits = b.bitcast(x, one.type)
            nearest = b.lshr(b.add(b.add(bits, half), b.and_(b.lshr(bits, shift), one)), shift)
            x = b.trunc(b.select(b.fcmp_unordered("uno", x, x), nan, nearest), stored)
        elif kind == FLOAT16:
            x = b.fptrunc(x, stored)
        b.store(x, b.inttoptr(address, stored.as_pointer()), align=size_of(kind))

    def prefetch(self, address: Any, size: int) -> None:
        for offset in range(0, size, LINE):
            line = self.ir.inttoptr(self.at(address, offset), _BYTES)
            self.call("llvm.prefetch.p0", ir.VoidType(), line, INT(0), INT(3), INT(1))  # data to read soon

    def pick(self, x: Any, lanes: Sequence[int]) -> Any:
        return self.ir.shuffle_vector(x, x, ir.VectorType(INT, len(lanes))(list(lanes)))

    def repeat(self, x: Any, length: int) -> Any:
        return self.pick(x, [lane % x.type.count for lane in range(length)])

    def join(self, parts: Sequence[Any]) -> Any:
        lanes = [self.ir.extract_element(x, INT(lane)) for x in parts for lane in range(x.type.count)]
        joined = self.full(0, len(lanes))
        for index, lane in enumerate(lanes):
            joined = self.ir.insert_element(joined, lane, INT(index))
        return joined

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)

    def dot(self, a: Sequence[Any], b: Sequence[Any]) -> Any:
        """The sum of the products of two lists of vectors, as a vector of one."""
        total = self.ir.fmul(a[0], b[0])
        for x, y in zip(a[1:], b[1:], strict=True):
            total = self.multiply_add(x, y, total)
        return self.fold(total, self.ir.fadd)

    def fold(self, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Combine the lanes, whose number is a power of 2, into a vector of one."""
        while (half := x.type.count // 2) > 0:
            x = combine(self.pick(x, range(half)), self.pick(x, range(half, 2 * half)))
        return x


def inlined(constants: int = 0, result: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Let kernels call ``emit(vectors, *arguments)``. Its first ``constants`` arguments are Python's ints."""

    def decorate(emit: Callable[..., Any]) -> Any:
        @functools.wraps(emit)
        def typed(typing: Any, *given: Any) -> Any:
            known = [x.literal_value for x in given[:constants]]

            def generate(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> Any:
                return emit(Vectors(builder), *known, *arguments[constants:])

            return result(*given[:constants], *map(types.unliteral, given[constants:])), generate

        return intrinsic(prefer_literal=True)(typed)

    return decorate


@inlined(result=types.int64)
def take_ticket(v: Vectors, task: Any) -> Any:
    """Add one to the counter that the threads share, and return what it was."""
    return v.ir.atomic_rmw("add", task, ir.IntType(64)(1), "monotonic")


@inlined(result=types.int64)
def allocate(v: Vectors, size: Any) -> Any:
    """Memory that starts at a cache line."""
    lines = v.ir.and_(v.at(size, LINE), size.type(-LINE))
    return v.ir.ptrtoint(v.call("aligned_alloc", _BYTES, size.type(LINE), lines), size.type)


@inlined()
def release(v: Vectors, address: Any) -> None:
    v.call("free", ir.VoidType(), v.ir.inttoptr(address, _BYTES))


@inlined(constants=2)
def convert(v: Vectors, from_kind: int, to_kind: int, source: Any, target: Any, count: Any) -> None:
    """Copy ``count`` numbers, a multiple of 8."""
    with v.loop(v.ir.lshr(count, count.type(3))) as loop:
        x = v.load(v.at(source, loop.index, 8 * size_of(from_kind)), 8, from_kind)
        v.store(v.at(target, loop.index, 8 * size_of(to_kind)), x, to_kind)


def _pointer_to(element: Any) -> Any:
    def cast(v: Vectors, address: Any) -> Any:
        stored = FLOAT if element == types.float32 else ir.IntType(element.bitwidth)
        return v.ir.inttoptr(address, stored.as_pointer())

    return inlined(result=types.CPointer(element))(cast)


floats, int64s, int32s, flags = map(_pointer_to, (types.float32, types.int64, types.int32, types.uint8))


def compile_task(specialised: Callable[..., Any], *constants: int) -> Any:
    """``specialised(*constants)``, as a C function of a pointer to int64."""
    function = specialised(*constants)
    function.__name__ += "".join(f"_{constant}" for constant in constants)  # Each has its own cache file.
    options = {name: LEAN[name] for name in ("_nrt", "error_model")}
    return compile_cached("cfunc", function, options, types.void(types.CPointer(types.int64)))
