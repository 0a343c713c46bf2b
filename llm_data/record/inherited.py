"""What ``Trajectories`` may inherit from TensorClass.

TensorClass brings some 400 methods that treat every tensor alike. On flat values and offsets most of them
would give nonsense without a word, so each one that is not listed here, or rewritten for rows, raises.
"""

import inspect
from collections.abc import Callable, Collection
from typing import Any, NoReturn

_SAFE = frozenset(
    {
        *("keys", "items", "values", "get", "entry_class", "non_tensor_items", "bytes", "dim"),
        *("to_dict", "from_dict", "to_tensordict", "from_tensordict", "state_dict"),
        *("dumps", "memmap", "memmap_", "share_memory_", "record_stream"),
        *("lock_", "unlock_", "data_ptr", "clear_refs_for_compile_"),
    }
)
_OPERATORS = "add sub mul truediv pow and or xor".split()  # noqa: SIM905
_DUNDERS = [
    *(f"__{prefix}{name}__" for name in _OPERATORS for prefix in ("", "r", "i")),
    *("__neg__", "__abs__", "__invert__", "__lt__", "__le__", "__gt__", "__ge__"),
    *("__setitem__", "__delitem__", "__delattr__"),
]


def refuse(name: str) -> NoReturn:
    raise TypeError(
        f"Trajectories do not support {name}: their rows differ in length. Index, split or cat the rows, "
        "work on a part such as batch.tokens, or convert with batch.to_padded(pad_id)."
    )


def forbid_unsafe(cls: type, own: Collection[str]) -> None:
    """Replace each public method of ``cls`` that is neither safe nor in ``own`` with one that raises."""

    def refusal(name: str) -> Callable[..., NoReturn]:
        def method(*args: Any, **kwargs: Any) -> NoReturn:
            refuse(name)

        return method

    public = [name for name in dir(cls) if not name.startswith(("_", "is_"))]
    for name in [*public, *_DUNDERS]:
        if name not in _SAFE and name not in own and not isinstance(_static(cls, name), property):
            setattr(cls, name, refusal(name))


def defined_in(cls: type, module: str) -> set[str]:
    """The methods of ``cls`` that were written in ``module``."""
    return {name for name in vars(cls) if getattr(_static(cls, name), "__module__", None) == module}


def _static(cls: type, name: str) -> Any:
    return inspect.getattr_static(cls, name, None)
