"""RMS norms in a few calls. transformers writes them as eight or more, whose overhead a decoding step feels.

There are two forms. Llama's rounds to the input's dtype and then scales by the weight. Gemma's is *centred*:
it scales by one plus the weight, and then rounds.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm_data.models.norms import is_rms_norm, rms_norm
from llm_envs.policies.transformers.cpu.launch import bits_of, kernel, openmp, readable

_NUMBERS_A_THREAD = 1 << 15


def fused_norm(module: Any) -> Callable[..., Tensor] | None:
    """A faster forward for ``module``, if it is one of transformers' RMS norms."""
    weight, epsilon = module._parameters.get("weight"), vars(module).get("eps")
    if type(weight) is not nn.Parameter or weight.ndim != 1 or weight.is_meta:
        return None
    if is_rms_norm(module):
        return functools.partial(_norm, weight, vars(module)["variance_epsilon"], False)
    if isinstance(epsilon, float) and _is_centred(type(module), type(module).forward):
        return functools.partial(_norm, weight, epsilon, True)
    return None


@functools.cache
def _is_centred(kind: Any, forward: Any) -> bool:
    """Whether ``forward`` gives the centred form's result, from nothing but a weight and an epsilon."""
    x = (
        (torch.arange(64, device="cpu").sin() * torch.logspace(-3, 6, 64, device="cpu"))
        .bfloat16()
        .view(4, 16)
    )
    bare, weight = object.__new__(kind), x[0].flip(0) * 9
    vars(bare).update(weight=weight, eps=0.01)
    try:
        plain = forward.__module__.startswith("transformers.") and forward.__code__.co_argcount == 2
        return bool(plain and forward(bare, x).equal(_by_torch(weight, 0.01, True, x)))
    except Exception:  # It reads more of its module than that.
        return False


def _norm(weight: Tensor, epsilon: float, centred: bool, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    (x,), width = (*args, *kwargs.values()), weight.numel()
    alike = readable(x) and weight.is_cpu and weight.dtype is x.dtype and x.shape[-1] == width
    if not (alike and width % 8 == 0 and weight.is_contiguous() and weight.data_ptr() and openmp()):
        return _by_torch(weight, epsilon, centred, x)
    x = x.contiguous()
    y, count = torch.empty_like(x), x.numel()
    threads = min(torch.get_num_threads(), 1 + count // _NUMBERS_A_THREAD)
    addresses = x.data_ptr(), weight.data_ptr(), y.data_ptr()
    kernel("norm", x.dtype, int(centred))(threads, *addresses, count // width, width, bits_of(epsilon))
    return y


def _by_torch(weight: Tensor, epsilon: float, centred: bool, x: Tensor) -> Tensor:
    if centred:
        return F.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), epsilon).to(x.dtype)
    return rms_norm(weight, epsilon, x)
