"""The one way that the library compiles a CPU kernel."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def kernel(function: Callable[P, R], **options: Any) -> Callable[P, R]:
    """Compile ``function`` with numba on its first call, cached on disk and releasing the GIL.

    Importing numba takes longer than importing the rest of the library, so that waits for the first call
    too. The price is that one kernel cannot call another. Kernels take NumPy arrays and check no bounds.
    ``options`` go to numba.
    """

    @functools.cache
    def compiled() -> Any:
        import numba

        try:
            return numba.njit(function, cache=True, nogil=True, **options)
        except RuntimeError:  # numba found no folder that it may write its cache to
            return numba.njit(function, nogil=True, **options)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        result: R = compiled()(*args, **kwargs)
        return result

    return call
