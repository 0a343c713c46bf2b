"""The rows that the buffer's benchmarks store."""

import numpy as np
import torch
from tensordict import TensorDict

from llm_data import Trajectories
from llm_replay import LazyMemmapStorage, LazyTensorStorage, ListStorage, ReplayBuffer

STORAGES = {"list": ListStorage, "tensor": LazyTensorStorage, "memmap": LazyMemmapStorage}


def ragged_rows(count, mean=675, seed=0):
    """Lognormal lengths up to 4,096, in groups of 8. The last three quarters of a row are the policy's."""
    rng = np.random.default_rng(seed)
    lengths = np.clip(rng.lognormal(np.log(mean) - 0.31, 0.8, count), 4, 4096).astype(np.int64)
    offsets = np.append(0, lengths.cumsum())
    mask = np.arange(offsets[-1]) >= np.repeat(offsets[:-1] + lengths // 4, lengths)
    ids, log_probs = rng.integers(49_152, size=len(mask)), -rng.random(len(mask), np.float32) * mask
    rows = {"reward": rng.random(count), "group_id": np.arange(count) // 8}
    return Trajectories.from_flat(ids, offsets, mask, log_probs, rows=rows)


def fixed_rows(count, episode_length=None):
    rows = TensorDict(
        {"state": torch.randn(count, 5), "pixels": torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)},
        [count],
    )
    if episode_length:
        rows["episode"] = torch.arange(count) // episode_length
    return rows


def filled(storage, rows, sampler=None, **options):
    """A buffer that ``rows`` fill exactly, written 400 at a time."""
    buffer = ReplayBuffer(STORAGES[storage](len(rows), **options), sampler, seed=0)
    for start in range(0, len(rows), 400):
        buffer.extend(rows[start : start + 400])
    return buffer
