"""Estimators and losses on 32 rows of 512 tokens, and the audit."""

import pytest
import torch

from llm_data import Scores, Trajectories, audit, dpo_loss, gae, group_advantages, policy_loss, token_rewards

ROWS, LENGTH, PROMPT = 32, 512, 128


def rollouts(group_size=8):
    mask = (torch.arange(LENGTH) >= PROMPT).repeat(ROWS)
    rows = {"group_id": torch.arange(ROWS) // group_size, "group_size": group_size}
    rows |= {"reward": torch.rand(ROWS), "advantage": torch.randn(ROWS)}
    ids, offsets = torch.randint(49152, mask.shape), torch.arange(ROWS + 1) * LENGTH
    batch = Trajectories.from_flat(ids, offsets, mask, -torch.rand(mask.shape) * mask, rows=rows)
    batch.tokens.extra["ref_log_probs"] = -torch.rand(mask.shape)
    return batch


def step_of(loss, batch, *args):
    """The loss and its backward."""
    log_probs = (batch.tokens.log_probs - 0.3 * torch.rand_like(batch.tokens.log_probs)).requires_grad_()
    return lambda: torch.autograd.grad(loss(Scores(log_probs), batch, *args).loss, log_probs)


@pytest.mark.parametrize("layout", ["offsets", "batch"])
def test_gae(benchmark, layout):
    batch = rollouts()
    rewards, values = torch.randn(2, ROWS * LENGTH)
    benchmark(gae, rewards, values, batch if layout == "batch" else batch.offsets, 0.99, 0.95)


def test_token_rewards(benchmark):
    benchmark(token_rewards, rollouts())


def test_group_advantages(benchmark):
    benchmark(group_advantages, rollouts())


@pytest.mark.parametrize("preset", ["ppo", "grpo", "gspo"])
def test_policy_loss(benchmark, preset):
    benchmark(step_of(policy_loss, rollouts(), preset))


def test_policy_loss_compiled(benchmark):
    step = step_of(torch.compile(policy_loss, fullgraph=True), rollouts())
    step()
    benchmark(step)


def test_dpo_loss(benchmark):
    benchmark(step_of(dpo_loss, rollouts(group_size=2)))


def test_audit_of_the_data_alone(benchmark):
    benchmark(audit, rollouts())


@pytest.mark.gpu
def test_gae_on_gpu(gpu_benchmark):
    rewards, values = torch.randn(2, ROWS * LENGTH, device="cuda")
    gpu_benchmark(gae, rewards, values, rollouts().to("cuda"), 0.99, 0.95)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_policy_loss_on_gpu(gpu_benchmark, mode):
    loss = torch.compile(policy_loss, fullgraph=True) if mode == "compiled" else policy_loss
    step = step_of(loss, rollouts().to("cuda"))
    step()
    gpu_benchmark(step)
