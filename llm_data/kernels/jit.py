"""The one way that the library compiles a CPU kernel."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

LEAN: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
"""Leave out reference counts, checks for division by zero and an entry point for C: all slow to compile."""


def kernel(function: Callable[P, R], **options: Any) -> Callable[P, R]:
    """Compile ``function`` with numba on its first call, cached on disk and releasing the GIL.

    Importing numba takes longer than importing the rest of the library, so that waits for the first call
    too. The price is that one kernel cannot call another. ``options`` go to numba.

    A kernel takes NumPy arrays, checks no bounds and cannot allocate: its caller passes the arrays to fill.
    Users wait for the compiler, so write plain loops over numbers, and pass one set of types.
    """
    compiled: Callable[P, R] | None = None

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal compiled
        if compiled is not None:
            return compiled(*args, **kwargs)
        with _no_garbage_collection():
            compiled = _jit(function, {"nogil": True, **LEAN, **options})
            return compiled(*args, **kwargs)

    return call


def _jit(function: Callable[P, R], options: dict[str, Any]) -> Callable[P, R]:
    import numba

    njit: Callable[..., Callable[P, R]] = numba.njit
    try:
        return njit(function, cache=True, **options)
    except RuntimeError:  # numba found no folder that it may write its cache to
        return njit(function, **options)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The compiler's short-lived objects would set off full collections, which are slow beside torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
