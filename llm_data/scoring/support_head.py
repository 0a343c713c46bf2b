"""Log-probs over each token's kept set, from just those rows of a linear head."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from llm_data.kernels.devices import upload
from llm_data.models.logits import LogitTransform
from llm_data.precision import matmul_dtype, widened
from llm_data.scoring.head import Choices
from llm_data.scoring.lists import IdLists

# A block of tokens is multiplied by every row that any of them kept, so small blocks waste less.
_CPU_BLOCK, _GPU_BLOCK = 64, 1024

_Block = tuple[slice, slice, Tensor, tuple[Tensor, Tensor]]
"""Its tokens, their entries, the rows that those name, and each entry's place in the block's product."""


def support_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, choices: Choices, transform: LogitTransform
) -> Tensor:
    """As ``linear_head``, for tokens that each have a kept set."""
    assert choices.support is not None
    support, device, dtype = choices.support, hidden.device, matmul_dtype(weight)
    used, rows = support.ids.unique(return_inverse=True)
    blocks = list(_blocks(IdLists(support.offsets, rows), device))
    weight = weight.index_select(0, upload(used, device)).to(dtype)
    logits = _Products.apply(hidden.to(dtype), weight, blocks)  # type: ignore[no-untyped-call]
    owners = support.owners
    chosen = upload((support.ids == choices.ids[owners]).nonzero()[:, 0], device)
    if bias is not None:
        logits = logits + bias[upload(support.ids, device)]
    logits, owners = transform(logits) / upload(choices.temperature[owners], device), upload(owners, device)

    zeros = logits.new_zeros(len(hidden))
    logits = logits - zeros.scatter_reduce(0, owners, logits.detach(), "amax", include_self=False)[owners]
    log_probs = logits - zeros.index_add(0, owners, logits.exp()).log().index_select(0, owners)
    entropy = zeros.index_add(0, owners, -log_probs.exp() * log_probs) if choices.entropy else zeros
    return torch.stack([log_probs.index_select(0, chosen), entropy], 1)


def _blocks(lists: IdLists, device: torch.device) -> Iterator[_Block]:
    size = _CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK
    for start in range(0, len(lists.offsets) - 1, size):
        part, first = lists.part(start, start + size), int(lists.offsets[start])
        rows, columns = part.ids.unique(return_inverse=True)
        places = upload(part.owners, device), upload(columns, device)
        yield slice(start, start + size), slice(first, first + len(columns)), upload(rows, device), places


class _Products(torch.autograd.Function):
    """[P] The product of each entry's row and its token's state. Autograd would keep each block's rows."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, blocks: list[_Block]) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.blocks = blocks
        return widened(torch.cat([(hidden[tokens] @ weight[rows].T)[at] for tokens, _, rows, at in blocks]))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight = ctx.saved_tensors
        hidden_grad = torch.empty_like(hidden)
        weight_grad = widened(torch.zeros_like(weight)) if ctx.needs_input_grad[1] else None
        for tokens, entries, rows, places in ctx.blocks:
            block = hidden.new_zeros(len(hidden[tokens]), len(rows)).index_put_(
                places, grad[entries].to(hidden)
            )
            hidden_grad[tokens] = block @ weight[rows]
            if weight_grad is not None:
                weight_grad.index_add_(0, rows, widened(block.T @ hidden[tokens]))
        return hidden_grad, weight_grad, None
