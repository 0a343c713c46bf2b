"""A LoRA layer without PEFT's look-ups, which in a decoding step take longer than the adapter's arithmetic.

The adapter is not merged into the weight, because that would copy every weight and round it.
"""

import weakref
from collections.abc import Callable
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn

_PEFTS = "peft.tuners.lora.layer", "Linear.forward"


def direct_lora(module: Any) -> Callable[..., Tensor] | None:
    """A faster forward for ``module``, if it is PEFT's linear layer with one plain adapter and no hooks."""
    own = type(module).forward
    if "lora_A" not in module._modules or (own.__module__, own.__qualname__) != _PEFTS:
        return None
    active = [name for name in module.active_adapters if name in module.lora_A]
    if len(active) != 1 or module.disable_adapters or module.merged:
        return None
    if active[0] in getattr(module, "lora_variant", active):  # such as DoRA
        return None
    (name,), base, scaling, layer = active, module.base_layer, module.scaling, weakref.ref(module)
    a, b, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
    if {type(base), type(a), type(b), type(dropout)} - {nn.Linear, nn.Dropout, nn.Identity}:
        return None
    if any(x._forward_hooks or x._forward_pre_hooks or "forward" in vars(x) for x in (base, a, b, dropout)):
        return None
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return None
    down, up, bias = a.weight, b.weight, b.bias

    def forward(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs:  # such as the adapter for each row
            return cast(Tensor, own(layer(), x, *args, **kwargs))
        change = F.linear(F.linear(x if x.dtype is down.dtype else x.to(down.dtype), down), up, bias)
        result: Tensor = base.forward(x)
        return result.add_(change, alpha=scaling[name])

    return forward
