import pytest
import torch

from benchmarks.peers.replay_workloads import STORAGES, filled, fixed_rows, ragged_rows
from llm_replay import GroupSampler, PrioritizedSampler, ReplayBuffer, SliceSampler


@pytest.fixture(scope="module")
def rows():
    return {"ragged": ragged_rows(1600), "fixed": fixed_rows(2000, episode_length=100)}


@pytest.mark.parametrize("kind", ["ragged", "fixed"])
@pytest.mark.parametrize("storage", STORAGES)
def test_sample(benchmark, rows, storage, kind):
    with filled(storage, rows[kind]) as buffer:
        benchmark(buffer.sample, 256)


@pytest.mark.parametrize(
    ("storage", "kind"), [("tensor", "ragged"), ("tensor", "fixed"), ("memmap", "fixed")]
)
def test_extend(benchmark, rows, storage, kind):
    with filled(storage, rows[kind]) as buffer:
        benchmark(buffer.extend, rows[kind][:400])


def test_extend_and_sample_fresh_groups(benchmark, rows):
    def step():
        buffer.extend(fresh, version=buffer.version + 1)
        return buffer.sample(4)

    fresh = rows["ragged"][:32]
    with filled("tensor", rows["ragged"], GroupSampler(max_lag=1, max_uses=1)) as buffer:
        benchmark(step)


def test_prioritized_with_updates(benchmark, rows):
    priorities = torch.rand(256)
    with filled("tensor", rows["fixed"], PrioritizedSampler()) as buffer:
        benchmark(lambda: buffer.update_priorities(buffer.draw(256).keys, priorities))


def test_slices(benchmark, rows):
    with filled("tensor", rows["fixed"], SliceSampler(8)) as buffer:
        benchmark(buffer.sample, 32)


def test_open(benchmark):
    with filled("memmap", ragged_rows(20_000, mean=16)) as buffer:
        benchmark(lambda: ReplayBuffer.open(buffer.storage.path, readonly=True).close())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["ragged", "fixed"])
def test_sample_on_a_gpu(gpu_benchmark, rows, kind):
    with filled("tensor", rows[kind], device="cuda") as buffer:
        gpu_benchmark(buffer.sample, 256)
