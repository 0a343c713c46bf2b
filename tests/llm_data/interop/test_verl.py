import pickle

import numpy as np
import pytest
import torch
from hypothesis import given

from llm_data import Trajectories
from llm_data.interop import from_verl, to_verl
from tests.llm_data.files.batches import MASKS, ROLLOUT_MASKS, batches, make_batch

verl = pytest.importorskip("verl")


@given(batches(ROLLOUT_MASKS, min_rows=1))
def test_round_trips_are_exact_after_verl_reorders_splits_and_ships_the_batch(batch):
    data = to_verl(batch, pad_id=0, prompt_length=5, response_length=6)
    order = torch.arange(len(batch)).flip(0)
    data.reorder(order)
    data = pickle.loads(pickle.dumps(verl.DataProto.concat(data.chunk(len(batch)))))
    assert from_verl(data) == batch[order]


def test_the_layout_is_the_agent_loops():
    batch = Trajectories.from_lists(
        [[4, 5, 6, 7, 2], [4, 2]],
        [[0, 0, 1, 0, 1], [0, 1]],
        [[0, 0, -1, 0, -2], [0, -3]],
        [0.5, 1],
        ["g", "g"],
    )
    batch.tokens.extra["routed_experts"] = torch.ones(7, 3, 2, dtype=torch.uint8)
    data = to_verl(batch, pad_id=2, response_length=4)
    expected = {
        "prompts": [[4, 5], [2, 4]],
        "responses": [[6, 7, 2, 2], [2, 2, 2, 2]],
        "response_mask": [[1, 0, 1, 0], [1, 0, 0, 0]],
        "input_ids": [[4, 5, 6, 7, 2, 2], [2, 4, 2, 2, 2, 2]],
        "attention_mask": [[1, 1, 1, 1, 1, 0], [0, 1, 1, 0, 0, 0]],
        "position_ids": [[0, 1, 2, 3, 4, 4], [0, 0, 1, 1, 1, 1]],
        "rollout_log_probs": [[-1, 0, -2, 0], [-3, 0, 0, 0]],
        "rm_scores": [[0, 0, 0.5, 0], [1, 0, 0, 0]],
    }
    assert {key: data.batch[key].tolist() for key in expected} == expected
    assert data.batch["routed_experts"].shape == (2, 6, 3, 2)
    assert from_verl(data) == batch

    tensors = {key: torch.tensor(values) for key, values in expected.items()}
    tensors["advantages"] = torch.tensor([[1.0] * 4, [-1.0] * 4])
    others = {"uid": ["a", "a"], "reward_model": [{"ground_truth": np.int64(n)} for n in (1, 2)]}
    theirs = from_verl(verl.DataProto.from_dict(tensors, others))
    assert theirs.to_lists() | {"group": None} == batch.to_lists() | {"group": None}
    assert theirs.rows.group_size.tolist() == [2, 2]
    assert theirs.tokens.extra["advantage"].tolist() == [0, 0, 1, 1, 1, 0, -1]
    assert theirs.info[1] == {"reward_model": {"ground_truth": 2}}


def test_rewards_and_groups_that_verl_assigns_come_back():
    batch = Trajectories.from_lists([[1] * len(mask) for mask in MASKS], MASKS)
    data = to_verl(batch, 0)
    assert not {"rm_scores", "rollout_log_probs"} & set(data.batch.keys())
    assert from_verl(data) == batch
    data.batch["token_level_scores"] = data.batch["response_mask"].float()
    data.non_tensor_batch["uid"] = np.array(["a", "b", "a"], dtype=object)
    back = from_verl(data)
    assert (back.rows.reward.tolist(), back.rows.group_size.tolist()) == ([3, 1, 1], [2, 1, 2])


@pytest.mark.parametrize(
    ("key", "index", "value", "cause"),
    [
        ("rows.reward", 1, torch.nan, "row 1 is unscored"),
        ("rows.segment", 2, 1, "row 2 continues an episode"),
        ("rows.prompt_length", 1, 2, "row 1 has no response"),
        ("rows.prompt_length", 0, 3, "row 0 has a policy token"),
        ("rows.prompt_length", 0, 0, "row 0 has a response of 6 tokens; the limit is 4"),
        ("tokens.log_probs", 7, torch.nan, "row 1 lacks log-probs"),
    ],
)
def test_what_verl_would_misread_is_refused(key, index, value, cause):
    batch = make_batch(MASKS)
    batch.columns()[key][index] = value
    with pytest.raises(ValueError, match=cause):
        to_verl(batch, 0, response_length=4)
