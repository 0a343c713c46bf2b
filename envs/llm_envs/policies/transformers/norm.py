"""RMS norms in one or two calls. transformers writes them as eight, whose overhead a decoding step feels."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm_envs.policies.transformers.cpu.launch import bits_of, kernel, openmp, readable

_NUMBERS_A_THREAD = 1 << 15


def fused_norm(module: nn.Module) -> Callable[..., Tensor] | None:
    """A faster forward for ``module``, if it is an RMS norm in the form that Llama's has."""
    epsilon, weight = vars(module).get("variance_epsilon"), module._parameters.get("weight")
    if not isinstance(epsilon, float) or type(weight) not in (nn.Parameter, Tensor):
        return None
    assert weight is not None
    if weight.ndim != 1 or not _is_rms_norm(type(module).forward):
        return None
    weight = weight.detach()
    if readable(weight) and weight.is_contiguous() and len(weight) % 8 == 0 and openmp() is not None:
        return functools.partial(_by_kernel, weight, epsilon)
    return functools.partial(_by_torch, weight, epsilon)


@functools.cache
def _is_rms_norm(forward: Callable[..., Any]) -> bool:
    """Whether it needs only a weight and an epsilon, and gives ``_by_torch``'s result, rounded alike."""
    code = getattr(forward, "__code__", None)
    if code is None or code.co_varnames[1 : code.co_argcount] != ("hidden_states",):
        return False
    numbers = torch.arange(80, device="cpu").view(5, 16).sin()
    x, weight = (
        (numbers[:4] * numbers.new_tensor([[1e-2], [1], [1e2], [1e6]])).bfloat16(),
        numbers[4].bfloat16(),
    )
    try:
        result = forward(SimpleNamespace(weight=weight, variance_epsilon=0.01), x)
    except Exception:  # It reads more of its module than that.
        return False
    return forward.__module__.startswith("transformers.") and result.equal(_by_torch(weight, 0.01, x))


def _by_torch(weight: Tensor, epsilon: float, hidden_states: Tensor) -> Tensor:
    x = hidden_states
    wide = x if x.is_cuda and x.itemsize < 8 else x.float()  # CUDA's fused kernel widens by itself.
    return weight * F.rms_norm(wide, x.shape[-1:], eps=epsilon).to(x.dtype)


def _by_kernel(weight: Tensor, epsilon: float, hidden_states: Tensor) -> Tensor:
    x, width, address = hidden_states, weight.numel(), weight.data_ptr()
    if not (readable(x) and x.dtype is weight.dtype and x.shape[-1] == width and address):
        return _by_torch(weight, epsilon, x)
    x = x.contiguous()
    y, count = torch.empty_like(x), x.numel()
    threads = min(torch.get_num_threads(), 1 + count // _NUMBERS_A_THREAD)
    kernel("norm", x.dtype)(
        threads, x.data_ptr(), address, y.data_ptr(), count // width, width, bits_of(epsilon)
    )
    return y
