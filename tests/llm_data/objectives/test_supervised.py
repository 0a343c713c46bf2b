"""The value, SFT, DPO and reward-model losses against their definitions."""

import pytest
import torch

from llm_data import Scores, Trajectories, dpo_loss, reward_model_loss, sft_loss, value_loss
from tests.llm_data.objectives.batches import episodes, near, steps_by_episode


def pairs_of(batch):
    """Each pair's episodes, the chosen one first."""
    reward = dict(zip(batch.rows.episode_id.tolist(), batch.rows.reward.tolist(), strict=True))
    return [sorted((first, first + 1), key=reward.get, reverse=True) for first in range(0, len(reward), 2)]


def assert_same(ours, theirs, leaf):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaf) for loss in (ours, theirs)))


@pytest.mark.parametrize("seed", range(3))
def test_the_value_loss_is_ppos(seed):
    batch = episodes(seed)
    mask = batch.tokens.mask
    values, returns, old = (near(batch, k).log_probs for k in range(3))
    held = old + (values - old).clamp(-0.1, 0.1)
    expected = torch.maximum((values - returns) ** 2, (held - returns) ** 2)[mask].mean() / 2
    assert_same(value_loss(values, returns, batch, old_values=old, clip=0.1).loss, expected, values)
    assert_same(value_loss(values, returns, batch).loss, ((values - returns) ** 2)[mask].mean() / 2, values)


def test_sft_is_cross_entropy():
    batch = episodes(0)
    ids, logits = batch.tokens.ids, torch.randn(len(batch.tokens.ids), 11, requires_grad=True)
    ours = sft_loss(Scores(logits.log_softmax(1).gather(1, ids[:, None])[:, 0]), batch).loss
    assert_same(ours, torch.nn.functional.cross_entropy(logits, ids.where(batch.tokens.mask, -100)), logits)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_dpo_matches_its_paper(seed, smoothing):
    batch = episodes(seed, groups=4, size=2)
    scores, steps = near(batch, seed), steps_by_episode(batch)
    log_ratio = scores.log_probs - batch.tokens.extra["ref_log_probs"]
    chance = torch.stack(
        [0.3 * (log_ratio[steps[won]].sum() - log_ratio[steps[lost]].sum()) for won, lost in pairs_of(batch)]
    ).sigmoid()
    expected = -((1 - smoothing) * chance.log() + smoothing * (1 - chance).log()).mean()
    result = dpo_loss(scores, batch, beta=0.3, label_smoothing=smoothing)
    assert_same(result.loss, expected, scores.log_probs)
    assert result.metrics["accuracy"] == (chance > 0.5).float().mean()


def test_a_pair_drawn_twice_is_two_pairs():
    once = episodes(0, groups=1, size=2)
    losses = [dpo_loss(Scores(b.tokens.log_probs), b).loss for b in (once, Trajectories.cat([once, once]))]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("seed", range(3))
def test_the_reward_model_loss_is_bradley_terry_on_last_rows(seed):
    batch = episodes(seed, groups=4, size=2)
    predicted = torch.randn(len(batch), requires_grad=True)
    last = {int(batch.rows.episode_id[row]): int(row) for row in batch.rows.segment.argsort()}
    won, lost = predicted[torch.tensor([[last[episode] for episode in pair] for pair in pairs_of(batch)])].T
    expected = (-(won.exp() / (won.exp() + lost.exp())).log() + 0.1 * (won + lost) ** 2).mean()
    assert_same(reward_model_loss(predicted, batch, center_coef=0.1).loss, expected, predicted)


@pytest.mark.parametrize(
    ("rewards", "message"),
    [([1, 0, 2], "not a pair"), ([1], "not a pair"), ([1, 1], "equal"), ([1, None], "no reward")],
)
def test_what_is_not_a_preference_is_refused(rewards, message):
    count = len(rewards)
    batch = Trajectories.from_lists([[1, 2]] * count, [[0, 1]] * count, None, rewards, [0] * count)
    with pytest.raises(ValueError, match=message):
        reward_model_loss(torch.zeros(count), batch)
