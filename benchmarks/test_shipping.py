"""What a batch and a model cost to hand to Ray's object store, apart from Ray's own work."""

import pytest
import torch

from llm_data import Trajectories
from llm_data.shipping import receive_batch, ship, view_tensors


@pytest.fixture(scope="module")
def batch():
    return Trajectories.from_flat(
        torch.arange(64 * 1024), torch.arange(65) * 1024, torch.arange(64 * 1024) % 1024 > 99
    )


def test_ship_batch(benchmark, batch):
    benchmark(lambda: ship(batch.columns()))


def test_receive_batch(benchmark, batch):
    benchmark(receive_batch, ship(batch.columns()))


def weights(device):
    return {f"layer.{n}": torch.zeros(256, 1024, dtype=torch.bfloat16, device=device) for n in range(200)}


def test_ship_and_view_weights(benchmark):
    state = weights("cpu")
    benchmark(lambda: view_tensors(ship(state)))


@pytest.mark.gpu
def test_ship_weights_from_a_gpu(gpu_benchmark):
    gpu_benchmark(ship, weights("cuda"))
