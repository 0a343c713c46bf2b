"""The dtypes that scores and losses are computed in."""

import torch
from torch import Tensor


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a product with ``x`` would have: autocast's where that is on, or else its own."""
    device = x.device.type
    return (
        torch.get_autocast_dtype(device)
        if torch.is_autocast_enabled(device) and x.dtype != torch.float64
        else x.dtype
    )


def widened(x: Tensor) -> Tensor:
    """``x`` in float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
