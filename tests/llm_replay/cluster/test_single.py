"""The buffer actor on a real cluster. An actor is slow to start, so the ordinary tests share one."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict import TensorDict

from llm_data import Trajectories
from llm_data.files import read_trajectories, write_trajectories
from llm_data.record.table import COLUMNS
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
from llm_replay.encoding.wire import to_wire
from tests.llm_data.record.open_columns import NEW_COLUMNS, nested_rows, new_columns, open_batch  # noqa: F401


def use_once():
    return ReplayBuffer(LazyTensorStorage(1000), GroupSampler(max_uses=1), limiter=RateLimiter())


def with_new_columns():
    """The actor's process needs the same table."""
    COLUMNS.update(NEW_COLUMNS)
    return use_once()


@pytest.fixture(scope="module")
def buffer(ray):
    with RayBuffer(with_new_columns, actor_options={"resources": {"second": 1}}) as buffer:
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


def test_large_batches_cross_nodes_whatever_the_size_of_the_last(buffer):
    for length in (40_000, 40_000, 120_000, 10, 10):
        ids = torch.randint(152_000, (2 * length,))
        batch = Trajectories.from_flat(ids, [0, length, 2 * length], ids >= 0, rows={"group_id": int(ids[0])})
        buffer.extend(batch)
        assert buffer.sample(1) == batch


def test_a_caller_that_waits_holds_up_no_other(buffer):
    with ThreadPoolExecutor(1) as judge:
        buffer.update(buffer.lacking("advantage").keys, advantage=0)
        lacking = judge.submit(buffer.lacking, "advantage", timeout=60)
        time.sleep(0.2)
        keys = buffer.extend(groups(1))
    assert lacking.result().keys.equal(keys)
    buffer.sample(1)


def test_a_checkpoint_brings_back_what_was_not_yet_drawn(buffer, tmp_path):
    buffer.extend(groups(2))
    buffer.save(tmp_path / "saved")
    first = buffer.sample(2)
    buffer.load(tmp_path / "saved")
    assert buffer.sample(2) == first


@pytest.mark.usefixtures("new_columns")
def test_a_column_that_only_the_table_declares_survives(buffer):
    batch = open_batch()
    assert NEW_COLUMNS.keys() <= batch.columns().keys()
    keys = buffer.extend(batch).tolist()
    drawn, order, _ = buffer.draw(3)
    assert nested_rows(drawn) == nested_rows(batch[[keys.index(key) for key in order.tolist()]])
    assert buffer[-len(batch) :] == batch


def test_late_fields(buffer):
    keys = buffer.extend(groups(1))
    assert keys[-1] in buffer.lacking("reward").keys
    buffer.update(keys, reward=[1, 2], tokens={"half": torch.ones(6).bfloat16()})
    assert keys[-1] not in buffer.lacking("half").keys
    assert buffer.summary()["rows.reward"][-2:].tolist() == [1, 2]
    assert buffer.sample(1).tokens.extra["half"].tolist() == [1] * 6


@pytest.mark.parametrize(("prompt", "most"), [(1024, 9), (32_768, 25)])
def test_a_prompt_travels_once_for_its_group(prompt, most):
    ids = torch.randint(152_000, (8, prompt + 4096))
    ids[:, :prompt] = ids[0, :prompt].clone()
    mask = (torch.arange(prompt + 4096) >= prompt).repeat(8)
    batch = Trajectories.from_flat(
        ids.flatten(), torch.arange(9) * ids.shape[1], mask, -torch.rand(len(mask)) * mask
    )
    assert len(pickle.dumps(to_wire(batch), protocol=5)) / (8 * 4096) <= most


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
