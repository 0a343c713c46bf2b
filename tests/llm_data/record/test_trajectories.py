import copy
import json
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from llm_data import Finish, Trajectories
from llm_data.record.totals import totals_of
from tests.llm_data.record.strategies import as_rows, batches


@given(batches(min_rows=1), st.data())
def test_indexing_agrees_with_a_list_of_rows(batch, data):
    rows, count = as_rows(batch), len(batch)
    picks = data.draw(st.lists(st.integers(-count, count - 1), max_size=8))
    span = data.draw(st.slices(count))
    flags = data.draw(st.lists(st.booleans(), min_size=count, max_size=count))
    for index, expected in [
        (picks, [rows[i] for i in picks]),
        (torch.tensor(picks, dtype=torch.int32), [rows[i] for i in picks]),
        (span, rows[span]),
        (torch.tensor(flags), [row for row, flag in zip(rows, flags, strict=True) if flag]),
        (-1, rows[-1:]),
        (torch.tensor(0), rows[:1]),
    ]:
        batch[index].validate()
        assert as_rows(batch[index]) == expected


@given(st.lists(batches(), min_size=1, max_size=3))
def test_cat_agrees_with_joined_lists(pieces):
    joined = Trajectories.cat(pieces)
    joined.validate()
    assert as_rows(joined) == [row for piece in pieces for row in as_rows(piece)]


@settings(max_examples=10)
@given(batches())
def test_copies_and_saved_batches_are_equal(tmp_path_factory, batch):
    path = tmp_path_factory.mktemp("saved") / "batch"
    batch.save(path)
    for other in (pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch), Trajectories.load(path)):
        assert as_rows(other) == as_rows(batch)
        assert other == batch


def test_a_slice_copies_no_tokens_and_pickles_only_its_own(batch):
    for view in (batch[1:], batch[1]):
        assert view.tokens.ids.data_ptr() == batch.tokens.ids[2:].data_ptr()
    large = Trajectories.from_lists([[1] * 1000] * 100, [[0] * 1000] * 100)
    assert len(pickle.dumps(large[3])) < len(pickle.dumps(large)) / 40


def test_offsets_past_two_to_the_31(batch):
    total = 2**31 + 5
    columns = Trajectories.from_lists([[1], [1]], [[0], [0]]).columns()
    columns |= {key: values[:1].expand(total) for key, values in columns.items() if key.startswith("tokens")}
    large = Trajectories.from_columns(columns | {"offsets": torch.tensor([0, total - 3, total])})
    assert large[1].tokens.ids.tolist() == large[[1]].tokens.ids.tolist() == [1, 1, 1]


def test_batch_operations_act_on_rows(batch):
    assert torch.cat([batch[:2], batch[2:]]).info == ["p", "p", {"q": "世界"}]
    assert (
        [len(piece) for piece in batch.split(2)] == [len(piece) for piece in torch.chunk(batch, 2)] == [2, 1]
    )
    assert list(batch) == list(batch.unbind()) == [batch[0], batch[1], batch[2]]
    assert batch
    assert not batch[:0]
    assert batch[0] != batch[1]


@pytest.mark.parametrize("dataset", [lambda batch: batch, list])
def test_a_data_loader_gives_batches_of_rows(batch, dataset):
    assert list(DataLoader(dataset(batch), batch_size=2)) == [batch[:2], batch[2:]]


@pytest.mark.parametrize(
    "operation",
    [
        lambda b: torch.stack([b, b]),
        lambda b: b + 1,
        lambda b: b.sum(),
        lambda b: b.bfloat16(),
        lambda b: b.reshape(-1),
        lambda b: b.apply(torch.neg),
        lambda b: b.size(0),
        lambda b: b.__setitem__(0, b[1]),
        lambda b: b["ids"],
        lambda b: b[0, 1],
    ],
)
def test_other_operations_raise(batch, operation):
    with pytest.raises(TypeError, match="Trajectories"):
        operation(batch)


@pytest.mark.parametrize("index", [3, -4, [0, 3], torch.tensor([-4]), torch.tensor([True]), torch.zeros(1)])
def test_a_bad_index_raises(batch, index):
    with pytest.raises(IndexError):
        batch[index]


def test_cat_names_the_field_that_differs(batch):
    other = batch.clone()
    del other.tokens.extra["values"]
    with pytest.raises(ValueError, match=r"tokens\.extra\.values is .* in batch 0 and missing in batch 1"):
        Trajectories.cat([batch, other])
    assert Trajectories.cat([Trajectories.from_lists([], []), batch]) == batch


def test_casts_leave_built_in_fields_alone(batch):
    cast = batch.to(torch.bfloat16)
    changed = [key for key, values in batch.columns().items() if cast.columns()[key].dtype != values.dtype]
    assert changed == ["tokens.extra.values"]
    for tokens in (cast.tokens, batch.tokens.to(torch.bfloat16), batch.tokens.bfloat16()):
        assert tokens.ids[1] == 49151
        assert torch.equal(tokens.log_probs, batch.tokens.log_probs)
        assert (tokens.extra["values"].dtype, tokens.extra["experts"].dtype) == (torch.bfloat16, torch.int64)


def test_moving_takes_every_field_and_the_totals(batch):
    (micro,) = batch.micro_batches(100)
    moved = micro.to("meta")
    assert all(values.is_meta for values in [*moved.columns().values(), moved.totals])
    assert totals_of(pickle.loads(pickle.dumps(micro)))["tokens"] == totals_of(micro[:1])["tokens"] == 3


def test_a_clone_shares_nothing_and_a_copy_takes_its_own_fields(batch):
    batch.clone().tokens.ids.zero_()
    batch.copy().rows.advantage = 1
    assert batch.tokens.ids[0] == 4
    assert batch.rows.advantage.isnan().all()


def test_with_mask_only_narrows(batch):
    narrowed = batch.with_mask(torch.tensor([1, 0, 1, 0, 1, 1]))
    narrowed.validate()
    assert narrowed.to_lists()["mask"] == [[False, False], [False, False, True], [False]]
    assert narrowed.tokens.log_probs.tolist() == [0, 0, 0, 0, -2, 0]
    assert batch.tokens.mask.sum() == 3


def test_an_episode_is_cut_short_only_by_a_limit():
    batch = Trajectories.from_lists([[1]] * len(Finish), [[0]] * len(Finish))
    batch.rows.finish = list(Finish)
    names = {finish.name for finish, cut in zip(Finish, batch.cut_short, strict=True) if cut}
    assert names == {"LENGTH", "CONTEXT", "TURNS", "TIME"}


def test_gradients_flow_through_chosen_rows(batch):
    values = batch.tokens.extra["values"].requires_grad_()
    batch[[1, 1]].tokens.extra["values"].sum().backward()
    assert values.grad.tolist() == [0, 0, 2, 2, 2, 0]


def test_strings_in_extra_are_pointed_to_info(batch):
    batch.rows.extra["tag"] = ["a", "b", "c"]
    with pytest.raises(TypeError, match=r"rows.extra\['tag'\].*batch.info"):
        batch[0]


def test_info_is_a_copy_and_can_be_replaced(batch):
    batch.info[2]["q"] = "changed"
    assert batch.info[-1] == {"q": "世界"}
    batch.info = [json.loads('"\\ud800"'), None, 3]
    assert batch[[2, 0]].info == [3, "\ud800"]
    with pytest.raises(ValueError, match="info has 1 entries for 3 rows"):
        batch.info = [1]


def test_repr(batch):
    assert repr(batch[:2]) == (
        "Trajectories(2 rows, 4 turns, 5 tokens (3 sampled), 2 episodes in 1 group, cpu)\n"
        "  row 0: 2 tokens (1 sampled), reward 1, finish unknown, ids [4 49151]\n"
        "  row 1: 3 tokens (2 sampled), reward 0.5, finish unknown, ids [4 6 7]\n"
        "  tokens.extra.values: torch.float32 [5]\n"
        "  tokens.extra.experts: torch.int64 [5, 2]"
    )


@given(batches(), st.data())
def test_groups_and_episodes_gather_their_rows_in_order(batch, data):
    ids = data.draw(st.lists(st.integers(-1, 2), min_size=len(batch), max_size=len(batch)))
    rows = range(len(batch))
    firsts = [row for row in rows if ids[row] == -1 or ids[row] not in ids[:row]]
    sets = [[first] if ids[first] == -1 else [r for r in rows if ids[r] == ids[first]] for first in firsts]
    by_group, by_episode = batch.copy(), batch.copy()
    by_group.rows.group_id = by_episode.rows.episode_id = torch.tensor(ids, dtype=torch.int64)
    assert by_group.groups() == [by_group[members] for members in sets]
    assert by_episode.episodes() == [by_episode[members] for members in sets]
