"""The buffer actor on a real cluster. An actor is slow to start, so the ordinary tests share one."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict import TensorDict

from llm_data import Trajectories
from llm_data.files import read_trajectories, write_trajectories
from llm_replay import (
    GroupSampler,
    LazyMemmapStorage,
    LazyTensorStorage,
    NotEnoughRows,
    PrioritizedSampler,
    RateLimiter,
    ReplayBuffer,
)
from llm_replay.cluster import RayBuffer
from tests.ray_cluster import local_cluster


@pytest.fixture(scope="module")
def ray():
    with local_cluster():
        import ray

        yield ray


def use_once():
    return ReplayBuffer(LazyTensorStorage(1000), GroupSampler(max_uses=1), limiter=RateLimiter())


@pytest.fixture(scope="module")
def buffer(ray):
    with RayBuffer(use_once, actor_options={"resources": {"second": 1}}) as buffer:
        yield buffer


def groups(count):
    ids = [[1, 2, 3 + row] for row in range(2 * count)]
    return Trajectories.from_lists(
        ids, [[False, True, True]] * len(ids), group=[row // 2 for row in range(len(ids))]
    )


def group_ids(batch):
    return batch.rows.group_id.unique().tolist()


def test_a_writer_takes_every_row_and_spends_no_draw(buffer, tmp_path):
    buffer.extend(groups(2))
    write_trajectories(buffer, tmp_path / "a.parquet")
    assert read_trajectories(tmp_path / "a.parquet") == buffer[:]
    assert len(buffer.sample(2, timeout=5)) == 4


def test_rows_come_back_as_they_were_written(buffer):
    batch, before = groups(2), len(buffer)
    batch.tokens.version[batch.tokens.mask] = 3
    assert len(buffer.extend(batch)) == 4
    assert (len(buffer), buffer.version) == (before + 4, 3)
    assert buffer[before:] == batch
    assert group_ids(buffer.sample(2)) == group_ids(batch)


def test_trainers_that_wait_each_get_groups_of_their_own(buffer):
    copies = [pickle.loads(pickle.dumps(buffer)) for _ in range(4)]
    with ThreadPoolExecutor(4) as trainers:
        draws = [trainers.submit(copy.sample, 3, timeout=30) for copy in copies]
        time.sleep(0.2)
        assert not any(draw.done() for draw in draws)
        batch = groups(12)
        buffer.extend(batch)
    assert sorted(group for draw in draws for group in group_ids(draw.result())) == group_ids(batch)


def test_errors_keep_their_type(buffer):
    with pytest.raises((NotEnoughRows, TimeoutError)):
        buffer.sample(1, timeout=0.01)
    with pytest.raises(TypeError, match="PrioritizedSampler"):
        buffer.update_priorities([0], [1.0])
    with pytest.raises(TypeError, match="a function that builds"):
        RayBuffer(use_once())


def test_a_checkpoint_brings_back_what_was_not_yet_drawn(buffer, tmp_path):
    buffer.extend(groups(2))
    buffer.save(tmp_path / "saved")
    first = buffer.sample(2)
    buffer.load(tmp_path / "saved")
    assert buffer.sample(2) == first


@pytest.mark.slow
def test_trainers_on_both_nodes_share_the_groups(ray, buffer):
    train = ray.remote(lambda buffer: [buffer.sample(1, timeout=200) for _ in range(10)])
    trainers = [train.options(resources={node: 1}).remote(buffer) for node in ("first", "second")]
    batch = groups(20)
    buffer.extend(batch)
    drawn = [group for batches in ray.get(trainers) for batch in batches for group in group_ids(batch)]
    assert sorted(drawn) == group_ids(batch)


@pytest.mark.slow
def test_tensordicts_and_priorities(ray):
    with RayBuffer(lambda: ReplayBuffer(LazyTensorStorage(8), PrioritizedSampler(alpha=1), seed=0)) as buffer:
        keys = buffer.extend(TensorDict(x=torch.arange(2), batch_size=[2]))
        buffer.update_priorities(keys, torch.tensor([1e-9, 1.0], requires_grad=True))
        buffer.update_priorities(keys, [1e-70, 1e-60])  # both are 0 in float32
        sample = buffer.draw(4)
        assert sample.batch["x"].tolist() == [1] * 4
        assert sample.keys.tolist() == [keys[1]] * 4


@pytest.mark.slow
def test_a_lost_buffer_is_an_error_and_its_store_opens_again(ray, tmp_path):
    batch, path = groups(2), tmp_path / "store"
    with RayBuffer(lambda: ReplayBuffer(LazyMemmapStorage(8, path=path))) as buffer:
        buffer.extend(batch)
        ray.kill(buffer._actor)
        with pytest.raises(ray.exceptions.RayActorError):
            buffer.sample(1)
    with RayBuffer(lambda: ReplayBuffer.open(path)) as reopened:
        assert reopened[:] == batch
