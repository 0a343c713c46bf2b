"""Faster linear layers and experts on a CPU.

With a few rows of input, a layer's cost should be that of reading its weights once. BLAS first repacks
them, and so takes about twice as long. In bfloat16 it is far slower still, unless the processor has
instructions for that. torch's packed layers gain little, and copy every weight after each update.
"""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from llm_envs.policies.transformers.cpu.launch import ONLY_AVX2, kernel, openmp, readable

MIN_WEIGHTS = 1 << 16  # Smaller layers stay in the processor's cache, where repacking is cheap.
# The most rows for the kernel, by the bytes of a weight. Past that, repacking pays for itself.
_MAX_ROWS = {4: 256, 2: math.inf} if ONLY_AVX2 else {4: 64, 2: 64}


def faster_products(module: nn.Module) -> Callable[..., Any] | None:
    """A faster forward for ``module``, if it is a linear layer or experts that the kernel can serve."""
    if type(module) is nn.Linear and _suits(module.weight):
        weight, bias = module.weight.detach(), None if module.bias is None else module.bias.detach()
        if bias is None or (_is_dense(bias, weight.dtype) and bias.shape == weight.shape[:1]):
            return functools.partial(linear, weight, bias)
    elif any(x is not None and x.ndim == 3 and _suits(x) for x in module._parameters.values()):
        return functools.partial(_experts_forward, weakref.ref(module))
    return None


def _suits(weight: Tensor) -> bool:
    if weight.numel() < MIN_WEIGHTS or type(weight) not in (nn.Parameter, Tensor):
        return False
    shaped = weight.shape[-2] >= 6 and weight.shape[-1] % 8 == 0
    return shaped and _is_dense(weight.detach(), weight.dtype) and openmp() is not None


def _is_dense(x: Tensor, dtype: torch.dtype) -> bool:
    return readable(x) and x.dtype is dtype and x.is_contiguous()


def linear(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    """``F.linear``, without gradients, for a weight and a bias that ``faster_products`` accepts."""
    y = _multiply(input, weight, bias)
    return F.linear(input, weight, bias) if y is None else y


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None = None) -> Tensor | None:
    """None where the kernel cannot read ``x``. With ``ends``, each of several matrices takes its own rows."""
    *groups, outputs, inputs = weight.shape
    dtype, rows = weight.dtype, x.numel() // inputs
    most = _MAX_ROWS[dtype.itemsize] * math.prod(groups)
    if not (0 < rows <= most and readable(x) and x.dtype is dtype and openmp()):
        return None
    *leading, width = x.shape
    if width != inputs or torch.is_autocast_enabled("cpu"):
        return None
    if weight.untyped_storage().nbytes() < weight.nbytes:
        raise RuntimeError("A weight's memory was freed while the policy sampled from it")
    x, y = x.contiguous(), x.new_empty(*leading, outputs)
    addresses = x.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), y.data_ptr()
    grouping = (0, 1) if ends is None else (ends.data_ptr(), len(ends))
    kernel("linear", dtype)(torch.get_num_threads(), *addresses, rows, outputs, inputs, *grouping)
    return y


def _experts_forward(module: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    with _ExpertProducts():
        return type(module()).forward(module(), *args, **kwargs)


class _ExpertProducts(TorchFunctionMode):
    """Takes over the calls with which transformers multiplies each expert's tokens by its weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = None
        if func is F.linear and len(args) == 2 and not kwargs and args[1].ndim == 2 and _suits(args[1]):
            y = _multiply(args[0], args[1], None)
        elif func is torch._grouped_mm and len(args) == 2:
            given = {name: x for name, x in (kwargs or {}).items() if x is not None}
            x, weight, ends = args[0], args[1].mT, given.pop("offs", None)
            if ends is not None and not given and (x.ndim, weight.ndim) == (2, 3) and _suits(weight):
                counted = ends.is_cpu and ends.dtype is torch.int32 and ends.shape == weight.shape[:1]
                y = _multiply(x, weight, None, ends.contiguous()) if counted else None
        return func(*args, **(kwargs or {})) if y is None else y
