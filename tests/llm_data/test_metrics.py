import itertools
import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_data import Finish, Trajectories
from llm_data.metrics import reward_summary, rollout_metrics


def grouped(rewards, info=None):
    flat = [(reward, group) for group, values in enumerate(rewards) for reward in values]
    return Trajectories.from_lists(
        [[1, 2]] * len(flat), [[False, True]] * len(flat), None, *zip(*flat, strict=True), info=info
    )


def test_each_episode_counts_once():
    """The first episode has two rows, and the second of them repeats the first reply as its prompt."""
    solved = {"reward_parts": {"right": 1, "style": 0.5}, "tool_errors": 2}
    batch = Trajectories.from_flat(
        ids=[1] * 16,
        offsets=[0, 4, 10, 13, 16],
        mask=[*[0, 0, 1, 1], *[0, 0, 0, 0, 1, 1], *[0, 0, 1], *[0, 0, 0]],
        version=[*[-1, -1, 3, 4], *[-1, -1, -1, -1, 5, 5], *[-1, -1, 5], *[-1, -1, -1]],
        rows={
            "episode_id": [0, 0, 1, 2],
            "segment": [0, 1, 0, 0],
            "group_id": [0, 0, 0, 1],
            "prompt_length": [2, 4, 2, 3],
            "reward": [1, 1, 0, math.nan],
            "finish": [Finish.STOP, Finish.STOP, Finish.LENGTH, Finish.ERROR],
        },
        turns={"role": [2, 2, 2, 2], "start": [2, 2, 4, 2], "stop": [4, 3, 6, 3]},
        turn_offsets=[0, 1, 3, 4, 4],
        info=[solved, solved, {"reward_parts": {"right": 0}}, {"errors": {"episode": "KeyError"}}],
    )
    expected = {
        "episodes": 3,
        "groups": 2,
        "tokens": 5,
        "groups/no_signal": 1 / 2,
        "reward/mean": 0.5,
        "reward/std": 0.5,
        "reward/min": 0,
        "reward/max": 1,
        "reward/unscored": 1 / 3,
        "reward_parts/right/mean": 0.5,
        "reward_parts/style/mean": 0.5,
        "length/mean": 5 / 3,
        "length/min": 0,
        "length/max": 4,
        "prompt_length/mean": 7 / 3,
        "prompt_length/min": 2,
        "prompt_length/max": 3,
        "turns/mean": 1,
        "turns/min": 0,
        "turns/max": 2,
        "lag/mean": 1,
        "lag/min": 0,
        "lag/max": 2,
        "tool_errors/mean": 2 / 3,
        "failures": 1 / 3,
        "failures/episode": 1 / 3,
        **{f"finish/{name}": 1 / 3 for name in ("stop", "length", "error")},
        **{f"finish/{name}": 0 for name in ("unknown", "context", "turns", "time")},
    }
    assert rollout_metrics(batch) == pytest.approx(expected)
    assert rollout_metrics(batch[[3, 1, 2, 0]]) == pytest.approx(expected)
    assert rollout_metrics(batch, version=7, prefix="train/")["train/lag/mean"] == 3
    assert reward_summary(batch[:3])["reward/mean"] == 0.5


def test_what_a_batch_lacks_is_left_out():
    batch = grouped([[None, None]], info=["text", {"errors": 3, "reward_parts": [], "tool_errors": "many"}])
    metrics = rollout_metrics(batch)
    assert all(type(value) is float and math.isfinite(value) for value in metrics.values())
    assert not {"reward/mean", "lag/mean", "groups/no_signal"} & set(metrics)
    assert rollout_metrics(batch[:0]) == {"episodes": 0, "groups": 0}
    assert reward_summary(batch) == {"prompts": 1, "episodes": 2, "reward/unscored": 1}


@given(st.lists(st.lists(st.sampled_from([0, 0.5, 0.9, 1]), min_size=3, max_size=6), min_size=2, max_size=5))
def test_pass_at_k_agrees_with_counting_over_all_subsets(rewards):
    info = [{"reward_parts": {"same": reward}} for group in rewards for reward in group]
    summary = reward_summary(grouped(rewards, info), k=[1, 2, 3], threshold=0.9)
    expected = {"mean": list(map(statistics.mean, rewards))}
    for k in (1, 2, 3):
        expected[f"pass@{k}"] = [
            statistics.mean(max(subset) >= 0.9 for subset in itertools.combinations(group, k))
            for group in rewards
        ]
    for name, (figure, values) in itertools.product(["reward", "reward_parts/same"], expected.items()):
        assert summary[f"{name}/{figure}"] == pytest.approx(statistics.mean(values), abs=1e-6)
        error = statistics.stdev(values) / math.sqrt(len(values))
        assert summary[f"{name}/{figure}_stderr"] == pytest.approx(error, abs=1e-6)


def test_an_unscored_episode_does_not_pass_and_a_part_counts_where_it_applied():
    info = [{"reward_parts": {"maths": 1}}, {"reward_parts": {"maths": 1}}, {}, {}, {}, {}]
    summary = reward_summary(grouped([[1, 1], [1, None], [None, None]], info))
    assert (summary["reward/mean"], summary["reward/pass@1"], summary["reward/unscored"]) == (1, 0.5, 0.5)
    assert summary["reward_parts/maths/pass@2"] == 1 and "reward_parts/maths/mean_stderr" not in summary


def test_k_is_at_most_the_smallest_groups_size():
    batch = grouped([[1] * 6, [0] * 9])
    assert [name[12:] for name in reward_summary(batch) if "@" in name and "_" not in name] == [*"1246"]
    with pytest.raises(ValueError, match="k must be from 1 to 6"):
        reward_summary(batch, k=7)
    with pytest.raises(ValueError, match="threshold cannot be NaN"):
        reward_summary(batch, threshold=float("nan"))
    with pytest.raises(ValueError, match="empty"):
        reward_summary(batch[:0])
