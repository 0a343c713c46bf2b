"""Loading new weights into the policy's own copy of the model: all of them, or none."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from llm_envs.policies.protocol import Weights

_WRAPPERS = ("module.", "_orig_mod.")


def unwrap(model: Any) -> Any:
    """The model inside ``torch.compile`` and ``DistributedDataParallel``."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    return unwrap(model._orig_mod) if hasattr(model, "_orig_mod") else model


def read_weights(weights: Weights, model: Any) -> dict[str, torch.Tensor]:
    """``weights`` under the names that ``model`` uses, once it is sure that they fit and fill it."""
    targets = model.state_dict(keep_vars=True)
    tensors = {_own_name(name, targets): tensor for name, tensor in _state_dict(weights, model).items()}
    for name, tensor in tensors.items():
        if name not in targets:
            raise ValueError(f"The new weights hold {name!r}, which the policy's model does not have")
        if tensor.shape != targets[name].shape:
            raise ValueError(
                f"{name!r} has shape {tuple(tensor.shape)} in the new weights, "
                f"but {tuple(targets[name].shape)} in the policy's model"
            )
    filled = {id(targets[name]) for name in tensors}  # Tied weights need only one of their names.
    if missing := [name for name, target in targets.items() if id(target) not in filled]:
        raise ValueError(
            f"The new weights lack {len(missing)} of the model's tensors, such as {missing[0]!r}"
        )
    return tensors


def _state_dict(weights: Weights, model: Any) -> Mapping[str, torch.Tensor]:
    if isinstance(weights, str | os.PathLike):
        if not Path(weights).is_dir():
            raise FileNotFoundError(f"{weights} is not a folder written by save_pretrained")
        weights = type(model).from_pretrained(weights, dtype=model.dtype, use_safetensors=True)
    if isinstance(weights, nn.Module):
        return weights.state_dict()
    if not isinstance(weights, Mapping):
        raise TypeError(f"Weights are a model, a state dict or a folder, not {type(weights).__name__}")
    return weights


def _own_name(name: str, targets: Mapping[str, Any]) -> str:
    while name not in targets and name.startswith(_WRAPPERS):
        name = name.partition(".")[2]
    return name
