"""Agreement with TRL's and TorchRL's own code."""

from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from llm_data import (
    AdaptiveKL,
    discounted_returns,
    dpo_loss,
    gae,
    group_advantages,
    kl_estimate,
    policy_loss,
    reward_model_loss,
    sft_loss,
    td_returns,
    value_loss,
)
from tests.llm_data.objectives.batches import episodes, near
from tests.llm_data.objectives.test_supervised import assert_same


def trainer(**settings):
    """The attributes that a TRL trainer's loss reads, so that it can run with no model or dataset."""
    one_process = SimpleNamespace(num_processes=1, device="cpu", reduce=lambda values, reduction: values)
    one_process.gather = one_process.gather_for_metrics = lambda values: values
    shared = {"accelerator": one_process, "aux_loss_enabled": False, "_metrics": {"eval": defaultdict(list)}}
    stand_in = MagicMock(**shared, **settings)
    stand_in.model.training = False
    return stand_in


@pytest.mark.parametrize("cap", [None, 1.5])
@pytest.mark.parametrize(
    ("preset", "ours", "theirs"),
    [
        ("ppo", {}, {"loss_type": "bnpo"}),
        ("grpo", {}, {"loss_type": "grpo", "beta": 0.04}),
        ("dr_grpo", {"length": 16}, {"loss_type": "dr_grpo", "max_completion_length": 16}),
        ("dapo", {}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ("cispo", {"clip_high": 0.5}, {"loss_type": "cispo", "epsilon_high": 1.5}),
        ("gspo", {}, {"loss_type": "grpo", "epsilon_low": 3e-4, "epsilon_high": 4e-4}),
    ],
)
def test_policy_losses_match_trl(preset, ours, theirs, cap):
    grpo = pytest.importorskip("trl.trainer.grpo_trainer")
    batch = episodes(3, most_rows=1)
    scores, old, pad = near(batch, 0), near(batch, 1).log_probs.detach(), batch.pad
    defaults = {"beta": 0.0, "epsilon_low": 0.2, "epsilon_high": 0.2, "top_entropy_quantile": 1.0}
    peer = trainer(
        **defaults | theirs,
        importance_sampling_level="sequence" if preset == "gspo" else "token",
        args=SimpleNamespace(delta=None, use_bias_correction_kl=False),
        off_policy_mask_threshold=None,
        _entropy_bonus_enabled=False,
        use_vllm=cap is not None,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_min=None,
        vllm_importance_sampling_clip_max=cap,
    )
    peer._get_per_token_logps_and_entropies.return_value = pad(scores.log_probs), pad(scores.entropy), None
    ids, mask = pad(batch.tokens.ids), pad(batch.tokens.mask.long())
    inputs = {
        "prompt_ids": ids[:, :0],
        "prompt_mask": mask[:, :0],
        "completion_ids": ids,
        "completion_mask": mask,
        "advantages": batch.rows.advantage,
        "old_per_token_logps": pad(old),
        "sampling_per_token_logps": pad(batch.tokens.log_probs),
        "ref_per_token_logps": pad(batch.tokens.extra["ref_log_probs"]),
        "num_items_in_batch": mask.sum(),
    }
    result = policy_loss(scores, batch, preset, old_log_probs=old, correction_cap=cap, **ours)
    assert_same(result.loss, grpo.GRPOTrainer._compute_loss(peer, None, inputs), scores.log_probs)
    if preset == "dapo":
        logged = peer._metrics["eval"]
        assert result.metrics["clip_fraction"].item() == pytest.approx(logged["clip_ratio/region_mean"][0])
        assert result.metrics["entropy"].item() == pytest.approx(logged["entropy"][0])


def chosen_then_rejected():
    batch = episodes(0, groups=4, size=2, most_rows=1)
    order = (batch.rows.group_id - batch.rows.reward).argsort()
    return batch[order.view(4, 2).T.flatten()]


def test_dpo_matches_trl():
    dpo = pytest.importorskip("trl.trainer.dpo_trainer")
    batch = chosen_then_rejected()
    scores, mask = near(batch, 0), batch.tokens.mask
    ref_chosen, ref_rejected = batch.pad(batch.tokens.extra["ref_log_probs"] * mask).sum(1).chunk(2)
    peer = trainer(
        ld_alpha=None,
        precompute_ref_logps=True,
        f_divergence_type="reverse_kl",
        loss_types=["sigmoid"],
        loss_weights=[1.0],
        beta=0.1,
        use_weighting=False,
    )
    padded = batch.pad(scores.log_probs * mask)[:, 1:]

    class Outputs:
        log_probs = padded

        def __getattr__(self, name):  # what TRL only logs
            return torch.zeros_like(padded, dtype=torch.bool if "top1" in name else None)

    inputs = {"input_ids": batch.pad(batch.tokens.ids), "completion_mask": batch.pad(mask.long())}
    inputs |= {"ref_chosen_logps": ref_chosen, "ref_rejected_logps": ref_rejected}
    theirs = dpo.DPOTrainer._compute_loss(peer, lambda **_: Outputs(), inputs, False)
    assert_same(dpo_loss(scores, batch).loss, theirs, scores.log_probs)


def test_the_reward_model_loss_matches_trl():
    reward = pytest.importorskip("trl.trainer.reward_trainer")
    predicted = torch.randn(8, requires_grad=True)
    peer = trainer(args=SimpleNamespace(center_rewards_coefficient=0.05))
    theirs = reward.RewardTrainer.compute_loss(
        peer, lambda **_: SimpleNamespace(logits=predicted[:, None]), {}
    )
    assert_same(
        reward_model_loss(predicted, chosen_then_rejected(), center_coef=0.05).loss, theirs, predicted
    )


def test_group_scaling_matches_trls_deviation():
    utils = pytest.importorskip("trl.trainer.utils")
    batch = episodes(0, size=4, most_rows=1)
    batch = batch[batch.rows.episode_id.argsort()]
    batch.rows.reward[1] = torch.nan
    rewards = batch.rows.reward.view(3, 4)
    theirs = (rewards - rewards.nanmean(1, keepdim=True)) / (
        utils.nanstd(rewards, dim=1, keepdim=True) + 1e-4
    )
    torch.testing.assert_close(group_advantages(batch, eps=1e-4), theirs.nan_to_num().flatten())


def test_estimators_match_torchrl():
    functional = pytest.importorskip("torchrl.objectives.value.functional")
    torch.manual_seed(0)
    rewards, states = torch.randn(4, 9, 1), torch.randn(4, 10, 1)
    values, following = states[:, :-1], states[:, 1:]
    done = (torch.arange(9) == 8).expand(4, 9)[..., None]
    ended = done & torch.tensor([True, False, True, False])[:, None, None]  # the others are truncated
    flat = (rewards.flatten(), values.flatten(), torch.arange(5) * 9, 0.9)
    layout = {"bootstrap": (following * ~ended)[:, -1, 0]}
    rest = (following, rewards, done, ended)
    theirs = functional.generalized_advantage_estimate(0.9, 0.8, values, *rest)
    torch.testing.assert_close(gae(*flat, 0.8, **layout), tuple(part.flatten() for part in theirs))
    for lam, returns in {
        0: functional.td0_return_estimate(0.9, following, rewards, ended),
        1: functional.td1_return_estimate(0.9, *rest),
        0.8: functional.td_lambda_return_estimate(0.9, 0.8, *rest),
    }.items():
        torch.testing.assert_close(td_returns(*flat, lam, **layout), returns.flatten())
    theirs = functional.reward2go(rewards, done, 0.9)
    torch.testing.assert_close(discounted_returns(flat[0], flat[2], 0.9), theirs.flatten())


def test_value_sft_and_kl_match_torchrl():
    pytest.importorskip("torchrl")
    from torchrl.data.llm.utils import AdaptiveKLController
    from torchrl.objectives.llm import distillation, sft
    from torchrl.objectives.utils import _clip_value_loss

    batch = episodes(0, most_rows=1)
    mask, scores = batch.tokens.mask, near(batch, 0)
    values, returns, old = scores.log_probs, batch.tokens.log_probs, near(batch, 1).log_probs.detach()
    theirs = _clip_value_loss(old, values, torch.tensor(0.2), returns, (values - returns) ** 2, "l2")[0]
    assert_same(value_loss(values, returns, batch, old_values=old).loss, theirs[mask].mean() / 2, values)
    theirs = sft.sft_loss(batch.pad(values * mask).sum(1), "mean")
    assert_same(sft_loss(scores, batch, reduction="fixed_length", length=1).loss, theirs, values)
    torch.testing.assert_close(kl_estimate(values, old), distillation.k3_kl_token_estimate(old, values))
    # TorchRL's controller takes KL rewards: -coef * KL for each episode.
    theirs = AdaptiveKLController(init_kl_coef=0.1, target=6, horizon=100).update([-0.66] * 10)
    assert AdaptiveKL(0.1, 6, horizon=100).update(6.6, 10) == pytest.approx(float(theirs))
