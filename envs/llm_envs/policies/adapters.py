"""A PEFT model's two ways to an engine: as its adapter alone, or merged into its base weights."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from llm_data.models.parts import unwrap
from llm_data.models.sharding import unsharded_twin
from llm_envs.policies.weight_stream import WeightStream
from llm_envs.policies.weights import ADAPTER_CONFIG, Tensors, plain_name, state_of


def adapter_stream(model: Any) -> WeightStream:
    """The active adapter's tensors, and the biases, which an adapter may train too."""
    parts = {unwrap(model).active_adapter, "bias"}
    state = unwrap(model).state_dict()
    return WeightStream(
        {name: t for name, t in state.items() if not parts.isdisjoint(name.split("."))}, model
    )


def save_adapter(model: Any, stream: WeightStream, folder: Path) -> Path:
    """Save the active adapter, and return where it is: PEFT gives a named one a subfolder."""
    model = unwrap(model)
    model.save_pretrained(
        folder,
        selected_adapters=[model.active_adapter],
        state_dict=model.state_dict() | dict(stream),
        save_embedding_layers=False,  # Or PEFT asks the Hugging Face Hub whether the vocabulary has changed.
    )
    return next(folder.rglob(ADAPTER_CONFIG)).parent


def merged_stream(model: Any) -> WeightStream:
    """The tensors that ``merge_and_unload`` would leave. The model stays as it is."""
    model = unwrap(model)
    base = model.get_base_model()
    adapted = dict(_adapted_modules(base, ""))
    _require_mergeable(model, base, list(adapted.values()))

    def merge(bucket: Tensors) -> Tensors:
        for prefix, module in adapted.items():
            names = [name for name in bucket if name.startswith(prefix)]
            if own := {name.removeprefix(prefix): bucket.pop(name) for name in names}:
                bucket |= _merged(module, own).state_dict(prefix=prefix)
        return bucket

    stream = WeightStream(state_of(base), model)
    stream.steps.append(merge)
    return stream


def _adapted_modules(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost of PEFT's wrappers, each with the start of its tensors' names."""
    if "base_layer" in module._modules or "original_module" in module._modules:
        yield plain_name(path), module
    else:
        for name, child in module.named_children():
            yield from _adapted_modules(child, f"{path}{name}.")


def _require_mergeable(model: Any, base: Any, adapted: list[Any]) -> None:
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    if model.active_peft_config.is_prompt_learning:
        cause = "it learns a prompt, and no weights"
    elif getattr(base.config, "quantization_config", None):
        cause = "the model is quantized"
    elif getattr(base.config, "tie_word_embeddings", False) and any(end in adapted for end in ends):
        cause = "it changes the embedding or the head, which are one tensor in vLLM"
    else:
        return
    raise ValueError(f"vLLM was started without enable_lora, and the adapter cannot be merged, as {cause}")


def _merged(module: nn.Module, tensors: Tensors) -> Any:
    """PEFT's own merge, on a copy of the module that holds ``tensors``."""
    names = {id(tensor): name for name, tensor in module.state_dict(keep_vars=True).items()}

    def replace(tensor: Tensor) -> Tensor:
        name = names.get(id(tensor))
        return tensor if name is None else nn.Parameter(tensors[name].clone(), requires_grad=False)

    twin = unsharded_twin(module, replace)
    for inner in twin.modules():  # A merge writes to these, which a twin shares.
        for name in vars(inner).keys() & {"merged_adapters", "_caches"}:
            vars(inner)[name] = copy.copy(vars(inner)[name])
    merge = not (twin.disable_adapters or getattr(twin, "merged", False))
    if hasattr(type(twin), "unload_and_optionally_merge_module"):
        return twin.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
    if merge:
        twin.merge()
    return twin.get_base_layer()
