"""RMS norms in one call of a kernel, or a few of torch. A decoding step feels the overhead of each call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from llm_data.models.norms import centred_rms_norm, is_centred_rms_norm, is_rms_norm, rms_norm
from llm_envs.policies.transformers.cpu.launch import bits_of, kernel, openmp, readable

_NUMBERS_A_THREAD = 1 << 15


def fused_norm(module: Any) -> Callable[..., Tensor] | None:
    """A faster forward for ``module``, if it is one of transformers' RMS norms."""
    weight = module._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.is_meta:
        return None
    if is_rms_norm(module):
        return functools.partial(_norm, weight, module.variance_epsilon, False)
    if is_centred_rms_norm(module):
        return functools.partial(_norm, weight, module.eps, True)
    return None


def _norm(weight: Tensor, epsilon: float, centred: bool, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    (x,), width = (*args, *kwargs.values()), weight.numel()
    alike = readable(x) and weight.is_cpu and weight.dtype is x.dtype and x.shape[-1] == width
    if not (alike and width % 8 == 0 and weight.is_contiguous() and weight.data_ptr() and openmp()):
        return (centred_rms_norm if centred else rms_norm)(weight, epsilon, x)
    x = x.contiguous()
    y, count = torch.empty_like(x), x.numel()
    threads = min(torch.get_num_threads(), 1 + count // _NUMBERS_A_THREAD)
    addresses = x.data_ptr(), weight.data_ptr(), y.data_ptr()
    kernel("norm", x.dtype, int(centred))(threads, *addresses, count // width, width, bits_of(epsilon))
    return y
