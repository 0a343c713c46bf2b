"""Sample, iterate and populate on every storage with every sampler: 256 rows, drawn 32 at a time."""

import functools
import itertools

import pytest

from benchmarks.peers.replay_workloads import STORAGES, filled, ragged_rows
from llm_replay import EpochSampler, GroupSampler, PrioritizedSampler, SliceSampler, UniformSampler

ROWS, BATCH, GROUP = 256, 32, 8
SAMPLERS = {
    "uniform": UniformSampler,
    "epoch": EpochSampler,
    "group": GroupSampler,
    "prioritized": PrioritizedSampler,
    "slice": functools.partial(SliceSampler, 1),
}

pytestmark = [pytest.mark.parametrize("sampler", SAMPLERS), pytest.mark.parametrize("storage", STORAGES)]


@pytest.fixture(scope="module")
def rows():
    return ragged_rows(ROWS, mean=256)


@pytest.fixture
def buffer(rows, storage, sampler):
    with filled(storage, rows, SAMPLERS[sampler]()) as buffer:
        yield buffer


@pytest.fixture
def draws(sampler):
    return BATCH // GROUP if sampler == "group" else BATCH


def test_sample(benchmark, buffer, draws):
    assert len(benchmark(buffer.sample, draws)) == BATCH


def test_iterate(benchmark, buffer, draws):
    def one_pass():
        return sum(map(len, itertools.islice(buffer.batches(draws), ROWS // BATCH)))

    assert benchmark(one_pass) == ROWS


def test_populate(benchmark, buffer, rows):
    """Replace every row of a full buffer. The one draw makes the sampler take the new rows in."""

    def populate():
        for half in halves:
            buffer.extend(half)
        buffer.sample(1)

    halves = rows.split(ROWS // 2)
    benchmark(populate)
    assert len(buffer) == ROWS
