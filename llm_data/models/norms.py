"""RMS norms in few calls. transformers writes one as eight, and autograd keeps two copies of its input."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


def is_rms_norm(module: nn.Module) -> bool:
    """Whether it has Llama's form: it rounds to the input's dtype, and then scales by the weight."""
    return _has_form(module, "variance_epsilon", rms_norm)


def is_centred_rms_norm(module: nn.Module) -> bool:
    """Whether it has Gemma's form: it scales by one plus the weight, and then rounds."""
    return _has_form(module, "eps", centred_rms_norm)


def _has_form(module: Any, epsilon_name: str, form: Callable[..., Tensor]) -> bool:
    if not isinstance(vars(module).get(epsilon_name), float) or "forward" in vars(module):
        return False
    kind: Any = type(module)
    weight = module._parameters.get("weight")
    return weight is not None and weight.ndim == 1 and _computes(kind, kind.forward, epsilon_name, form)


@functools.cache
def _computes(kind: Any, forward: Any, epsilon_name: str, form: Callable[..., Tensor]) -> bool:
    """Whether ``forward`` needs only a weight and an epsilon, and gives ``form``'s result, rounded alike."""
    numbers = torch.arange(80, device="cpu").view(5, 16).sin()
    x = (numbers[:4] * numbers.new_tensor([[1e-2], [1], [1e2], [1e6]])).bfloat16()

    def agrees(weight: Tensor) -> bool:
        bare = object.__new__(kind)
        vars(bare).update({"weight": weight, epsilon_name: 0.01})
        return bool(forward(bare, x).equal(form(weight, 0.01, x)))

    try:
        arguments = forward.__code__.co_varnames[1 : forward.__code__.co_argcount]
        plain = forward.__module__.startswith("transformers.") and arguments == form.__code__.co_varnames[2:3]
        # Under autocast, a weight is wider than its input.
        return bool(plain and agrees(numbers[4].bfloat16()) and agrees(numbers[4].float()))
    except Exception:  # It reads more of its module than that.
        return False


def centred_rms_norm(weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), epsilon).to(x.dtype)


def rms_norm(weight: Tensor, epsilon: float, hidden_states: Tensor) -> Tensor:
    x = hidden_states
    if x.is_cpu and x.dtype == weight.dtype == torch.float32 and torch.is_grad_enabled():
        result: Tensor = _OnCpu.apply(x.contiguous(), weight, epsilon)  # type: ignore[no-untyped-call]
        return result
    wide = x if x.is_cuda and x.itemsize < 8 else x.float()  # CUDA's fused kernel widens by itself.
    normed: Tensor = F.rms_norm(wide, x.shape[-1:], eps=epsilon)
    return weight * normed.to(x.dtype)


class _OnCpu(torch.autograd.Function):
    """torch has no fused RMS norm on a CPU. Its layer norm's backward serves, given a mean of 0."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (
            torch.linalg.vector_norm(x, dim=-1, keepdim=True)
            .square_()
            .div_(len(weight))
            .add_(epsilon)
            .rsqrt_()
        )
        ctx.save_for_backward(x, weight, scale)
        return torch.mul(x, scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight, scale), grad = ctx.saved_tensors, grad.contiguous()
        wanted = [True, ctx.needs_input_grad[1], False]
        x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        # A layer norm takes the gradient's mean away, so it is added back.
        mean = torch.mv(grad.view(-1, len(weight)), weight).view_as(scale) / len(weight)
        return x_grad.add_(mean * scale), weight_grad, None
