import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_data import Scores, Trajectories, policy_loss, reduce_loss
from llm_data.objectives.policy import PRESETS
from tests.llm_data.objectives.batches import episodes, near, steps_by_episode


def clipped(ratio, advantage, low, high):
    return torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def token_mean(values):
    return torch.cat(values).mean()


def mean(values):
    return torch.stack(values).mean()


# What each paper maximises, from one entry an episode: new, old and reference log-probs, advantage, entropy.
PAPERS = {
    "ppo": lambda es: token_mean([clipped((n - o).exp(), a, 0.2, 0.2) for n, o, _, a, _ in es]),
    "dapo": lambda es: token_mean([clipped((n - o).exp(), a, 0.2, 0.28) for n, o, _, a, _ in es]),
    "grpo": lambda es: mean(
        [
            (clipped((n - o).exp(), a, 0.2, 0.2) - 0.04 * ((r - n).exp() - (r - n) - 1)).mean()
            for n, o, r, a, _ in es
        ]
    ),
    "dr_grpo": lambda es: mean([clipped((n - o).exp(), a, 0.2, 0.2).sum() / 40 for n, o, _, a, _ in es]),
    "gspo": lambda es: mean([clipped((n - o).mean().exp(), a, 3e-4, 4e-4) for n, o, _, a, _ in es]),
    "cispo": lambda es: token_mean([(n - o).exp().clamp(max=5).detach() * a * n for n, o, _, a, _ in es]),
    "reinforce": lambda es: mean([a * n.sum() for n, _, _, a, _ in es]),
    "a2c": lambda es: token_mean([a * n + 0.01 * h for n, _, _, a, h in es]),
}


def by_episode(scores, batch):
    tokens, advantage = batch.tokens, batch.per_token(batch.rows.advantage)
    return [
        (
            scores.log_probs[i],
            tokens.log_probs[i],
            tokens.extra["ref_log_probs"][i],
            advantage[i[0]],
            scores.entropy[i],
        )
        for i in steps_by_episode(batch).values()
    ]


def assert_same_loss(ours, theirs, scores):
    torch.testing.assert_close(ours, theirs)
    leaves = (scores.log_probs, scores.entropy)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, leaves, materialize_grads=True) for x in (ours, theirs))
    )


def one_row(log_probs, advantage=1.0):
    mask = [value != 0 for value in log_probs]
    batch = Trajectories.from_lists([[4] * len(mask)], [mask], [log_probs])
    batch.rows.advantage = advantage
    return batch


@pytest.mark.parametrize("preset", PRESETS)
@settings(max_examples=10)
@given(st.integers(0, 10**6), st.sampled_from([0.1, 1.5]))
def test_each_preset_matches_its_paper(preset, seed, spread):
    batch = episodes(seed)
    scores = near(batch, seed, spread)
    ours = policy_loss(scores, batch, preset, **({"length": 40} if preset == "dr_grpo" else {}))
    assert_same_loss(ours.loss, -PAPERS[preset](by_episode(scores, batch)), scores)


def test_gspo_with_per_token_advantages_is_gspo_token():
    batch = episodes(0)
    scores, terms = near(batch, 0), []
    advantage = batch.tokens.extra["advantage"] = near(batch, 1).entropy.detach() - 0.7
    for steps in steps_by_episode(batch).values():
        new = scores.log_probs[steps]
        ratio = (new - batch.tokens.log_probs[steps]).mean().exp().detach() * new.exp() / new.exp().detach()
        terms.append(clipped(ratio, advantage[steps], 3e-4, 4e-4).mean())
    assert_same_loss(policy_loss(scores, batch, "gspo").loss, -mean(terms), scores)


def test_the_sampler_is_corrected_by_a_truncated_weight():
    batch = episodes(1)
    scores, mask = near(batch, 1), batch.tokens.mask
    old, advantage = near(batch, 2, 0.7).log_probs.detach(), batch.per_token(batch.rows.advantage)
    weight = (old - batch.tokens.log_probs).exp().clamp(max=2)
    expected = -(weight * clipped((scores.log_probs - old).exp(), advantage, 0.2, 0.2))[mask].mean()
    assert_same_loss(policy_loss(scores, batch, old_log_probs=old, correction_cap=2).loss, expected, scores)

    weight = (scores.log_probs - batch.tokens.log_probs).exp().clamp(max=1.2).detach()
    ours = policy_loss(scores, batch, "reinforce", correction_cap=1.2, reduction="token_mean")
    assert_same_loss(ours.loss, -(weight * advantage * scores.log_probs)[mask].mean(), scores)


def test_metrics_are_means_over_trained_tokens():
    batch = one_row([0, -1, -1, -1])
    ratios = torch.tensor([2, 1, 0.5])
    scores = Scores(
        torch.cat([torch.tensor([9.0]), ratios.log() - 1]),
        entropy=torch.tensor([9.0, 1, 2, 3]),
        ref_log_probs=-torch.ones(4),
    )
    metrics = {
        name: value.item() for name, value in policy_loss(scores, batch, kl_estimator="k1").metrics.items()
    }
    expected = {"clip_fraction": 1 / 3, "ratio": 3.5 / 3, "ess": 3.5**2 / (3 * 5.25), "approx_kl": 0.5 / 3}
    assert metrics == pytest.approx(expected | {"kl": 0, "entropy": 2}, abs=1e-6)


def test_the_loss_covers_every_reply_token_and_no_prompt_token():
    batch = one_row([0, 0, -1, -2])
    log_probs = batch.tokens.log_probs.clone().requires_grad_()
    result = policy_loss(Scores(log_probs), batch)
    result.loss.backward()
    assert log_probs.grad.tolist() == [0, 0, -0.5, -0.5]
    assert result.metrics["ratio"] == 1


def test_a_per_token_advantage_overrides_the_rows():
    batch = one_row([0, -1, -2], advantage=math.nan)
    batch.tokens.extra["advantage"] = torch.tensor([math.nan, 1, 5])
    assert policy_loss(Scores(batch.tokens.log_probs), batch).loss == -3


@pytest.mark.parametrize("preset", ["ppo", "grpo", "gspo", "cispo", "a2c"])
@pytest.mark.parametrize("recorded", [[0, 0, -1], [0, 0, -9999]])
def test_wild_values_leave_the_loss_and_gradient_finite(preset, recorded):
    batch = one_row(recorded, advantage=-1.0)
    values = torch.tensor([math.nan, 1e4, -1], requires_grad=True)
    result = policy_loss(Scores(values, entropy=values, ref_log_probs=values.detach() - 1), batch, preset)
    result.loss.backward()
    assert torch.stack([result.loss, *values.grad, *result.metrics.values()]).isfinite().all()
    assert values.grad[:2].tolist() == [0, 0]


def test_low_precision_scores_are_reduced_in_float32():
    batch = one_row([0] + [-1] * 1001)
    assert policy_loss(Scores(batch.tokens.log_probs.bfloat16()), batch).loss.dtype == torch.float32


def test_absent_values_are_refused_where_they_are_needed():
    batch = Trajectories.from_lists([[1, 2], [1, 2, 3]], [[0, 0], [0, 0, 1]])
    scores = Scores(-torch.ones(5))
    with pytest.raises(ValueError, match="Row 1, token 2: a trained token's advantage is NaN"):
        policy_loss(scores, batch)
    batch.rows.advantage = [math.nan, 2]
    with pytest.raises(ValueError, match="Row 1, token 2: a trained token has no recorded log-prob"):
        policy_loss(scores, batch)
    assert policy_loss(scores, batch, old_log_probs=scores.log_probs).loss == -2
    assert policy_loss(scores, batch, "reinforce").loss == 2


@pytest.mark.parametrize(("field", "value"), [("log_prob_top_k", 2), ("log_prob_top_p", 0.8)])
def test_no_ratio_is_taken_between_a_truncated_and_a_full_log_prob(field, value):
    batch, scores = one_row([0, math.log(0.5 / 0.8)]), Scores(torch.tensor([1, 0.5]).log())
    setattr(batch.rows, field, value)
    for options in ({}, {"correction_cap": 2}):
        with pytest.raises(ValueError, match="renormalised by top-k or top-p"):
            policy_loss(scores, batch, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "trpo"}, "Unknown preset"),
        ({"preset": "dr_grpo"}, "takes a positive length"),
        ({"length": 5}, "no other reduction takes one"),
        ({"reduction": "sum"}, "Unknown reduction"),
        ({"preset": "grpo"}, "needs a reference"),
        ({"preset": "a2c"}, "entropy=True"),
        ({"clip_low": -0.1}, "cannot be negative"),
        ({"clip": 0.1}, "unexpected keyword"),
        ({"old_log_probs": torch.zeros(2, 1)}, "old_log_probs must hold one value a token"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        policy_loss(Scores(torch.zeros(2)), one_row([0, -1]), **options)


def test_an_episode_drawn_twice_counts_twice():
    batch = Trajectories.from_lists([[1, 2], [1, 2, 3]], [[0, 1], [0, 1, 1]])[torch.tensor([0, 1, 0])]
    assert reduce_loss(torch.tensor([0.0, 6, 0, 3, 3, 0, 6]), batch, reduction="episode_mean") == 5
