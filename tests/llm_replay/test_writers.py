"""A buffer given to the writers of ``llm_data.files``."""

import json

import pytest

from llm_data.files import IndexedDataset, read_trajectories, write_indexed, write_jsonl, write_trajectories
from llm_data.files.writing import each_batch
from llm_replay import EpochSampler, ListStorage, ReplayBuffer
from tests.llm_replay.rows import STORAGES, ids_of, numbered, numbers_of, steps


@pytest.mark.parametrize("storage", STORAGES)
def test_every_row_is_written_once_in_order_and_no_draw_is_spent(storage, tokenizer, tmp_path):
    with ReplayBuffer(storage(600), EpochSampler(max_uses=1), batch_size=7) as buffer:
        buffer.extend(numbered(range(400)))
        buffer.extend(numbered(range(400, 700)))
        ids = [ids_of(number) for number in range(100, 700)]
        assert write_trajectories(buffer, tmp_path / "a.parquet") == 600
        assert read_trajectories(tmp_path / "a.parquet") == buffer[:]
        write_jsonl(buffer, tmp_path / "a.jsonl", tokenizer)
        assert [json.loads(line)["ids"] for line in (tmp_path / "a.jsonl").read_bytes().splitlines()] == ids
        write_indexed(buffer, tmp_path / "a.idx", 1000)
        assert [row.tolist() for row in IndexedDataset(tmp_path / "a.idx")] == ids
        assert len(buffer.sample(600)) == 600


def test_an_eviction_meanwhile_never_loses_a_row_in_silence():
    buffer = ReplayBuffer(ListStorage(600))
    buffer.extend(numbered(range(600)))
    ahead, behind = each_batch(buffer), each_batch(buffer)
    assert numbers_of(next(ahead)) == numbers_of(next(behind)) == list(range(512))
    buffer.extend(numbered(range(600, 1112)))
    assert [numbers_of(batch) for batch in ahead] == [list(range(512, 600))]
    buffer.extend(numbered([1112]))
    with pytest.raises(RuntimeError, match="evicted"):
        next(behind)


def test_an_empty_buffer_is_written_and_one_of_tensordicts_is_refused(tmp_path):
    buffer = ReplayBuffer(ListStorage(9))
    assert write_trajectories(buffer, tmp_path / "a.parquet") == 0
    buffer.extend(steps(range(3)))
    with pytest.raises(TypeError, match="TensorDict"):
        write_trajectories(buffer, tmp_path / "a.parquet")
