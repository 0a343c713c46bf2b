"""Running a kernel on torch's own OpenMP threads, with which a second pool would fight for the cores."""

import ctypes
import functools
import importlib
import struct
import sys
from collections.abc import Callable
from typing import Any

import torch

KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
"""The dtypes that the kernels read and write. They compute in float32."""
ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
"""Whether this is an x86 without AVX-512, where torch is several times as slow in 16 bits as in 32."""


def readable(x: torch.Tensor) -> bool:
    """Whether a kernel may read ``x`` by address. A subclass or a sparse tensor may have no values there."""
    return type(x) is torch.Tensor and x.is_cpu and x.layout is torch.strided and x.dtype in KINDS


@functools.cache
def bits_of(number: float) -> int:
    """A float32, as the integer in which a kernel takes it."""
    return int.from_bytes(struct.pack("<f", number), "little")


@functools.cache
def openmp() -> Any:
    """The runtime's function that starts a team of threads, or None where the kernels do not run."""
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    # In the order in which torch finds it: a preloaded runtime, as Intel's often is, comes before its own.
    # GNU's, Intel's and LLVM's all have this entry, and the kernels are right however many threads they give.
    libraries = map(ctypes.CDLL, (None, torch._C.__file__))
    parallel = next((one.GOMP_parallel for one in libraries if hasattr(one, "GOMP_parallel")), None)
    if parallel is not None:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel


@functools.cache
def kernel(name: str, dtype: torch.dtype, *constants: int) -> Callable[..., None]:
    """The kernel in the module ``<name>_kernel``, which is compiled for each dtype and set of constants.

    Call it with a number of threads, and then its integer arguments. Each thread gets the same ``task``: a
    counter that starts at 0, and then those numbers.
    """
    from llm_envs.policies.transformers.cpu.simd import compile_task

    module = importlib.import_module(f"{__package__}.{name}_kernel")
    compiled, parallel = compile_task(module.specialised, KINDS[dtype], *constants), openmp()
    address, pack = compiled.address, struct.Struct(f"8x{1 + module.ARGUMENTS}q").pack

    def launch(*arguments: int) -> None:
        parallel(address, pack(*arguments), arguments[0], 0)  # The bytes are new, so the counter may change.

    vars(launch)["code"] = compiled  # The machine code lives as long as this does.
    return launch
