import dataclasses
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_data import LLMData, LLMInput, LLMOutput, Trajectories
from tests.llm_data.record.strategies import batches

SIDES = st.sampled_from(["left", "right"])


def tokens_of(batch):
    return {key: batch.to_lists()[key] for key in ("ids", "mask", "log_probs")}


@given(batches(), SIDES)
def test_padding_agrees_with_padded_lists_and_comes_back(batch, side):
    rows = batch.to_lists()["ids"]
    fills = [[2] * (max(map(len, rows)) - len(row)) for row in rows]
    data = batch.to_padded(2, side=side)  # 2 is also among the ids
    assert data.tokens.tolist() == [
        r + f if side == "right" else f + r for r, f in zip(rows, fills, strict=True)
    ]
    assert tokens_of(Trajectories.from_padded(data)) == tokens_of(batch)
    pairs = batch.tokens.extra["pair"]
    assert torch.equal(batch.unpad(batch.pad(pairs, fill=-1, side=side), side=side), pairs)


@given(batches(min_rows=1))
def test_jagged_tensors_come_back(batch):
    ids = batch.to_jagged()
    assert [row.tolist() for row in ids.unbind()] == batch.to_lists()["ids"]
    back = Trajectories.from_jagged(
        ids, batch.to_jagged(batch.tokens.mask), batch.to_jagged(batch.tokens.log_probs)
    )
    assert tokens_of(back) == tokens_of(batch)


def test_a_jagged_view_pads_to_the_longest_row():
    batch = Trajectories.from_lists([[1, 2], [3, 4, 5]], [[0, 1], [0, 1, 1]])
    assert batch.to_jagged().to_padded_tensor(0).tolist() == [[1, 2, 0], [3, 4, 5]]


@pytest.mark.parametrize(
    "ends",
    [
        {"response_mask": torch.tensor([[1, 1, 0], [1, 1, 1]])},
        {"tokens_response_list": [[5, 2], [5, 6, 2]]},
    ],
)
def test_stop_tokens_that_equal_the_pad_id_are_kept(ends):
    data = LLMOutput(
        tokens=torch.tensor([[2, 4], [3, 4]]),
        token_list=[[4], [3, 4]],
        tokens_response=torch.tensor([[5, 2, 2], [5, 6, 2]]),
        log_probs=torch.tensor([[-1.0, -2, -9], [-3, -4, -5]]),
        batch_size=[2],
        **ends,
    )
    assert tokens_of(Trajectories.from_padded(data)) == {
        "ids": [[4, 5, 2], [3, 4, 5, 6, 2]],
        "mask": [[0, 1, 1], [0, 0, 1, 1, 1]],
        "log_probs": [[0, -1, -2], [0, 0, -3, -4, -5]],
    }


def test_row_ends_are_never_guessed():
    tokens = torch.tensor([[1, 0]])
    with pytest.raises(ValueError, match="attention_mask"):
        Trajectories.from_padded(LLMInput(tokens=tokens, batch_size=[1]))
    with pytest.raises(ValueError, match="different ids"):
        Trajectories.from_padded(LLMInput(tokens=tokens, token_list=[[7]], batch_size=[1]))
    with pytest.raises(ValueError, match="side"):
        Trajectories.from_lists([[1]], [[0]]).to_padded(0, side="top")


@pytest.mark.parametrize("cls", [LLMInput, LLMOutput, LLMData])
@pytest.mark.parametrize("lists", [[[49151], [3, 4]], [[0, 49151], [3, 4]]])
def test_padded_classes_index_join_and_cast(cls, lists):
    data = cls(tokens=torch.tensor([[0, 49151], [3, 4]]), token_list=lists, text=["p", "q"], batch_size=[2])
    joined = pickle.loads(pickle.dumps(torch.cat([data, data[:1]]).to(torch.bfloat16)))
    assert joined.tokens[0].tolist() == [0, 49151]
    assert joined.token_list == [*lists, lists[0]]
    assert joined.text == ["p", "q", "p"]
    data.token_list = lists[::-1]
    assert data[0].token_list == [3, 4]


def test_llm_data_has_the_fields_of_both():
    names = [{field.name for field in dataclasses.fields(cls)} for cls in (LLMInput, LLMOutput, LLMData)]
    assert names[0] == {"tokens", "attention_mask", "token_list", "text"}
    assert names[2] == names[0] | names[1]
