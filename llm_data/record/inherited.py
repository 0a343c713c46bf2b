"""What ``Trajectories`` may inherit from TensorClass, and what torch may do with them.

TensorClass brings some 400 methods that treat every tensor alike. On flat values and offsets most of them
would give nonsense without a word, so each one that is not listed here, or rewritten for rows, raises.
"""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from torch.utils.data._utils.collate import default_collate_fn_map

_SAFE = frozenset(
    {
        *("keys", "items", "values", "get", "entry_class", "non_tensor_items", "bytes", "dim"),
        *("to_dict", "from_dict", "to_tensordict", "from_tensordict", "state_dict"),
        *("dumps", "memmap", "memmap_", "share_memory_", "record_stream"),
        *("lock_", "unlock_", "data_ptr", "clear_refs_for_compile_"),
    }
)
_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor")
_DUNDERS = [
    *(f"__{prefix}{name}__" for name in _OPERATORS for prefix in ("", "r", "i")),
    *("__neg__", "__abs__", "__invert__", "__lt__", "__le__", "__gt__", "__ge__"),
    *("__setitem__", "__delitem__", "__delattr__"),
]


def act_on_rows_only(cls: Any) -> None:
    """Make torch's functions and DataLoader use the class's own methods, and its unsafe methods raise."""
    public = [name for name in dir(cls) if not name.startswith(("_", "is_"))]
    for name in [*public, *_DUNDERS]:
        member = inspect.getattr_static(cls, name, None)
        own = getattr(member, "__module__", None) == cls.__module__
        if not (own or name in _SAFE or isinstance(member, property)):
            setattr(cls, name, _refusal(name))
    cls.__torch_function__ = classmethod(_torch_function)
    default_collate_fn_map[cls] = lambda rows, **_: rows if isinstance(rows, cls) else cls.cat(rows)


def require_row_dim(dim: int) -> None:
    if dim != 0:
        raise ValueError(f"Trajectories have only rows, dim 0, and no dim {dim}")


def _torch_function(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name = {"concat": "cat", "concatenate": "cat"}.get(func.__name__, func.__name__)
    on_rows = name in ("cat", "split", "chunk", "unbind", "clone")
    method = getattr(cls, name) if on_rows else _refusal(f"torch.{name}")
    return method(*args, **(kwargs or {}))


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"Trajectories do not support {name}: their rows differ in length. Index, split or cat the rows, "
            "work on a part such as batch.tokens, or convert with batch.to_padded(pad_id)."
        )

    return refuse
