"""A model under FSDP2: its shards, and a plain twin of it that holds whole tensors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from llm_data.models.parts import ModelParts, fsdp_units, unwrap
from llm_data.models.twin import twin

_HOOKS = ("forward_pre", "forward", "state_dict_pre", "load_state_dict_pre", "load_state_dict_post")


class Shard(NamedTuple):
    """A parameter as the optimizer sees it, and the dtype and device in which FSDP2 computes with it."""

    tensor: Any
    dtype: torch.dtype
    device: torch.device


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "full_tensor")


def is_sharded(model: nn.Module) -> bool:
    """Whether its weights are spread over ranks, by FSDP2 or in any other way."""
    return bool(fsdp_units(model.modules())) or any(map(is_dtensor, model.parameters())) or _has_fsdp1(model)


def shards_of(model: nn.Module) -> dict[int, Shard]:
    """The shard behind each of FSDP2's parameters, by the id of what its module holds now.

    That is a gathered copy after a forward pass that does not reshard. This leaves such copies in place,
    because a rank that dropped one alone would be the only one to gather it again.
    """
    shards = {}
    for one in _managed(model):
        shard, held = one.sharded_param, getattr(one._module_info.module, one._module_info.param_name)
        dtype = (shard.is_floating_point() and one.mp_policy.param_dtype) or shard.dtype
        shards[id(held)] = Shard(shard, dtype, one.device)
    return shards


def require_fsdp2_alone(model: nn.Module) -> None:
    """Refuse a model whose forward pass would need other ranks even with whole weights."""
    if _has_fsdp1(model):
        raise TypeError("The model is sharded by FSDP1. Shard it with fully_shard (FSDP2) instead.")
    shards = shards_of(model)
    outside = any(is_dtensor(p) and id(p) not in shards for p in model.parameters())
    if outside or any(one.is_dtensor for one in _managed(model)):
        raise TypeError(
            "The model is split by tensor or expert parallelism, so each of its passes needs all the ranks. "
            "Shard it with fully_shard alone, or sample with vLLM."
        )
    if any(shard.tensor.is_meta for shard in shards.values()):
        raise ValueError("The sharded model is on the meta device. Load its weights first.")


def whole(tensor: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """All of a tensor. If it is sharded, every rank must call this, and gathers it on its ``device``."""
    with torch.inference_mode(False), torch.no_grad():
        gathered: Tensor = tensor.detach().to(device, dtype).full_tensor() if is_dtensor(tensor) else tensor
    return gathered


def unsharded_twin(model: nn.Module, replace: Callable[[Tensor], Tensor]) -> Any:
    """A twin with ``replace(t)`` for each tensor, whose passes involve no other rank.

    It casts between modules as the model's mixed-precision policy does, except that logits are not rounded.
    """
    copy = twin(model)
    head = ModelParts(copy).head
    units = {
        name.replace("._orig_mod", ""): m for name, m in unwrap(model).named_modules() if fsdp_units([m])
    }
    for name, module in copy.named_modules():
        state = vars(module)
        policy = units[name]._get_fsdp_state()._mp_policy if name in units else None
        for kind in ("_parameters", "_buffers"):
            state[kind] = {key: None if t is None else replace(t) for key, t in state[kind].items()}
        for kind in (f"_{hooks}_hooks" for hooks in _HOOKS):
            state[kind] = type(state[kind])(item for item in state[kind].items() if not _is_fsdps(item[1]))
        if fsdp_units([module]):
            module.__class__ = type(module).__bases__[-1]  # FSDP2 made a subclass of the module's own.
        if policy is not None and policy.param_dtype and policy.cast_forward_inputs:
            state["_forward_pre_hooks_with_kwargs"] = state["_forward_pre_hooks_with_kwargs"].copy()
            cast = functools.partial(_cast_inputs, policy.param_dtype)
            module.register_forward_pre_hook(cast, prepend=True, with_kwargs=True)
        if policy is not None and policy.output_dtype and head not in module.modules():
            module.register_forward_hook(functools.partial(_cast_output, policy.output_dtype))
    return copy


def _managed(model: nn.Module) -> list[Any]:
    """FSDP2's records of the parameters. A unit of several modules gives its own once for each."""
    states = [unit._get_fsdp_state() for unit in fsdp_units(model.modules())]
    groups = [getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states]
    return [one for some in groups for group in some if group is not None for one in group.fsdp_params]


def _has_fsdp1(model: nn.Module) -> bool:
    return any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules())


def _is_fsdps(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast_output(dtype, module, args, (args, kwargs))


def _cast_output(dtype: torch.dtype, module: nn.Module, args: Any, output: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, output)
