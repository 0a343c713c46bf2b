"""Moving the host's plans to a device without waiting for it."""

import torch
from torch import Tensor


def upload(x: Tensor, device: torch.device) -> Tensor:
    """``x`` on ``device``. A plain ``to`` would first wait for every kernel that a GPU has queued.

    CUDA stages ordinary memory before the call returns, so ``x`` may change afterwards unless it is pinned.
    MPS makes no such promise, and a copy to the host must be complete before it is read.
    """
    return x if x.device == device else x.to(device, non_blocking=x.is_cpu and device.type != "mps")
