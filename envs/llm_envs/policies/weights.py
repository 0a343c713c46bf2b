"""The forms in which a trainer hands over its weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import torch
from torch import nn

from llm_data.models.parts import unwrap
from llm_data.models.sharding import is_dtensor, shards_of

Weights: TypeAlias = nn.Module | Mapping[str, torch.Tensor] | str | os.PathLike[str]
"""A model, its state dict, or a folder written by ``save_pretrained``."""

Tensors: TypeAlias = dict[str, torch.Tensor]

ADAPTER_CONFIG = "adapter_config.json"

_ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter", "scaling")


def fingerprint(model: nn.Module, *, addresses: bool = False) -> object:
    """Changes when the model is trained or loaded, or has its PEFT adapters switched.

    Version counters miss writes through ``.data`` and by some fused optimizers, so values are sampled too.
    Of a sharded model, this process's shards are read. None means that the weights are not in memory.
    With ``addresses``, it also changes when the weights are moved.
    """
    states = [vars(module) for module in model.modules()]
    own = {id(p): p for state in states for p in state["_parameters"].values() if p is not None}
    own |= {key: shard.tensor for key, shard in shards_of(model).items()}
    parameters = [getattr(p, "_local_tensor", p) for p in own.values()]
    if not parameters or any(p.is_meta for p in parameters):
        return None
    with torch.no_grad():
        samples = [p.flatten()[:: p.numel() // 7 + 1] for p in parameters]
        if len({(p.device, p.dtype) for p in parameters}) > 1:
            samples = [sample.to(parameters[0].device, torch.float32) for sample in samples]
        values = torch.cat(samples).float().cpu().numpy().tobytes()
    writes = [0 if p.is_inference() else p._version for p in own.values()]
    switches = [repr(state[name]) for state in states for name in _ADAPTER_SWITCHES if name in state]
    return writes, switches, values, [p.data_ptr() for p in parameters] if addresses else []


def tensors_or_folder(weights: Weights) -> Tensors | Path:
    """The folder, or the tensors, which must be whole."""
    if (folder := folder_of(weights)) is not None:
        return folder
    state = state_of(weights)
    if any(map(is_dtensor, state.values())):
        raise ValueError(
            "The weights are sharded, but the policy's model is not. Make it from the sharded one."
        )
    return state


def folder_of(weights: Weights) -> Path | None:
    if not isinstance(weights, str | os.PathLike):
        return None
    folder = Path(weights)
    # PEFT saves an adapter in a subfolder, unless it is called "default".
    named = [] if any(folder.glob("*.safetensors")) else sorted(folder.glob(f"*/{ADAPTER_CONFIG}"))
    if len(named) > 1:
        names = ", ".join(config.parent.name for config in named)
        raise ValueError(f"{folder} holds several adapters ({names}). Pass the subfolder of one")
    return named[0].parent if named else folder


@torch.inference_mode(False)  # in which a shard cannot be detached
def state_of(weights: Weights) -> Tensors:
    """The tensors of a model or a state dict, under their plain names. Nothing is copied."""
    state = weights.state_dict() if isinstance(weights, nn.Module) else weights
    if not isinstance(state, Mapping):
        raise TypeError(f"Weights are a model, a state dict or a folder, not {type(weights).__name__}")
    return {plain_name(name): tensor.detach() for name, tensor in state.items()}


def plain_name(name: str) -> str:
    """A tensor's name without what ``torch.compile``, ``checkpoint_wrapper`` and DDP put in it."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "").removeprefix("module.")


def safetensors_files(folder: Path) -> list[Path]:
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise FileNotFoundError(f"{folder} holds no .safetensors file. Write it with save_pretrained.")
    return files


def is_peft_model(weights: object) -> bool:
    return hasattr(unwrap(weights), "active_peft_config")


def changes_base_weights(init_lora_weights: object) -> bool:
    """Whether an adapter that PEFT initialises in this way takes part of the base model's weights."""
    return str(init_lora_weights).lower().startswith(("pissa", "olora", "corda", "astra", "loftq", "lora_ga"))
