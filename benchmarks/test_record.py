import pickle

import pytest
import torch

from llm_data import Trajectories


def make_batch(rows):
    lengths = torch.randint(64, 1024, (rows,), generator=torch.Generator().manual_seed(0))
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    ids = torch.arange(offsets[-1]) % 49152
    return Trajectories.from_flat(ids, offsets, ids % 200 > 100, info=[{"row": row} for row in range(rows)])


@pytest.fixture(scope="module")
def large():
    return make_batch(2048)


@pytest.fixture(scope="module")
def small():
    return make_batch(64)


@pytest.mark.parametrize("size", ["small", "large"])
def test_one_row(benchmark, request, size):
    benchmark(request.getfixturevalue(size).__getitem__, 5)


def test_gather_256_rows(benchmark, large):
    benchmark(large.__getitem__, torch.randperm(len(large))[:256])


def test_cat(benchmark, small):
    benchmark(Trajectories.cat, small.split(8))


def test_from_lists(benchmark, small):
    benchmark(Trajectories.from_lists, **small.to_lists())


def test_to_padded(benchmark, small):
    benchmark(small.to_padded, 0)


def test_pickle(benchmark, small):
    benchmark(lambda: pickle.loads(pickle.dumps(small)))


@pytest.mark.gpu
def test_gather_256_rows_on_a_gpu(gpu_benchmark, large):
    gpu_benchmark(large.cuda().__getitem__, torch.randperm(len(large), device="cuda")[:256])
