"""The record, the objectives, a storage, a reward model and the timer on the device, against a CPU."""

import contextlib

import pytest
import torch

from llm_data import (
    Scores,
    Windows,
    audit,
    discounted_returns,
    gae,
    group_advantages,
    pack,
    token_rewards,
    whiten,
)
from llm_data.timing import StageTimer, stage
from llm_replay import LazyTensorStorage, PrioritizedSampler, ReplayBuffer
from tests.llm_data.objectives.batches import episodes, near
from tests.llm_data.objectives.test_totals import LOSSES
from tests.llm_envs.rewards import test_rewards
from tests.llm_replay.rows import rich

OPERATIONS = {
    "rows": lambda batch: batch[torch.tensor([3, 0, 3], device=batch.offsets.device)].columns(),
    "rows by the host's index": lambda batch: batch[torch.tensor([3, 0, 3])].columns(),
    "joined": lambda batch: torch.cat([batch[:2], batch[4:]]).columns(),
    "micro-batches": lambda batch: [piece.columns() for piece in batch.micro_batches(20)],
    "padded": lambda batch: batch.to_padded(0).tokens,
    "packed": lambda batch: pack(batch).labels,
    "advantages": group_advantages,
    "whitened": lambda batch: whiten(batch.tokens.log_probs, batch),
    "gae": lambda batch: gae(token_rewards(batch), batch.tokens.log_probs, batch, 0.9, 0.8),
    "windows": lambda batch: Windows(batch.tokens.ids, batch, 3)[:],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_on_a_batch(name, device):
    got, expected = (OPERATIONS[name](episodes(0).to(where)) for where in (device, "cpu"))
    assert {x.device for x in torch.utils._pytree.tree_leaves(got)} == {device}
    torch.testing.assert_close(got, expected, check_device=False, equal_nan=True)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss(name, device):
    batch, results = episodes(0, groups=6, size=2), []
    scores = near(batch, 0)
    for where in (device, "cpu"):
        result = LOSSES[name][0](
            Scores(scores.log_probs.to(where), entropy=scores.entropy.to(where)), batch.to(where)
        )
        gradients = torch.autograd.grad(
            result.loss, [scores.log_probs, scores.entropy], materialize_grads=True
        )
        results.append((result.loss, result.metrics, gradients))
    torch.testing.assert_close(*results, check_device=False)


def test_the_audit(device):
    assert str(audit(episodes(0).to(device))) == str(audit(episodes(0)))


def test_offsets_on_the_device_are_checked_before_the_cpu_kernel_reads_them(device):
    with pytest.raises(ValueError, match="offsets must rise"):
        discounted_returns(torch.zeros(3), torch.tensor([0, 9]).to(device), 1)


def test_a_storage(device, tmp_path):
    buffer, batch = ReplayBuffer(LazyTensorStorage(30, device=device), PrioritizedSampler()), rich(0)
    for _ in range(5):
        keys = buffer.extend(batch.to(device))
    buffer.update_priorities(keys.to(device), torch.ones(len(keys), device=device))
    buffer.save(tmp_path)
    buffer.load(tmp_path)
    assert {x.device for x in buffer.sample(4).columns().values()} == {device}
    assert buffer[-12:].cpu() == batch


@pytest.mark.parametrize("prefetch", [0, 2])
def test_draws_that_queue_behind_other_work_equal_those_of_a_cpu(prefetch, device):
    """No draw may reuse the host memory of one that the GPU has yet to copy."""
    rows, draws = rich(0), []
    for where in (device, "cpu"):
        side = torch.cuda.Stream() if device.type == "cuda" and prefetch else None
        with ReplayBuffer(
            LazyTensorStorage(30, device=where), batch_size=5, seed=0, prefetch=prefetch
        ) as buffer:
            buffer.extend(rows)
            with torch.cuda.stream(side) if side else contextlib.nullcontext():
                if device.type == "cuda":
                    torch.cuda._sleep(10**9)
                queued = [buffer.sample() for _ in range(20)]
                draws.append([batch.cpu() for batch in queued])
    assert draws[0] == draws[1]


def test_a_reward_model(device):
    test_rewards.test_a_reward_model_agrees_with_one_conversation_at_a_time("<EOS>", 8192, device)


def test_a_stage_ends_only_when_its_kernels_have(device):
    matrix = torch.randn(2 * [4096 if device.type == "cuda" else 8], device=device)
    with StageTimer() as timer:
        with stage("score"):
            for _ in range(20):
                matrix @ matrix
        assert device.type != "cuda" or torch.cuda.current_stream().query()
    assert timer.totals()["score"].calls == 1
