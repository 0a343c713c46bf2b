"""Checks of what users pass in, so that a wrong type is named where it enters."""

import inspect
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

_NUMBER = (float, int, Tensor, np.number)


def require_type(name: str, value: object, kind: Any, wanted: str) -> None:
    """Raise TypeError unless ``value`` is a ``kind``, which ``wanted`` puts in words."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def require_numbers(**values: object) -> None:
    for name, value in values.items():
        require_type(name, value, _NUMBER, "a number")


def list_of(name: str, values: Iterable[T], kind: type[T]) -> list[T]:
    """``values`` as a list, once each is sure to be a ``kind``."""
    require_type(name, values, Iterable, f"a list of {kind.__name__}")
    listed = list(values)
    for index, value in enumerate(listed):
        require_type(f"{name}[{index}]", value, kind, kind.__name__)
    return listed


def as_tensor(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    """A tensor as it is, or a list or an array of numbers as a new one on ``device``."""
    if isinstance(value, Tensor):
        return value
    require_type(name, value, (list, tuple, range, np.ndarray), "a tensor, an array or a list of numbers")
    try:  # through NumPy, which refuses a list of tensors whose gradients torch would drop
        tensor = torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be one tensor, or hold plain numbers ({error})") from None
    from_floats = tensor.is_floating_point() and not isinstance(value, np.ndarray)
    return tensor.to(device, torch.get_default_dtype() if from_floats else None)


def one_each(name: str, value: Any, like: Tensor, unit: str = "token", *, trailing: bool = False) -> Tensor:
    """``as_tensor``, as long as the flat tensor ``like``. Any other shape would broadcast in silence.

    With ``trailing``, each of its entries may have dimensions of its own.
    """
    tensor = as_tensor(name, value, like.device)
    if (tensor.shape[:1] if trailing else tensor.shape) != like.shape:
        wanted = f"[{len(like)}{', ...' if trailing else ''}]"
        raise ValueError(f"{name} must hold one value a {unit}, shape {wanted}; got {list(tensor.shape)}")
    return tensor


def as_offsets(value: Any, values: Tensor) -> Tensor:
    """Offsets into ``values``, on their device. With both on a GPU, no check waits for it."""
    offsets = as_tensor("offsets", value)
    if offsets.ndim != 1 or not offsets.numel() or offsets.is_floating_point():
        raise ValueError(f"offsets must be B + 1 integers; got {offsets.dtype} {list(offsets.shape)}")
    if offsets.is_cpu or values.is_cpu:  # the CPU kernels check no bounds
        bounds, total = offsets.tolist(), len(values)  # for a batch's few rows, quicker than any tensor op
        if bounds[0] != 0 or bounds[-1] != total or bounds != sorted(bounds):
            raise ValueError(f"offsets must rise from 0 to the {total} values; got {np.array(bounds)}")
    return offsets.to(values.device, torch.int64)


def require_call(name: str, function: Any, *arguments: str) -> None:
    """Raise TypeError unless ``function`` takes these positional arguments: now, and not hours into a run."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        raise TypeError(f"{name} must be a function of ({', '.join(arguments)}): {error}") from None
    except ValueError:  # Some built-in functions have no signature.
        pass


def require_tokenizer(tokenizer: Any) -> None:
    if not (hasattr(tokenizer, "decode") and hasattr(tokenizer, "__len__")):
        raise TypeError(
            "tokenizer must be a tokenizer, as AutoTokenizer.from_pretrained(name) gives, "
            f"not {type(tokenizer).__name__}"
        )
