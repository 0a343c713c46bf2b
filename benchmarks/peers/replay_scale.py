"""A store of a million rows

Rows of 64 tokens on average, on disk, in a full store that has just been opened. A turn is a sample of 256
rows and then an extend by 400. The limit is our own figure at 100,000 rows. Private memory is the
anonymous memory that opening a store of 100,000 rows and reading all of it leaves behind, for rows of 16 and
of 256 tokens. Linux only.
"""

import contextlib
import functools
import tempfile
from pathlib import Path

import torch

from benchmarks.peers.harness import Row, race
from benchmarks.peers.replay_workloads import ragged_rows
from llm_replay import GroupSampler, LazyMemmapStorage, PrioritizedSampler, ReplayBuffer, UniformSampler

SMALL = "100,000 rows"
SAMPLERS = {
    "uniform": (UniformSampler, 256),
    "groups": (GroupSampler, 32),
    "prioritized": (PrioritizedSampler, 256),
}


@contextlib.contextmanager
def store_of(rows, mean=64):
    batch = ragged_rows(2000, mean)
    with tempfile.TemporaryDirectory() as folder:
        with ReplayBuffer(LazyMemmapStorage(rows, path=folder)) as buffer:
            for _ in range(rows // len(batch)):
                buffer.extend(batch)
        yield folder


def turn(buffer, size, fresh):
    buffer.sample(size)
    buffer.extend(fresh)


def reopen(folder):
    ReplayBuffer.open(folder).close()


def anonymous_bytes():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


def private_memory(mean):
    """The allocator first gives back what it holds in reserve, which would hide any growth."""
    import ctypes

    with store_of(100_000, mean) as folder:
        ctypes.CDLL(None).malloc_trim(0)
        before = anonymous_bytes()
        with ReplayBuffer.open(folder) as buffer:
            for start in range(0, len(buffer), 256):
                buffer[start : start + 256]
            ctypes.CDLL(None).malloc_trim(0)
            return anonymous_bytes() - before


def run():
    torch.set_num_threads(1)
    fresh = ragged_rows(400, 64)
    with store_of(1_000_000) as large, store_of(100_000) as small:
        ours, baseline = (functools.partial(reopen, folder) for folder in (large, small))
        yield race("open", ours, {}, limit=(SMALL, baseline), seconds=1)
        for name, (sampler, size) in SAMPLERS.items():
            with (
                ReplayBuffer.open(large, sampler=sampler()) as a,
                ReplayBuffer.open(small, sampler=sampler()) as b,
            ):
                ours, baseline = (functools.partial(turn, buffer, size, fresh) for buffer in (a, b))
                yield race(f"sample and extend, {name}", ours, {}, limit=(SMALL, baseline))
    short = {"limit_name": "16 tokens a row", "limit": private_memory(16)}
    yield Row("private memory, 256 tokens a row", "B", private_memory(256), **short)
