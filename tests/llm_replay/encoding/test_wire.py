"""A storage that takes and gives encoded rows, beside one that takes and gives the batches themselves."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from llm_data import Trajectories
from llm_replay import GroupSampler, ListStorage, ReplayBuffer
from llm_replay.cluster.inline import cut, joined, slices_for
from llm_replay.encoding.wire import from_wire, stored_to_wire, to_wire, write_to_wire
from llm_replay.storages import base
from tests.llm_data.record.open_columns import new_columns, open_batch  # noqa: F401
from tests.llm_replay.rows import STORAGES, numbered, rich, steps
from tests.llm_replay.storages.open_rows import late_fields, pictured


def sent(encoded):
    """As it arrives from Ray's object store: read-only."""
    buffers = []
    message = pickle.dumps(encoded, protocol=5, buffer_callback=buffers.append)
    return pickle.loads(message, buffers=[bytes(buffer.raw()) for buffer in buffers])


def fetched(buffer, keys):
    return from_wire(sent(stored_to_wire(buffer.storage.chunks, np.array(keys, np.int64))))


@settings(max_examples=40)
@given(
    st.sampled_from(STORAGES),
    st.lists(st.integers(0, 999), min_size=1, max_size=3),
    st.sampled_from([2, 2**17, 2**25, 2**33]),
    st.lists(st.integers(0, 35), max_size=20),
)
def test_any_rows_go_in_and_come_out_encoded(storage, seeds, top_id, chosen):
    batches = [rich(seed, top_id=top_id) for seed in seeds]
    with ReplayBuffer(storage(99)) as ours, ReplayBuffer(storage(99)) as plain:
        keys = torch.cat([ours.extend(sent(write_to_wire(batch)), version=7) for batch in batches])
        assert keys.equal(torch.cat([plain.extend(batch, version=7) for batch in batches]))
        assert ours.storage.chunks.index.entries.tobytes() == plain.storage.chunks.index.entries.tobytes()
        assert ours.version == 7
        whole, chosen = Trajectories.cat(batches), [row % len(keys) for row in chosen]
        assert ours[:] == whole
        assert fetched(ours, keys[chosen].tolist()) == whole[chosen]


@pytest.mark.usefixtures("new_columns")
@pytest.mark.parametrize("storage", STORAGES)
def test_new_columns_images_and_late_fields(storage):
    mixed = open_batch(2)[[0, 2, 4, 1, 3, 5]]
    for batches in ([numbered(range(4)), mixed, numbered(range(4, 8))], [pictured(range(4)), pictured([20])]):
        buffer = ReplayBuffer(storage(99))
        keys = torch.cat([buffer.extend(sent(write_to_wire(batch))) for batch in batches])
        assert buffer[:] == Trajectories.cat(batches)
        buffer.storage.update(np.array([1, 3]), late_fields([1, 3]))
        for chosen in (slice(None), [4, 3, 0, 3], [2], slice(0)):
            assert fetched(buffer, keys[chosen].tolist()) == buffer[chosen]


def test_tensordicts():
    grid = TensorDict({"a": torch.rand(3, 2, 5), "n": {"b": torch.rand(3, 2) < 0.5}}, [3, 2])
    for batch in (steps(range(3)), grid, TensorDict({"none": torch.ones(3, 0)}, [3])):
        buffer = ReplayBuffer(ListStorage(9))
        buffer.extend(sent(write_to_wire(batch)))
        assert (fetched(buffer, [2, 0, 2]) == batch[[2, 0, 2]]).all()


def test_a_write_of_the_same_columns_is_never_decoded(monkeypatch):
    monkeypatch.setattr(base, "from_wire", None)
    buffer = ReplayBuffer(ListStorage(9), GroupSampler())
    for first in (0, 4):
        buffer.extend(sent(write_to_wire(numbered(range(first, first + 4)))))
    assert len(buffer.sample(1)) == 4


def test_a_read_sends_a_prompt_once_and_no_other_rows_bytes():
    ids = [[*range(3000), *[row] * 100] for row in range(8)] + [list(range(5000, 9000))]
    batch = Trajectories.from_lists(ids, [[False] * len(row) for row in ids])
    buffer = ReplayBuffer(ListStorage(9))
    buffer.extend(batch)
    size = len(stored_to_wire(buffer.storage.chunks, np.array([5, 1, 1, 2])).rows.data)
    assert 2 * 3300 < size <= len(to_wire(batch[[5, 1, 2]]).rows.data) + 16


def test_a_bad_write_is_refused_by_its_sender_or_by_the_storage():
    batch, buffer = numbered(range(4)), ReplayBuffer(ListStorage(9))
    batch.rows.reward[2] = torch.inf
    with pytest.raises(ValueError, match=r"rows.reward, row 2"):
        write_to_wire(batch)
    with pytest.raises(ValueError, match=r"rows.reward, row 2"):
        buffer.extend(to_wire(batch))
    assert not len(buffer)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_damaged_write_is_refused(storage):
    buffer, write = ReplayBuffer(storage(9)), write_to_wire(pictured(range(4)))
    digests, items = write.files["files"]
    for array in (write.rows.data, write.rows.entries, digests, items.data, items.entries):
        for at in (0, -1):
            array.view(np.uint8)[at] ^= 1
            with pytest.raises(OSError, match="damaged on their way"):
                buffer.extend(write)
            array.view(np.uint8)[at] ^= 1
    with pytest.raises(OSError, match="damaged on their way"):
        buffer.extend(replace(write, rows=write.rows._replace(data=write.rows.data[:-1])))
    assert not len(buffer)
    assert len(buffer.extend(write)) == 4


@pytest.mark.parametrize("count", [0, 2, 3, 5])
def test_slices_join_again(count):
    batch = TensorDict({"x": torch.rand(5, 12_000)}, [5])
    rest, slices = cut(to_wire(batch), count)
    assert len(slices) == count
    assert bool(len(rest.rows.data)) == (count < slices_for(batch["x"].nbytes))
    assert (from_wire(joined(sent(rest), slices)) == batch).all()
