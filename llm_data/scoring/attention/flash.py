"""Tree attention on torch's fused CPU kernel, with no copy of a key and no work outside the tree.

The queries that see a chain of keys are that chain and its descendants: one run of slots, causal from its
top left corner. So each chain is one call. A query's answers from its several ancestors are merged by
their log-sum-exps, and given the merged output, the kernel's backward yields each block's exact share.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from llm_data.scoring.attention.tree import Options, TreeMask

# Chains are joined up to this many keys: below it, a masked call costs less than several small ones.
_JOINED_KEYS = 48


class _Block(NamedTuple):
    keys: slice
    queries: slice
    bias: Tensor | None  # None for a single chain, which is causal
    revisited: int  # how many of the queries, from the first, an earlier block has answered


def supports(query: Tensor, value: Tensor, mask: TreeMask, options: Options) -> bool:
    plain = options.softcap is None and options.sinks is None and not options.dropout
    return plain and query.is_cpu and mask.earliest is None and query.shape[-1] == value.shape[-1]


def attend(query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, options: Options) -> Tensor:
    """Take [1, heads, N, D] and give [1, N, heads, D]."""
    inputs = [x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value)]
    blocks = mask.plan(_blocks, query.dtype)
    output: Tensor = _Attention.apply(*inputs, blocks, options.scale)  # type: ignore[no-untyped-call]
    return output


def _blocks(mask: TreeMask, dtype: torch.dtype) -> list[_Block]:
    joined: list[list[int]] = []
    for start, stop in pairwise(mask.chains()):
        if joined and stop - joined[-1][0] <= _JOINED_KEYS:
            joined[-1].append(start)
        else:
            joined.append([start])
    ends, blocks, answered = mask.ends.numpy(), [], 0
    for starts, (stop, *_) in zip(joined, [*joined[1:], [len(ends)]], strict=True):
        start, end, bias = starts[0], int(ends[starts].max()), None
        if len(starts) > 1:
            seen = mask.sees(torch.arange(start, end)[:, None], torch.arange(start, stop))
            bias = torch.where(seen, 0.0, -torch.inf).to(dtype)
        blocks.append(_Block(slice(start, stop), slice(start, end), bias, min(answered, end) - start))
        answered = max(answered, end)
    return blocks


def _empty_like(x: Tensor) -> Tensor:
    """Room for sums in the shape of ``x``: float32 at least, with each slot's heads side by side."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty((1, x.shape[2], x.shape[1], x.shape[3]), dtype=dtype).transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block], scale: float
    ) -> Tensor:
        output, lse = _empty_like(query), _empty_like(query[..., :1])[..., 0]
        for keys, queries, bias, revisited in blocks:
            part, part_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *(query[:, :, queries], key[:, :, keys], value[:, :, keys]),
                is_causal=bias is None,
                attn_mask=bias,
                scale=scale,
            )
            middle = queries.start + revisited
            if revisited:
                old_lse, new_lse = lse[:, :, queries.start : middle], part_lse[:, :, :revisited]
                share = torch.sigmoid(new_lse - old_lse)[..., None]
                output[:, :, queries.start : middle].lerp_(part[:, :, :revisited].to(output.dtype), share)
                old_lse.copy_(torch.logaddexp(old_lse, new_lse))
            if middle < queries.stop:
                output[:, :, middle : queries.stop] = part[:, :, revisited:]
                lse[:, :, middle : queries.stop] = part_lse[:, :, revisited:]
        output = output.to(query.dtype).transpose(1, 2)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        grad, output = grad.contiguous().transpose(1, 2), output.transpose(1, 2)
        query_grad, key_grad, value_grad = _empty_like(query).zero_(), _empty_like(key), _empty_like(value)
        for keys, queries, bias, _ in ctx.blocks:
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *(grad[:, :, queries], query[:, :, queries], key[:, :, keys], value[:, :, keys]),
                *(output[:, :, queries], lse[:, :, queries]),
                dropout_p=0.0,
                is_causal=bias is None,
                attn_mask=bias,
                scale=ctx.scale,
            )
            query_grad[:, :, queries].add_(parts[0])
            key_grad[:, :, keys], value_grad[:, :, keys] = parts[1:]
        return query_grad, key_grad, value_grad, None, None
