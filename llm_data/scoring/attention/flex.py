"""Tree attention on a GPU: one compiled FlexAttention call a layer, over the blocks that the tree touches.

Dynamo compiles again for each new stride, each size of 1, each coincidence of sizes and each set of inputs
that need a gradient. That costs seconds, and a checkpoint fails if it recomputes with another graph than it
first ran. So every call is brought to one form, and a model needs two graphs: with gradients and without.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from llm_data.kernels.devices import upload
from llm_data.models.mixing import Options
from llm_data.scoring.attention.tree import TreeMask

BLOCK = 128
# A few models in one process pass dynamo's default of 8. FlexAttention then runs eagerly, with N x N scores.
_MOST_COMPILATIONS = 256


class Blocks(NamedTuple):
    """A tree as Q blocks of queries and K blocks of keys. Every size here changes with the batch."""

    lists: list[Tensor]
    """A ``BlockMask``'s counts and indices, in its order: partial and full blocks by query, then by key."""
    queries: list[Tensor]
    """[Q * BLOCK] Each query's slot, the last slot that it sees, and the least depth that it sees."""
    keys: list[Tensor]
    """[K * BLOCK] Each key's end and depth."""

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        (slots, last, earliest), (ends, depths) = self.queries, self.keys
        return (key <= last[query]) & (slots[query] < ends[key]) & (depths[key] >= earliest[query])


def supports(query: Tensor, value: Tensor, options: Options) -> bool:
    sized = all(16 <= x.shape[-1] <= 256 for x in (query, value))
    return query.is_cuda and sized and query.dtype != torch.float64 and not options.dropout


def attend(query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, options: Options) -> Tensor:
    """Take [1, heads, N, D] and give [1, N, heads, D]."""
    count, sinks = query.shape[2], options.sinks
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    with torch.set_grad_enabled(trains), torch.autocast(query.device.type, enabled=False):
        inputs = [_in_blocks(x).requires_grad_(trains) for x in (query, key, value)]
        for x in inputs:
            torch._dynamo.maybe_mark_dynamic(x, 0)
        blocks = mask.plan(blocks_of, query.device)
        tuning = _tuning(query.device, max(query.shape[-1], value.shape[-1]) * query.itemsize)
        output, lse = _compiled()(*inputs, blocks, options.scale, options.softcap, sinks is not None, tuning)
    result: Tensor = output[:, :count]
    if sinks is not None:
        result = (result * torch.sigmoid(lse[:, :count] - sinks)[..., None]).to(query.dtype)
    return result


def _padded_length(length: int) -> int:
    """Whole blocks, which the kernel reads with no check of bounds. Dynamo would specialise on one."""
    return max(2, -(-length // BLOCK)) * BLOCK


def _in_blocks(x: Tensor) -> Tensor:
    """From [1, heads, N, D] to a new, contiguous [blocks, BLOCK, heads, D]."""
    _, heads, length, width = x.shape
    padding = x.new_zeros(_padded_length(length) - length, heads, width)
    padded = torch.cat([x.squeeze(0).transpose(0, 1), padding])
    # Of an ordinary view, dynamo would also guard the base's sizes.
    blocks: Tensor = torch.ops.aten._unsafe_view(padded, (-1, BLOCK, heads, width))
    return blocks


def _tuning(device: torch.device, head_bytes: int) -> dict[str, Any]:
    """The kernel's options. By default torch may choose a decoding kernel, which limits the ratio of heads.

    For wide heads, torch's tiles take about 150 KiB of shared memory. An L40S or an RTX 4090 has 99.
    """
    options: dict[str, Any] = {"BACKEND": "TRITON"}
    if head_bytes > 256 and device.type == "cuda" and _shared_bytes(device) < 160 * 1024:
        tiles = (f"BLOCK_{name}" for name in ("M", "N", "M1", "N1", "M2", "N2"))
        options |= dict.fromkeys(tiles, 32 if head_bytes <= 512 else 16) | {"num_stages": 1, "num_warps": 4}
    return options


def _shared_bytes(device: torch.device) -> int:
    """ROCm does not say, and torch has tiles of its own for it."""
    return getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 2**31)


@functools.cache
def _compiled() -> Any:
    # Only the marked sizes vary. Otherwise a second model would turn the scale and the cap into symbols.
    compiled = torch.compile(_attend_blocks, dynamic=False)
    return torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS)(compiled)


def _attend_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Blocks,
    scale: float,
    cap: float | None,
    lse: bool,
    tuning: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output, [1, Q * BLOCK, heads, D], and if asked each query's log-sum-exp."""
    query, key, value = (x.flatten(0, 1).transpose(0, 1)[None] for x in (query, key, value))
    mask = BlockMask(  # type: ignore[misc]
        (query.shape[2], key.shape[2]),
        *blocks.lists,  # type: ignore[arg-type]
        BLOCK_SIZE=(BLOCK, BLOCK),
        mask_mod=lambda batch, head, query, key: blocks.sees(query, key),
    )
    output, aux = flex_attention(
        *(query, key, value),
        score_mod=None if cap is None else lambda logit, *_: torch.tanh(logit / cap) * cap,
        block_mask=mask,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
        return_aux=AuxRequest(lse=lse),
        kernel_options=tuning,
    )
    return output.transpose(1, 2), None if aux.lse is None else aux.lse.transpose(1, 2)


def blocks_of(mask: TreeMask, device: torch.device) -> Blocks:
    """Sort blocks into empty, partial and full on the host, from each one's extremes and no N x N mask."""

    def padded(x: Tensor) -> Tensor:
        return F.pad(x, (0, _padded_length(len(x)) - len(x)))

    # A padding key has an end of 0, so nothing sees it. A padding query is past every end.
    ends, depths = padded(mask.ends), padded(mask.depths)
    earliest, ahead = (
        padded((torch.zeros_like(mask.ends) if x is None else x)[mask.first :])
        for x in (mask.earliest, mask.ahead)
    )
    slots = torch.arange(mask.first, mask.first + len(earliest))
    last = slots + ahead
    end, depth, first = (torch.aminmax(x.view(-1, BLOCK), dim=1) for x in (ends, depths, earliest))
    keys, queries = torch.arange(0, len(ends), BLOCK), slots[::BLOCK, None]
    reached = keys <= last.view(-1, BLOCK).amax(1, keepdim=True)
    touched = reached & (queries < end.max) & (depth.max >= first.min[:, None])
    full = (keys + BLOCK <= queries) & (queries + BLOCK <= end.min) & (depth.min >= first.max[:, None])
    partial = touched & ~full
    lists = [x for marked in (partial, full, partial.T, full.T) for x in _listed(marked[None, None])]

    def sent(x: Tensor) -> Tensor:
        x = upload(torch.empty(x.shape, dtype=torch.int32).copy_(x), device)
        torch._dynamo.maybe_mark_dynamic(x, [dim for dim, size in enumerate(x.shape) if size > 1])
        return x

    return Blocks(*(list(map(sent, group)) for group in (lists, (slots, last, earliest), (ends, depths))))


def _listed(marked: Tensor) -> tuple[Tensor, Tensor]:
    """For each line of blocks, how many are marked, and which."""
    return marked.sum(-1), marked.argsort(dim=-1, descending=True, stable=True)
