"""Rows that can be told apart and rebuilt from a number, and buffers on every storage."""

import numpy as np
import torch
from tensordict import TensorDict

from llm_data import Trajectories
from llm_replay import LazyMemmapStorage, LazyTensorStorage, ListStorage

STORAGES = [ListStorage, LazyTensorStorage, LazyMemmapStorage]


def ids_of(number):
    """Four neighbours share a prefix. The last id is the row's number."""
    return [7, 8, number // 4 % 1000, 9] + [number % 251] * (number * 7 % 40) + [number]


def numbered(numbers, group=4, version=0, reward=None):
    numbers = list(numbers)
    rows = [ids_of(number) for number in numbers]
    ids = np.concatenate(rows)
    mask = np.concatenate([np.arange(len(row)) >= 4 for row in rows])
    return Trajectories.from_flat(
        ids,
        np.cumsum([0, *map(len, rows)]),
        mask,
        -(ids % 97) / 16 * mask + 0.0,
        version=np.where(mask, version, -1),
        rows={
            "reward": numbers if reward is None else reward,
            "group_id": [number // group for number in numbers],
            "episode_id": numbers,
            "prompt_id": numbers,
        },
    )


def numbers_of(batch):
    return batch.tokens.ids[batch.offsets[1:] - 1].tolist()


def steps(numbers, **fields):
    number = torch.tensor(list(numbers))
    return TensorDict({"number": number, "seen": number[:, None] * torch.ones(3), **fields}, [len(number)])


def rich(seed, rows=12, top_id=50):
    """Shared prefixes, empty rows, many turns and versions, info, and extras on every axis."""
    rng = np.random.default_rng(seed)
    ids = []
    for _ in range(rows):
        prefix = ids[rng.integers(len(ids))][: rng.integers(30)] if ids else []
        ids.append(prefix + rng.integers(top_id, size=rng.integers(20) * rng.integers(3)).tolist())
    mask = [(np.cumsum(rng.random(len(row)) < 0.2) % 2 == 1).tolist() for row in ids]
    log_probs = [np.where(rng.random(len(m)) < 0.1, np.nan, -rng.random(len(m))) for m in mask]
    batch = Trajectories.from_lists(
        ids,
        mask,
        [np.where(m, values, 0).tolist() for m, values in zip(mask, log_probs, strict=True)],
        [None if rng.random() < 0.2 else rng.random() for _ in ids],
        rng.integers(4, size=rows).tolist(),
        info=[[None, "héllo", {"n": row}][row % 3] for row in range(rows)],
    )
    total, turns = len(batch.tokens.ids), len(batch.turns.role)
    batch.tokens.version = torch.where(batch.tokens.mask, torch.tensor(rng.integers(3, size=total)), -1)
    batch.tokens.extra["routes"] = torch.tensor(rng.integers(9, size=(total, 2, 3)), dtype=torch.int16)
    batch.turns.extra["value"] = torch.tensor(rng.random(turns)).bfloat16()
    batch.turns.reward = torch.tensor(np.where(rng.random(turns) < 0.7, np.nan, 1.0))
    batch.rows.extra["flags"] = torch.tensor(rng.random((rows, 3)) < 0.5)
    return batch


def flip(file, position, bit=0):
    with file.open("r+b") as stream:
        stream.seek(position)
        byte = stream.read(1)[0]
        stream.seek(position)
        stream.write(bytes([byte ^ 1 << bit]))


def disk_bytes(*folders):
    """Hard links count once."""
    stats = [file.stat() for folder in folders for file in folder.iterdir()]
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())
