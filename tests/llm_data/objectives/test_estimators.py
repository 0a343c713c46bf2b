import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_data import (
    AdaptiveKL,
    Role,
    Trajectories,
    Windows,
    discounted_returns,
    gae,
    kl_estimate,
    kl_rewards,
    td_returns,
    token_rewards,
)
from llm_data.objectives import estimators
from llm_data.objectives.scans import scan_on_device
from tests.llm_data.objectives.batches import episodes, steps_by_episode

seeds, rates = st.integers(0, 10**6), st.sampled_from([0, 0.5, 0.95, 1])


def inputs(seed):
    """Rewards and values that are NaN wherever they must not be read, and each episode's bootstrap."""
    batch = episodes(seed)
    generator = torch.Generator().manual_seed(seed)
    rewards, values = torch.randn(2, len(batch.tokens.ids), generator=generator).where(
        batch.tokens.mask, math.nan
    )
    bootstrap = torch.randn(len(batch), generator=generator)
    last = {int(batch.rows.episode_id[row]): float(bootstrap[row]) for row in batch.rows.segment.argsort()}
    return batch, rewards, values, bootstrap, last


@pytest.mark.parametrize("path", ["kernel", "torch"])
@given(seeds, rates, rates)
def test_gae_is_the_discounted_sum_of_td_errors(path, seed, gamma, lam):
    batch, rewards, values, bootstrap, last = inputs(seed)
    expected = torch.zeros_like(rewards)
    for episode, steps in steps_by_episode(batch).items():
        r, v = rewards[steps].tolist(), [*values[steps].tolist(), last[episode]]
        deltas = [r[t] + gamma * v[t + 1] - v[t] for t in range(len(steps))]
        for t, step in enumerate(steps):
            expected[step] = sum((gamma * lam) ** k * delta for k, delta in enumerate(deltas[t:]))
    with pytest.MonkeyPatch.context() as patch:
        if path == "torch":
            patch.setattr(estimators, "scan_on_cpu", scan_on_device)
        advantages, returns = gae(rewards, values, batch, gamma, lam, bootstrap=bootstrap)
    torch.testing.assert_close(advantages, expected)
    torch.testing.assert_close(returns, expected + values.nan_to_num())


@given(seeds, rates, rates)
def test_td_lambda_is_the_weighted_mean_of_n_step_returns(seed, gamma, lam):
    batch, rewards, values, bootstrap, last = inputs(seed)
    mixed, full = torch.zeros_like(rewards), torch.zeros_like(rewards)
    for episode, steps in steps_by_episode(batch).items():
        r, v = rewards[steps].tolist(), [*values[steps].tolist(), last[episode]]
        for t, step in enumerate(steps):
            *short, whole = (
                sum(gamma**k * r[t + k] for k in range(n)) + gamma**n * v[t + n]
                for n in range(1, len(steps) - t + 1)
            )
            mixed[step] = (1 - lam) * sum(lam**n * g for n, g in enumerate(short)) + lam ** len(short) * whole
            full[step] = whole
    torch.testing.assert_close(td_returns(rewards, values, batch, gamma, lam, bootstrap=bootstrap), mixed)
    torch.testing.assert_close(discounted_returns(rewards, batch, gamma, bootstrap=bootstrap), full)


@pytest.mark.parametrize("scan", [estimators.scan_on_cpu, scan_on_device])
def test_plain_offsets_with_empty_rows_and_keywords(scan, monkeypatch):
    monkeypatch.setattr(estimators, "scan_on_cpu", scan)
    rewards, offsets = torch.tensor([1, 2, 4, 8]), torch.tensor([0, 2, 2, 4, 4])
    assert discounted_returns(rewards, offsets, 0.5).tolist() == [2, 2, 8, 8]
    layout = {"episode": [5, 6, 5, 5], "mask": [1, 0, 1, 1], "bootstrap": [99, 99, 99, 16]}
    assert discounted_returns(rewards, offsets, 0.5, **layout).tolist() == [7, 0, 12, 16]
    assert discounted_returns(torch.zeros(0), torch.tensor([0]), 1).tolist() == []


def test_the_torch_path_never_reads_its_device():
    batch = episodes(0).to("meta")
    values = torch.empty(len(batch.tokens.ids), device="meta")
    layout = {"mask": batch.tokens.mask, "episode": batch.rows.episode_id, "segment": batch.rows.segment}
    assert gae(values, values, batch.offsets, 0.9, 0.9, **layout)[0].shape == values.shape


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": torch.tensor([0, 9])}, "offsets must rise from 0 to the 3"),
        ({"offsets": torch.tensor([0, 5, 3])}, "offsets must rise"),
        ({"values": torch.zeros(4)}, "values must hold one value a token"),
        ({"rewards": torch.zeros(1, 3)}, "rewards must hold"),
        ({"mask": torch.ones(2)}, "mask must hold"),
        ({"bootstrap": torch.ones(3)}, "bootstrap must hold one value a row"),
        ({"gamma": 1.5}, r"must be in \[0, 1\]"),
        ({"masks": None}, "unexpected keyword"),
    ],
)
def test_bad_input_is_named(change, message):
    good = {"rewards": torch.zeros(3), "values": torch.zeros(3), "offsets": torch.tensor([0, 3]), "gamma": 1}
    with pytest.raises((ValueError, TypeError), match=message):
        gae(lam=1, **good | change)


@given(seeds)
def test_an_episodes_reward_lands_once_on_its_last_step(seed):
    batch = episodes(seed)
    expected = torch.zeros(len(batch.tokens.ids))
    for episode, steps in steps_by_episode(batch).items():
        expected[steps[-1]] = batch.rows.reward[batch.rows.episode_id == episode][0]
    assert torch.equal(token_rewards(batch), expected)


def test_a_turns_reward_credits_the_step_before_its_end_even_in_an_earlier_row():
    roles = [Role.ASSISTANT, Role.TOOL, Role.TOOL, Role.ASSISTANT]
    batch = Trajectories.from_flat(
        [1] * 8,
        [0, 5, 8],
        [0, 1, 1, 0, 0, 0, 1, 0],
        rows={"episode_id": 3, "reward": 100.0},
        turns={"role": roles, "start": [1, 4, 0, 1], "stop": [4, 5, 1, 3], "reward": [1, 2, 4, 8]},
        turn_offsets=[0, 2, 4],
    )
    assert token_rewards(batch).tolist() == [0, 0, 7, 0, 0, 0, 93, 0]
    drawn_twice = batch[torch.tensor([0, 1, 0, 1])]
    assert token_rewards(drawn_twice).tolist() == [0, 0, 7, 0, 0, 0, 93, 0] * 2
    batch.rows.reward = math.nan
    assert token_rewards(batch).tolist() == [0, 0, 7, 0, 0, 0, 8, 0]


def test_an_unscored_episode_is_not_a_reward_of_zero():
    with pytest.raises(ValueError, match="Row 1: neither its episode"):
        token_rewards(Trajectories.from_lists([[1, 2]] * 2, [[0, 1]] * 2, reward=[1, None]))


def test_k1_and_k3_are_unbiased_and_k2_is_close():
    p, q = torch.tensor([0.5, 0.3, 0.2]).double(), torch.tensor([0.45, 0.33, 0.22]).double()
    exact = torch.distributions.kl_divergence(*map(torch.distributions.Categorical, (p, q))).item()
    for name, tolerance in (("k1", 1e-4), ("k2", 0.02), ("k3", 1e-4)):
        assert (p * kl_estimate(p.log(), q.log(), estimator=name)).sum().item() == pytest.approx(
            exact, rel=tolerance
        )
    with pytest.raises(ValueError, match="Unknown KL estimator"):
        kl_estimate(p, q, estimator="k4")


def test_kl_as_a_reward_is_on_policy_tokens_only():
    batch = Trajectories.from_lists([[1, 2, 3]], [[0, 1, 1]], [[0, -1, -2]])
    with pytest.raises(ValueError, match="needs a reference"):
        kl_rewards(batch, 0.5)
    batch.tokens.extra["ref_log_probs"] = torch.tensor([math.nan, -2, -1.5])
    assert kl_rewards(batch, 0.5).tolist() == [0, -0.5, 0.25]
    assert kl_rewards(batch, 1, estimator="k2", log_probs=torch.zeros(3)).tolist() == [0, -2, -1.125]


def test_the_adaptive_coefficient_follows_the_clipped_error():
    control = AdaptiveKL(0.1, target=6, horizon=100)
    assert control.update(6.6, 10) == pytest.approx(0.1 * 1.01)
    assert control.update(torch.tensor(0.0), 50) == pytest.approx(0.101 * 0.9)
    assert control.update(0, 10**6) > 0
    with pytest.raises(ValueError, match="NaN"):
        control.update(math.nan, 1)
    with pytest.raises(ValueError, match="negative"):
        control.update(6, -1)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=5), st.integers(1, 4))
def test_windows_hold_the_previous_values_of_their_own_row(lengths, size):
    values = torch.arange(2.0 * sum(lengths)).view(-1, 2)
    windows = Windows(values, torch.tensor([0, *lengths]).cumsum(0), size, fill=-1)
    expected = [
        [([[-1, -1]] * size + row[:i].tolist())[-size:] for i in range(len(row))]
        for row in values.split(lengths)
    ]
    assert [windows.row(row).tolist() for row in range(len(lengths))] == expected
    assert windows[:].tolist() == [window for row in expected for window in row]


def test_windows_are_one_copy_and_pass_gradients():
    values = torch.ones(1000, requires_grad=True)
    view = Windows(values, torch.tensor([0, 1000]), 64).row(-1)
    assert view.untyped_storage().nbytes() == 4 * 1064
    view.sum().backward()
    assert values.grad[[0, -2, -1]].tolist() == [64, 1, 0]
