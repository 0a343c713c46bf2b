"""Conditions that every benchmark runs under: one thread, a fixed seed and allocator, and honest CUDA."""

import ctypes
import platform

import pytest
import torch

# glibc moves these two thresholds as it goes. By luck, one process then faults its large tensors in afresh
# on every call and another does not, which can double a time. Set high, they keep every process warm.
if platform.libc_ver()[0] == "glibc":
    M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**28)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)


@pytest.fixture(autouse=True)
def _steady_torch():
    # With several threads, a timing depends on what else the machine is doing.
    torch.set_num_threads(1)
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"))


@pytest.fixture
def gpu_benchmark(benchmark):
    """Like ``benchmark``, but each call waits for the GPU, and results go in a table named "gpu"."""
    benchmark.group = "gpu"

    def run(function, *args, **kwargs):
        def synchronised():
            result = function(*args, **kwargs)
            torch.cuda.synchronize()
            return result

        torch.cuda.synchronize()
        return benchmark(synchronised)

    return run
