"""A buffer on another Ray node

Groups of 8 rows, each a shared prompt of 1,024 tokens and a reply of 4,096, over a vocabulary of 152,000.
One client writes and draws 8 groups a call, and waits for each call. The actor is on the other node of a
cluster on loopback. The limit is the same buffer in the client's own process.
"""

import tempfile
from pathlib import Path

import torch

from benchmarks.peers.harness import Row, interleave
from llm_data import Trajectories
from llm_data.record.fields import new_ids
from llm_data.shipping import ship
from llm_replay import GroupSampler, LazyMemmapStorage, LazyTensorStorage, ReplayBuffer
from llm_replay.cluster import RayBuffer
from tests.ray_cluster import local_cluster

GROUPS, SIZE, PROMPT, REPLY = 8, 8, 1024, 4096
POLICY_TOKENS = GROUPS * SIZE * REPLY


def make_batch():
    rows, length = GROUPS * SIZE, PROMPT + REPLY
    ids = torch.randint(152_000, (GROUPS, SIZE, length))
    ids[:, :, :PROMPT] = ids[:, :1, :PROMPT].clone()
    mask = (torch.arange(length) >= PROMPT).repeat(rows)
    return Trajectories.from_flat(
        ids.flatten(),
        torch.arange(rows + 1) * length,
        mask,
        log_probs=-torch.rand(rows * length) * mask,
        version=mask.int() - 1,
        rows={"reward": torch.rand(rows), "group_id": new_ids(GROUPS).repeat_interleave(SIZE)},
    )


def write(buffer, batch):
    batch.rows.group_id = new_ids(GROUPS).repeat_interleave(SIZE)
    batch.rows.episode_id = new_ids(len(batch))
    buffer.extend(batch)


def stored_bytes(batch):
    with tempfile.TemporaryDirectory() as folder:
        with ReplayBuffer(LazyMemmapStorage(1024, path=Path(folder, "store"))) as buffer:
            buffer.extend(batch)
        return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def run():
    torch.set_num_threads(1)
    batch = make_batch()
    sent = sum(tensor.data.nbytes for tensor in ship(batch.columns()).values())
    yield Row("sent, per sampled token", "B", sent / POLICY_TOKENS)
    yield Row("stored, per sampled token", "B", stored_bytes(batch) / POLICY_TOKENS)

    def make_buffer():
        return ReplayBuffer(LazyTensorStorage(1024), GroupSampler())

    local = make_buffer()
    with local_cluster(), RayBuffer(make_buffer, actor_options={"resources": {"second": 1}}) as remote:
        calls = {
            "extend": lambda buffer: write(buffer, batch),
            "sample": lambda buffer: buffer.sample(GROUPS),
        }
        for name, call in calls.items():
            seconds = interleave(
                {"remote": lambda f=call: f(remote), "local": lambda f=call: f(local)}, seconds=4
            )
            ours, limit = (POLICY_TOKENS / seconds[where] for where in ("remote", "local"))
            yield Row(f"{name}, in sampled tokens", "tokens/s", ours, limit_name="in process", limit=limit)
