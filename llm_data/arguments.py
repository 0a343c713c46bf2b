"""Checks of what users pass in, so that a wrong type is named where it enters."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_NUMBER = (float, int, Tensor, np.number)


def require_type(name: str, value: object, kind: Any, wanted: str) -> None:
    """Raise TypeError unless ``value`` is a ``kind``, which ``wanted`` puts in words."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def require_numbers(**values: object) -> None:
    for name, value in values.items():
        require_type(name, value, _NUMBER, "a number")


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


def flat(name: str, value: Any, length: int, unit: str, device: torch.device | None = None) -> Tensor:
    """``as_tensor``, with one value a ``unit``. Any other shape would broadcast in silence."""
    tensor = as_tensor(name, value, device)
    if tensor.shape != (length,):
        raise ValueError(f"{name} must hold one value a {unit}, shape [{length}]; got {list(tensor.shape)}")
    return tensor
