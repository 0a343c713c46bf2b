"""The move to a device. The CPU and the meta device stand in for a GPU."""

import threading

import torch
from tensordict import TensorDict

from llm_replay import LazyTensorStorage, ReplayBuffer, SliceSampler
from llm_replay.storages import base
from llm_replay.storages.devices import CPU, in_one_copy
from tests.llm_replay.rows import rich


def test_one_copy_gives_each_column_memory_of_its_own():
    given = rich(0).columns() | {"none": torch.ones(0, 3), "lone": torch.arange(9.0)[4::8]}
    given |= {"turned": torch.rand(3, 2).T, "complex": torch.rand(3, dtype=torch.complex64)}
    moved = in_one_copy(CPU, given)
    torch.testing.assert_close(moved, given, rtol=0, atol=0, equal_nan=True)
    assert all(values.untyped_storage().nbytes() == values.nbytes for values in moved.values())
    assert in_one_copy(CPU, {"none": torch.ones(0)})["none"].shape == (0,)


def test_slices_are_cut_before_the_move():
    """A meta tensor has no values, so reading one raises where a GPU would wait."""
    buffer = ReplayBuffer(LazyTensorStorage(30, device="meta"), SliceSampler(1))
    buffer.extend(rich(0))
    batch, keys, weights = buffer.draw(8)
    assert all(values.is_meta for values in (*batch.columns().values(), weights, *buffer.summary().values()))
    assert (len(batch), keys.device) == (8, CPU)


def test_a_prefetched_batch_moves_on_the_callers_thread(monkeypatch):
    threads, move = set(), base.batch_on
    monkeypatch.setattr(base, "batch_on", lambda *args: threads.add(threading.get_ident()) or move(*args))
    rows = TensorDict({"episode": torch.zeros(9), "n": {"x": torch.rand(9, 2)}}, [9])
    with ReplayBuffer(LazyTensorStorage(9, device="meta"), SliceSampler(3), prefetch=2) as buffer:
        buffer.extend(rows)
        for _ in range(3):
            batch = buffer.sample(2)
            buffer._prefetcher._worker.submit(int).result()
    assert (batch.batch_size, batch["n", "x"].shape, batch.device.type) == ((2, 3), (2, 3, 2), "meta")
    assert threads == {threading.get_ident()}
