"""Tree attention as transformers sees it: a mask function and an attention function under one name."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from llm_data.extras import require
from llm_data.precision import matmul_dtype
from llm_data.scoring.attention import flash, flex, tiles
from llm_data.scoring.attention.tree import Options, TreeMask

NAME = "llm_data_tree"
current_tree: ContextVar[TreeMask] = ContextVar("current_tree")
"""The tree of the forward pass under way. Masks are made once, before the layers, so only they read it."""

_UNUSED_TENSORS = ("position_ids", "cache_position")


class IsolatedTreeMask(TreeMask):
    """A tree whose queries are handed only the keys that they see, since a masked NaN would still spread."""


@functools.cache
def register() -> None:
    transformers = require("transformers", "transformers")
    transformers.AttentionInterface.register(NAME, torch.compiler.disable(_attention))
    transformers.AttentionMaskInterface.register(NAME, torch.compiler.disable(_mask))


def _mask(
    mask_function: Callable[..., Tensor], kv_length: int, device: torch.device, **kwargs: Any
) -> TreeMask:
    """Apply the model's own rule (causal, sliding, chunked) to true positions in place of slots."""
    tree = current_tree.get()
    if kwargs.get("use_vmap") or kv_length != len(tree.ends):
        raise NotImplementedError("it adds keys or mask rules of its own")
    if mask_function is require("transformers.masking_utils", "transformers").causal_mask_function:
        return tree
    earliest = _earliest_seen(mask_function, int(tree.positions.max()) + 1, device)
    return type(tree)(tree.ends, tree.positions, earliest[tree.positions]) if earliest.any() else tree


def _earliest_seen(sees: Callable[..., Tensor], length: int, device: torch.device) -> Tensor:
    """For each position of a row, the first one that it sees, by bisection."""
    query = torch.arange(length, device=device)
    zero = query.new_zeros(1)
    low, high = torch.zeros_like(query), query
    for _ in range(length.bit_length()):
        middle = (low + high) // 2
        seen = sees(zero, zero, query, middle)
        low, high = torch.where(seen, low, middle + 1), torch.where(seen, middle, high)
    return high.cpu()


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, TreeMask) or key.shape[2] != len(attention_mask.ends):
        raise NotImplementedError(f"{type(module).__name__} does not use the mask as it is given")
    options = _options(query, kwargs)
    dtype = matmul_dtype(value)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if isinstance(attention_mask, IsolatedTreeMask):
        return tiles.attend(query, key, value, attention_mask, options, tile=1), None
    if flash.supports(query, value, attention_mask, options):
        return flash.attend(query, key, value, attention_mask, options), None
    attend = flex.attend if flex.supports(query, value, options) else tiles.attend
    return attend(query, key, value, attention_mask, options), None


def _options(query: Tensor, kwargs: dict[str, Any]) -> Options:
    """Read a layer's keywords. A window is not among them: as in the model, the mask decides it."""
    sinks = kwargs.pop("s_aux", None)
    unknown = [name for name, x in kwargs.items() if isinstance(x, Tensor) and name not in _UNUSED_TENSORS]
    if unknown:
        raise NotImplementedError(f"its attention takes {' and '.join(unknown)}")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    return Options(scale, kwargs.get("softcap"), kwargs.get("dropout", 0.0), sinks)
