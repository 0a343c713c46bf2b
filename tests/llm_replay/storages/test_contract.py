"""What every storage must do."""

import math

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from llm_data import Trajectories
from llm_replay import LazyTensorStorage, NotEnoughRows, ReplayBuffer
from tests.llm_replay.rows import STORAGES, numbered, numbers_of, rich, steps


@pytest.fixture(params=STORAGES)
def storage(request):
    return request.param


@pytest.mark.parametrize("seed", range(3))
def test_every_field_comes_back_in_the_order_given(storage, seed):
    batches = [rich(seed), rich(seed + 10, top_id=2), rich(seed + 20, top_id=2**40)]
    buffer = ReplayBuffer(storage(100))
    for batch in batches:
        buffer.extend(batch)
    whole = Trajectories.cat(batches)
    assert buffer[:] == whole
    chosen = torch.tensor([35, 0, 0, 17, -2])
    assert buffer[chosen] == whole[chosen]
    assert buffer[3] == whole[3]
    assert buffer[30:2:-3] == whole[torch.arange(30, 2, -3)]
    assert buffer[whole.lengths > 9] == whole[whole.lengths > 9]
    assert buffer[5:5] == whole[5:5]
    buffer.sample(50).validate()


def test_keys_name_the_rows_that_were_given(storage):
    buffer = ReplayBuffer(storage(100), seed=0)
    order = [0, 4, 1, 8, 5, 2]
    number_of = dict(zip(buffer.extend(numbered(order)).tolist(), order, strict=True))
    batch, keys, weights = buffer.draw(30)
    assert [number_of[key] for key in keys.tolist()] == numbers_of(batch)
    assert weights.tolist() == [1.0] * 30


def test_ids_are_never_wrapped(storage, tmp_path):
    ids = [[1, top] for top in (65_535, 65_536, 70_000, 2**24 - 1, 2**24, 2**32 - 1, 2**32, 2**63 - 1)]
    buffer = ReplayBuffer(storage(100))
    for row in ids:
        buffer.extend(Trajectories.from_lists([row], [[False, True]]))
    assert buffer[:].to_lists()["ids"] == ids
    buffer.save(tmp_path)
    buffer.load(tmp_path)
    assert buffer[:].to_lists()["ids"] == ids


def test_unusual_values_are_kept_bit_for_bit(storage):
    batch = numbered(range(1, 5))
    batch.tokens.version.fill_(3)
    batch.tokens.log_probs[4:11] = torch.tensor([-0.0, -1, math.nan, 0, -math.nan, -math.inf, 1e-4])
    buffer = ReplayBuffer(storage(4))
    buffer.extend(batch)
    assert buffer[:] == batch
    assert torch.equal(buffer[:].tokens.log_probs.view(torch.int32), batch.tokens.log_probs.view(torch.int32))


@pytest.mark.parametrize(
    ("column", "at", "value"),
    [
        ("rows.reward", 1, math.inf),
        ("tokens.ids", 5, -100),
        ("tokens.log_probs", 4, 3.0),
        ("tokens.log_probs", 4, math.inf),
        ("tokens.log_probs", 0, -1.0),
        ("rows.group_id", 2, -1),
    ],
)
def test_an_invalid_value_is_refused_before_it_is_stored(storage, column, at, value):
    buffer, batch = ReplayBuffer(storage(4)), numbered(range(4, 8))
    buffer.extend(numbered(range(4)))
    batch.columns()[column][at] = value
    with pytest.raises(ValueError, match=f"{column}, row "):
        buffer.extend(batch)
    assert buffer[:] == numbered(range(4))


def test_a_row_past_the_limit_is_refused_before_any_copy(storage, monkeypatch):
    columns = numbered([0]).columns()
    columns |= {key: values[:1].expand(2**30) for key, values in columns.items() if key.startswith("tokens.")}
    huge = Trajectories.from_columns(columns | {"offsets": torch.tensor([0, 2**30])})
    wide = TensorDict({"pixels": torch.zeros(1).expand(1, 2**31)}, [1])
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda _: pytest.fail("a copy was made"))
    for batch, message in ((huge, "1,073,741,823 tokens in a row"), (wide, "bytes in a row")):
        with pytest.raises(ValueError, match=message):
            ReplayBuffer(storage(4)).extend(batch)


def test_tensordicts_of_any_type_and_layout(storage):
    rows = TensorDict(
        {
            "strided": torch.arange(48).view(2, 6, 4).transpose(0, 1),
            "expanded": torch.tensor(2.5, dtype=torch.bfloat16).expand(6, 2),
            "learned": torch.randn(6, 2, requires_grad=True),
            "conjugate": torch.randn(6, 2, dtype=torch.complex64).conj(),
            "nothing": torch.empty(6, 2, 0),
            "next": {"done": torch.rand(6, 2) < 0.5, "deep": {"a.b": torch.rand(6, 2, dtype=torch.float64)}},
        },
        [6, 2],
    )
    buffer = ReplayBuffer(storage(10))
    buffer.extend(rows)
    buffer.extend(lazy_stack(list(rows[:2].detach())))
    assert buffer[:].batch_size == (8, 2)
    assert (buffer[:] == torch.cat([rows, rows[:2]])).all()
    assert (buffer[1] == rows[1]).all()
    assert not buffer.sample(3)["learned"].requires_grad


def test_nothing_aliases_the_callers_tensors(storage):
    for make, tensors in ((numbered, Trajectories.columns), (steps, dict)):
        given, buffer = make(range(4)), ReplayBuffer(storage(4))
        buffer.extend(given)
        for batch in (given, buffer.sample(8), buffer[:]):
            for values in tensors(batch).values():
                values.zero_()
        torch.testing.assert_close(
            tensors(buffer[:]), tensors(make(range(4))), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.set("new", torch.zeros(2)), r"adds \['new'\]"),
        (lambda rows: rows.exclude("seen"), r"lacks \['seen'\]"),
        (lambda rows: rows.set("seen", torch.zeros(2, 4)), r"'seen'.*\[3\].*\[4\]"),
        (lambda rows: rows.set("seen", torch.zeros(2, 3).double()), "'seen'.*float64"),
        (lambda rows: rows.set_non_tensor("seen", "text"), "'seen'.*dense tensors"),
        (lambda rows: rows[0], "no batch dimension"),
        (lambda rows: [1, 2], "not a list"),
        (lambda rows: numbered(range(2)), "holds TensorDicts"),
    ],
)
def test_a_write_that_does_not_fit_the_schema_changes_nothing(storage, change, message):
    buffer = ReplayBuffer(storage(3))
    buffer.extend(steps(range(3)))
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.extend(change(steps([8, 9])))
    assert (buffer[:] == steps(range(3))).all()


def test_trajectories_with_an_extra_that_cannot_be_absent_or_broken_offsets_are_refused(storage):
    buffer = ReplayBuffer(storage(4))
    buffer.extend(numbered(range(4)))
    extra, broken = numbered([4]), numbered([4, 8, 5])
    extra.rows.extra["more"] = torch.zeros(1, dtype=torch.bool)
    broken.offsets[-1] += 10**6
    for batch, message in ((extra, "rows.extra.more"), (broken, "items")):
        with pytest.raises(ValueError, match=message):
            buffer.extend(batch)
    assert buffer[:] == numbered(range(4))


def test_the_oldest_groups_go_whole(storage):
    buffer = ReplayBuffer(storage(10))
    buffer.extend(numbered(range(8)))
    buffer.extend(numbered(range(8, 11)))
    assert numbers_of(buffer[:]) == list(range(4, 11))
    buffer.extend(numbered(range(12, 40)))
    assert numbers_of(buffer[:]) == list(range(32, 40))


def test_a_group_over_capacity_is_refused_and_fixes_no_schema(storage):
    for limits, unit in (({"max_size": 3}, "4 rows"), ({"max_tokens": 50}, "62 tokens")):
        buffer = ReplayBuffer(storage(**limits))
        large = numbered(range(4))
        large.rows.extra["more"] = torch.zeros(4)
        with pytest.raises(ValueError, match=unit):
            buffer.extend(large)
        buffer.extend(numbered([0]))
        assert len(buffer) == 1


def test_an_empty_buffer(storage):
    buffer = ReplayBuffer(storage(4))
    buffer.extend(numbered([0])[:0])
    assert len(buffer) == len(buffer[:]) == len(buffer.summary()["lengths"]) == 0
    with pytest.raises(NotEnoughRows, match="0 rows"):
        buffer.sample(1)
    with pytest.raises(IndexError, match="out of range"):
        buffer[0]


def test_summary(storage):
    buffer, batch = ReplayBuffer(storage(100)), rich(0)
    buffer.extend(batch)
    summary = buffer.summary([5, 2])
    assert torch.equal(summary["rows.extra.flags"], batch.rows.extra["flags"][[5, 2]])
    assert torch.equal(summary["lengths"], batch.lengths[[5, 2]])
    assert not any(name.startswith("tokens") for name in summary)
    oldest = [min(row.tokens.version[row.tokens.mask].tolist(), default=-1) for row in batch]
    assert buffer.summary()["version"].tolist() == oldest


def test_a_closed_buffer_says_so(storage):
    with ReplayBuffer(storage(4)) as buffer:
        buffer.extend(numbered([0]))
    buffer.close()
    for use in (len, lambda b: b[:], lambda b: b.sample(1), lambda b: b.extend(numbered([0]))):
        with pytest.raises(ValueError, match="closed"):
            use(buffer)


@pytest.mark.parametrize("size", [None, 0, -1, 2.5, "4"])
def test_a_bad_capacity(storage, size):
    with pytest.raises(ValueError, match="max_size"):
        storage(size)


def test_the_ring_stops_growing():
    buffer, sizes = ReplayBuffer(LazyTensorStorage(4)), []
    for number in range(1000):
        buffer.extend(steps([number]))
        sizes.append(len(buffer.storage.chunks.ring))
    assert sizes[10] == sizes[-1] < 20 * 20
