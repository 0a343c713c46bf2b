"""Loading new weights into the policy's own copy of the model: all of them, or none."""

from pathlib import Path
from typing import Any

from llm_envs.policies.weights import Tensors, Weights, plain_name, tensors_or_folder


def read_weights(weights: Weights, model: Any) -> Tensors:
    """``weights`` under their plain names, once it is sure that they fit and fill ``model``."""
    targets = {plain_name(name): target for name, target in model.state_dict(keep_vars=True).items()}
    source = tensors_or_folder(weights)
    tensors = _read_folder(source, model) if isinstance(source, Path) else source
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


def _read_folder(folder: Path, model: Any) -> Tensors:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder written by save_pretrained")
    return dict(type(model).from_pretrained(folder, dtype=model.dtype, use_safetensors=True).state_dict())
