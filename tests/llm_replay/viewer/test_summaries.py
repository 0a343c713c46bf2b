import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_data import Finish, Trajectories
from llm_replay import LazyTensorStorage, ReplayBuffer
from llm_replay.viewer.episodes import episodes_of
from llm_replay.viewer.sampling import choose_rows, summary_of
from llm_replay.viewer.text import Speller
from llm_replay.viewer.trends import MAX_POINTS, trends


def rows_of_three(versions, **rows):
    """Rows of one prompt token and two sampled ones, with a pair of versions each."""
    count = len(versions)
    flat = [version for pair in versions for version in (-1, *pair)]
    return Trajectories.from_flat(
        [1, 2, 3] * count, range(0, 3 * count + 1, 3), [0, 1, 1] * count, version=flat, rows=rows
    )


def test_trends_count_episodes_not_rows():
    batch = rows_of_three(
        [(0, 0), (0, 1), (3, 3), (0, 0), (-1, -1)],
        episode_id=[1, 1, 2, 3, 4],
        reward=[1, 1, None, 0, 0.5],
        finish=[Finish.LENGTH, Finish.LENGTH, Finish.STOP, Finish.STOP, Finish.UNKNOWN],
    )
    buffer = ReplayBuffer(LazyTensorStorage(10))
    buffer.extend(batch)
    for source in (batch, buffer):
        result = trends(summary_of(source))
        assert (result["episodes"], result["versions"], result["counts"]) == (4, [0, 3], [2, 1])
        assert result["series"] == {
            "reward": [0.5, None],
            "length": [3, 2],
            "truncation": [0.5, 0],
            "lag": [1.5, 0],
        }
        assert result["overall"]["reward"] == 0.5


def test_an_episode_that_was_drawn_twice_is_two_and_not_a_longer_one():
    batch = rows_of_three([(0, 0)] * 3, episode_id=[1, 1, 2])[[0, 1, 2, 0, 1]]
    result = trends(summary_of(batch))
    assert (result["episodes"], result["series"]["length"]) == (3, [10 / 3])
    episodes = episodes_of(batch, list(range(5)), Speller())
    assert [[row["number"] for row in episode["rows"]] for episode in episodes] == [[0, 1], [2], [3, 4]]


def test_a_long_run_is_put_in_bins():
    result = trends(summary_of(rows_of_three([(v, v) for v in range(1000)], reward=list(range(1000)))))
    assert len(result["versions"]) == MAX_POINTS
    assert result["series"]["reward"][:2] == [2, 7]


@given(st.lists(st.integers(0, 11), min_size=1, max_size=30), st.integers(1, 12), st.integers(1, 100))
def test_a_sample_keeps_to_its_limits_with_whole_episodes_and_groups(episodes, max_episodes, max_tokens):
    batch = rows_of_three([(0, 0)] * len(episodes), episode_id=episodes, group_id=[e // 3 for e in episodes])
    rows = choose_rows(summary_of(batch), max_episodes, max_tokens).tolist()
    chosen = {episodes[row] for row in rows}
    assert rows == [row for row, episode in enumerate(episodes) if episode in chosen]
    assert len(chosen) == 1 or (1 < len(chosen) <= max_episodes and 3 * len(rows) <= max_tokens)
    groups = {episode // 3 for episode in chosen}
    assert len(groups) == 1 or chosen == {episode for episode in episodes if episode // 3 in groups}
    if len(set(episodes)) <= max_episodes and 3 * len(episodes) <= max_tokens:
        assert len(rows) == len(episodes)


def test_a_sample_is_spread_over_the_run():
    rows = choose_rows(summary_of(rows_of_three([(0, 0)] * 1000)), 200, 10**6)
    assert torch.bincount(rows // 250).min() > 30
