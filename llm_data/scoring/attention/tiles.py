"""Tree attention in ordinary torch ops, for any device and any option.

A tile of queries attends to a gathered copy of the keys that it can see, and is recomputed in backward,
so memory follows the tile and not the square of the tree.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from llm_data.kernels.devices import upload
from llm_data.models.mixing import Options
from llm_data.precision import widened
from llm_data.scoring.attention.tree import TreeMask


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, options: Options, tile: int = 256
) -> Tensor:
    """Take [1, heads, N, D] and give [1, N, heads, D]."""
    local = mask.plan(TreeMask.to_device, query.device)
    parts = [
        checkpoint(_attend_tile, part, key, value, slots, local, options, use_reentrant=False)
        for part, slots in zip(query.split(tile, 2), mask.plan(_tiles, tile, query.device), strict=True)
    ]
    return torch.cat(parts, 1)


def _tiles(mask: TreeMask, tile: int, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Each tile's query slots, and the key slots that any of them sees."""
    ends, depths, tiles = mask.ends.numpy(), mask.depths.numpy(), []
    for start in range(mask.first, len(ends), tile):
        stop = min(start + tile, len(ends))
        end = stop if mask.ahead is None else stop + int(mask.ahead[stop - 1])
        seen = ends[:end] > start
        if mask.earliest is not None:
            seen &= depths[:end] >= int(mask.earliest[start:stop].min())
        keys = upload(torch.from_numpy(np.flatnonzero(seen)), device)
        tiles.append((torch.arange(start, stop, device=device), keys))
    return tiles


def _attend_tile(
    query: Tensor, key: Tensor, value: Tensor, slots: tuple[Tensor, Tensor], mask: TreeMask, options: Options
) -> Tensor:
    queries, keys = slots
    seen = mask.sees(queries[:, None], keys)
    repeats = query.shape[1] // key.shape[1]
    key, value = (x.index_select(2, keys).repeat_interleave(repeats, 1) for x in (key, value))
    if options.softcap is None and options.sinks is None:
        output = F.scaled_dot_product_attention(query, key, value, seen, options.dropout, scale=options.scale)
        return output.transpose(1, 2)
    logits = widened(query @ key.mT) * options.scale
    if options.softcap is not None:
        logits = torch.tanh(logits / options.softcap) * options.softcap
    logits = logits.masked_fill(~seen, -torch.inf)
    if options.sinks is not None:
        logits = torch.cat([logits, options.sinks.view(1, -1, 1, 1).expand_as(logits[..., :1])], -1)
    weights = F.dropout(logits.softmax(-1)[..., : len(keys)], options.dropout)
    return (weights.to(value.dtype) @ value).transpose(1, 2)
