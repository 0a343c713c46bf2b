"""The forms in which a trainer hands over its weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch

Weights: TypeAlias = torch.nn.Module | Mapping[str, torch.Tensor] | str | os.PathLike[str]
"""A model, its state dict, or a folder written by ``save_pretrained``."""

Tensors: TypeAlias = dict[str, torch.Tensor]

ADAPTER_CONFIG = "adapter_config.json"


def tensors_or_folder(weights: Weights) -> Tensors | Path:
    """The folder, or the tensors under their plain names. Nothing is copied."""
    if isinstance(weights, str | os.PathLike):
        return Path(weights)
    state = weights.state_dict() if isinstance(weights, torch.nn.Module) else weights
    if not isinstance(state, Mapping):
        raise TypeError(f"Weights are a model, a state dict or a folder, not {type(weights).__name__}")
    return {plain_name(name): tensor.detach() for name, tensor in state.items()}


def plain_name(name: str) -> str:
    """A tensor's name without what ``torch.compile`` and ``DistributedDataParallel`` put in it."""
    return name.replace("_orig_mod.", "").removeprefix("module.")


def safetensors_files(folder: Path) -> list[Path]:
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise FileNotFoundError(f"{folder} holds no .safetensors file. Write it with save_pretrained.")
    return files


def is_peft_model(weights: object) -> bool:
    return hasattr(weights, "active_peft_config")


def save_adapter(model: Any, folder: Path) -> Path:
    """Save a PEFT model's active adapter, and return where it is: PEFT gives a named one a subfolder."""
    # By default PEFT asks the Hugging Face Hub whether the vocabulary has changed.
    model.save_pretrained(folder, selected_adapters=[model.active_adapter], save_embedding_layers=False)
    return next(folder.rglob(ADAPTER_CONFIG)).parent
