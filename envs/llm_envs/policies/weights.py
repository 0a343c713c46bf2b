"""The forms in which a trainer hands over its weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn

from llm_data.models.parts import unwrap
from llm_data.models.sharding import shards_of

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
    """The folder, or the tensors under their plain names. Nothing is copied."""
    if isinstance(weights, str | os.PathLike):
        folder = Path(weights)
        # PEFT saves an adapter in a subfolder, unless it is called "default".
        named = [] if any(folder.glob("*.safetensors")) else sorted(folder.glob(f"*/{ADAPTER_CONFIG}"))
        if len(named) > 1:
            names = ", ".join(config.parent.name for config in named)
            raise ValueError(f"{folder} holds several adapters ({names}). Pass the subfolder of one")
        return named[0].parent if named else folder
    state = weights.state_dict() if isinstance(weights, nn.Module) else weights
    if not isinstance(state, Mapping):
        raise TypeError(f"Weights are a model, a state dict or a folder, not {type(weights).__name__}")
    if any(hasattr(tensor, "full_tensor") for tensor in state.values()):
        raise ValueError(
            "The weights are sharded. Gather them on every rank, with torch's "
            "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), and pass that."
        )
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
    return hasattr(unwrap(weights), "active_peft_config")


def changes_base_weights(init_lora_weights: object) -> bool:
    """Whether an adapter that PEFT initialises in this way takes part of the base model's weights."""
    return str(init_lora_weights).lower().startswith(("pissa", "olora", "corda", "astra", "loftq", "lora_ga"))


def save_adapter(model: Any, folder: Path) -> Path:
    """Save a PEFT model's active adapter, and return where it is: PEFT gives a named one a subfolder."""
    model = unwrap(model)
    # By default PEFT asks the Hugging Face Hub whether the vocabulary has changed.
    model.save_pretrained(folder, selected_adapters=[model.active_adapter], save_embedding_layers=False)
    return next(folder.rglob(ADAPTER_CONFIG)).parent
