import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given

from llm_data import Role, Trajectories
from llm_data.record.fields import new_ids
from tests.llm_data.record.strategies import row_lists

GOOD = {"ids": [[4, 5], [4, 6, 7]], "mask": [[0, 1], [0, 1, 1]]}


@given(row_lists())
def test_lists_come_back_as_they_went_in(lists):
    batch = Trajectories.from_lists(**lists)
    back = batch.to_lists()
    assert back.keys() == {"ids", "mask", "log_probs", "reward", "group"}
    assert all(back[key] == lists[key] for key in ("ids", "mask", "log_probs", "reward"))
    assert [back["group"].index(g) for g in back["group"]] == [
        lists["group"].index(g) for g in lists["group"]
    ]
    assert batch.rows.group_size.tolist() == [lists["group"].count(g) for g in lists["group"]]
    assert batch.info == lists["info"]


@given(row_lists())
def test_turns_are_the_runs_of_the_mask(lists):
    for row, mask in zip(Trajectories.from_lists(**lists), lists["mask"], strict=True):
        roles, turns = row.turns.role.tolist(), zip(row.turns.start, row.turns.stop, strict=True)
        spelled = [
            role == Role.ASSISTANT for role, (a, b) in zip(roles, turns, strict=True) for _ in range(a, b)
        ]
        assert spelled == mask
        assert all(roles[i] != roles[i + 1] for i in range(len(roles) - 1))
        assert row.rows.prompt_length.item() == [*mask, True].index(True)


def test_slot_i_describes_token_i():
    batch = Trajectories.from_lists([[4, 5, 6, 7]], [[0, 0, 1, 1]], [[0, 0, -0.5, -0.25]])
    assert batch.tokens.ids[batch.tokens.mask].tolist() == [6, 7]
    assert batch.tokens.log_probs[batch.tokens.mask].tolist() == [-0.5, -0.25]


def test_absent_is_not_zero():
    batch = Trajectories.from_lists(**GOOD, log_probs=[None, [0, None, -1]], reward=[None, 0])
    assert batch.tokens.log_probs.isnan().tolist() == [False, True, False, True, False]
    assert batch.tokens.log_probs[~batch.tokens.mask].tolist() == [0, 0]
    assert batch.rows.reward.isnan().tolist() == [True, False]
    assert batch.rows.advantage.isnan().all()
    assert (batch.tokens.version == -1).all()
    assert Trajectories.from_lists(**GOOD).tokens.log_probs.isnan().tolist() == [0, 1, 0, 1, 1]


def test_log_probs_from_lists_are_full_and_at_temperature_one():
    rows = Trajectories.from_lists(**GOOD).rows
    assert rows.temperature.isnan().all()
    assert (rows.log_prob_temperature[0], rows.log_prob_top_k[0], rows.log_prob_top_p[0]) == (1, 0, 1)


def test_groups_of_different_calls_never_merge_even_with_the_same_seeds():
    def seeded():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return Trajectories.from_lists(**GOOD, group=[0, 0])

    joined = Trajectories.cat([seeded(), seeded(), Trajectories.from_lists(**GOOD, group=[None, None])])
    assert len(joined.rows.group_id.unique()) == 4
    assert len(joined.rows.episode_id.unique()) == 6
    assert (new_ids(1000) >= 0).all()


def test_arrays_and_tensors_serve_as_lists():
    ids = np.array([[65535, 2], [3, 4]], dtype=np.uint16)
    batch = Trajectories.from_lists(
        ids, torch.eye(2), reward=torch.ones(2).half(), group=torch.tensor([7, 7])
    )
    assert batch.tokens.ids.tolist() == [65535, 2, 3, 4]
    assert batch.rows.group_size.tolist() == [2, 2]


def test_the_rows_of_an_episode_are_numbered_in_order():
    batch = Trajectories.from_flat([1, 2, 3], [0, 1, 2, 3], False, rows={"episode_id": [8, 9, 8]})
    assert batch.rows.segment.tolist() == [0, 0, 1]
    assert batch.rows.group_id[0] == batch.rows.group_id[2] != batch.rows.group_id[1]


def test_a_scalar_version_covers_only_the_policys_tokens():
    assert Trajectories.from_flat([1, 2], [0, 2], [0, 1], version=7).tokens.version.tolist() == [-1, 7]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": [[0, 1], [0, 1]]}, "mask, row 1: 2 entries for 3 ids"),
        ({"mask": [[0, 1]]}, "mask has 1 entries for 2 rows"),
        ({"mask": [[0, 1], [0, 2, 1]]}, "mask, row 1.* 2"),
        ({"ids": [[4, 5], [4, -100, 7]]}, r"tokens.ids, row 1, token 1: -100"),
        ({"ids": [[4, 5], [4, 6.5, 7]]}, "ids, row 1.* integers"),
        ({"ids": [[4, 5], "abc"]}, "ids, row 1.* integers"),
        ({"ids": [[4, 5], [4, None, 7]]}, "ids, row 1.* integers"),
        ({"ids": [[4, 5], [4, 2**70, 7]]}, "ids, row 1.* 64 bits"),
        ({"ids": [4, 5]}, "ids, row 0: needs a flat list"),
        ({"log_probs": [[0, -1], [-1, -1]]}, "log_probs, row 1: 2 entries for 3 ids"),
        ({"log_probs": [[0, -1], [-1, -1, 0]]}, "log_probs, row 1, token 0: .* 0 where the mask is false"),
        ({"log_probs": [[0, -1], [0, [-1, -2], 0]]}, "log_probs, row 1"),
        ({"reward": [0, math.inf]}, "rows.reward, row 1: inf"),
        ({"reward": [0, "good"]}, "reward, row 1"),
        ({"reward": [0]}, "reward has 1 entries for 2 rows"),
        ({"group": "ab"}, "group needs a list"),
        ({"group": [0, [4, 5]]}, "group, row 1"),
        ({"group": [0, math.nan]}, "group, row 1"),
        ({"info": [1, {2}]}, "info, row 1: not JSON"),
    ],
)
def test_bad_lists_are_refused_by_field_and_row(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Trajectories.from_lists(**GOOD | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": [1, 2, 4]}, "offsets must start at 0"),
        ({"offsets": [0, 5, 4]}, "offsets, row 1"),
        ({"offsets": [0, 2, 5]}, r"tokens.ids has shape \[4\]"),
        ({"version": [0, 0, 0, 2**31]}, "tokens.version holds 2147483648"),
        ({"rows": {"rewards": [1, 2]}}, "rows.rewards is not a field"),
        ({"rows": {"extra.x": [1, 2, 3]}}, r"rows.extra.x has shape \[3\]"),
        ({"rows": {"episode_id": 5, "reward": [1, 2]}}, "rows.reward, row 1: .* same episode"),
        ({"rows": {"episode_id": 5, "group_id": [1, 2]}}, "rows.group_id, row 1: .* same episode"),
        ({"rows": {"log_prob_temperature": [1, 0]}}, "rows.log_prob_temperature, row 1"),
        ({"rows": {"prompt_length": 3}}, "rows.prompt_length, row 0"),
        ({"turns": {"stop": [2, 3]}, "turn_offsets": [0, 1, 2]}, "turns.stop, row 1, turn 0"),
        ({"turns": {"start": [0, 1], "stop": 2}, "turn_offsets": [0, 0, 2]}, "turns.start, row 1, turn 1"),
        ({"turns": {"role": 9}, "turn_offsets": [0, 1, 2]}, "turns.role, row 0, turn 0"),
    ],
)
def test_bad_flat_values_are_refused_by_field_and_row(change, message):
    with pytest.raises(ValueError, match=message):
        Trajectories.from_flat(**{"ids": [1, 2, 3, 4], "offsets": [0, 2, 4], "mask": [0, 1, 0, 1]} | change)


def test_the_constructor_checks_too():
    batch = Trajectories.from_lists(**GOOD)
    fields = dict(batch.items())
    assert Trajectories(**fields) == batch
    with pytest.raises(ValueError, match=r"tokens\.ids has shape"):
        Trajectories(**fields | {"offsets": torch.tensor([0, 2, 6])})


def test_assignment_keeps_types_and_lengths():
    batch = Trajectories.from_lists(**GOOD)
    batch.rows.advantage = torch.tensor([1, 2], dtype=torch.float16)
    batch.rows.reward = 3
    assert batch.rows.advantage.dtype == torch.float32
    assert batch.rows.reward.tolist() == [3, 3]
    with pytest.raises(ValueError, match=r"rows.advantage needs shape \[2\]"):
        batch.rows.advantage = torch.zeros(2, 1)
    with pytest.raises(ValueError, match="integers"):
        batch.tokens.ids = batch.tokens.ids.bfloat16()
    with pytest.raises(ValueError, match=r"tokens.log_probs needs shape \[5\]"):
        batch.tokens.log_probs = torch.zeros(5, 100)  # the vocabulary's log-probs have no place
    with pytest.raises(AttributeError, match="rewards"):
        batch.rows.rewards = torch.zeros(2)
    with pytest.raises(AttributeError, match="offsets"):
        batch.offsets = torch.tensor([0, 1, 5])
