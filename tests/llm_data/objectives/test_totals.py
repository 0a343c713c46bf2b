"""The gradient is the same for one batch, for micro-batches and for ranks."""

import pytest
import torch
import torch.distributed as dist

from llm_data import (
    Scores,
    Trajectories,
    dpo_loss,
    mean_metrics,
    policy_loss,
    reduce_loss,
    reward_model_loss,
    sft_loss,
    value_loss,
)
from llm_data.scoring.errors import SplitRowsError
from tests.llm_data.objectives.batches import Bigram, episodes, near


def row_sums(scores, batch):
    rows = batch.per_token(torch.arange(len(batch), device=batch.offsets.device))
    return scores.log_probs.new_zeros(len(batch)).index_add(0, rows, scores.log_probs * batch.tokens.mask)


# Each loss, and what it needs kept together.
LOSSES = {
    "ppo": (policy_loss, None),
    "grpo": (lambda s, b: policy_loss(s, b, "grpo", entropy_coef=0.1), None),
    "dr_grpo": (lambda s, b: policy_loss(s, b, "dr_grpo", length=16, correction_cap=2), None),
    "gspo": (lambda s, b: policy_loss(s, b, "gspo"), "episode"),
    "sft": (lambda s, b: sft_loss(s, b, reduction="episode_mean"), None),
    "value": (lambda s, b: value_loss(s.entropy, b.tokens.log_probs, b), None),
    "dpo": (dpo_loss, "group"),
    "reward": (lambda s, b: reward_model_loss(row_sums(s, b), b), "group"),
}


def gradient(model, name, pieces):
    model.zero_grad()
    results = []
    for piece in pieces:
        log_probs, entropy = model(piece.tokens.ids)
        results.append(LOSSES[name][0](Scores(log_probs, entropy=entropy), piece))
        results[-1].loss.backward()
    return next(model.parameters()).grad.clone(), mean_metrics(results)


def cut(batch, name, **options):
    together = LOSSES[name][1]
    return batch.micro_batches({None: 10, "episode": 30, "group": 60}[together], together=together, **options)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("seed", range(3))
def test_micro_batches_give_the_whole_batchs_gradient_and_metrics(name, seed):
    batch = episodes(seed, groups=6, size=2)
    pieces = cut(batch, name)
    assert len(pieces) > 2
    whole, parts = gradient(Bigram(), name, [batch]), gradient(Bigram(), name, pieces)
    torch.testing.assert_close(parts[0], whole[0], rtol=1e-4, atol=1e-7)
    assert parts[1] == pytest.approx(whole[1], abs=1e-5)


def test_losses_of_two_kinds_do_not_dilute_each_others_metrics():
    batch = episodes(0)
    scores = near(batch, 0)
    results = [LOSSES[name][0](scores, batch) for name in ("ppo", "value")]
    expected = {name: value.item() for result in results for name, value in result.metrics.items()}
    expected["loss"] = sum(result.loss.item() for result in results)
    assert mean_metrics(results) == pytest.approx(expected)


def test_token_losses_of_6_and_four_ones_average_2_split_or_not():
    batch = Trajectories.from_lists([[0, 6], [2, 1, 1, 1, 1]], [[0, 1], [0, 1, 1, 1, 1]])
    pieces = batch.micro_batches(5)
    assert len(pieces) == 2
    assert reduce_loss(batch.tokens.ids, batch) == 2
    assert sum(reduce_loss(piece.tokens.ids, piece) for piece in pieces) == 2


@pytest.mark.parametrize(("name", "advice"), [("gspo", "together='episode'"), ("dpo", "together='group'")])
def test_a_loss_that_needs_rows_together_refuses_them_apart(name, advice):
    with pytest.raises(SplitRowsError, match=advice):
        gradient(Bigram(), name, episodes(0, groups=6, size=2).micro_batches(10))


def cuts_on_a_rank(batch, name, rank):
    """This rank's own rows; its share of a common batch; and its own rows, cut and cut again."""
    own = batch[(batch.rows.group_id == 0) == (rank == 0)]  # one group against five
    twice = [piece for part in own.micro_batches(100, together="group") for piece in cut(part, name)]
    return cut(own, name), cut(batch, name, shard=(rank, 2)), twice


def on_a_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    batch, model = episodes(0, groups=6, size=2), torch.nn.parallel.DistributedDataParallel(Bigram())
    grads = {
        name: [gradient(model, name, pieces)[0] for pieces in cuts_on_a_rank(batch, name, rank)]
        for name in LOSSES
    }
    assert gradient(model, "sft", [batch if rank else batch[:0]])[1]["loss"] >= 0  # an uncut, empty rank
    torch.save(grads, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_with_unequal_tokens_give_the_whole_batchs_gradient(tmp_path):
    torch.multiprocessing.spawn(on_a_rank, (tmp_path,), nprocs=2)
    for name in LOSSES:
        whole = gradient(Bigram(), name, [episodes(0, groups=6, size=2)])[0]
        for rank in range(2):
            torch.testing.assert_close(
                torch.load(tmp_path / f"{rank}.pt")[name], [whole] * 3, rtol=1e-4, atol=1e-7
            )


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "aot_eager") for name in ("grpo", "gspo", "sft", "dpo")),
        *(pytest.param(name, "inductor", marks=pytest.mark.slow) for name in LOSSES),
    ],
)
def test_each_loss_compiles_to_one_graph(name, backend):
    torch.compiler.reset()
    loss = LOSSES[name][0]
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=backend)
    for piece in cut(episodes(0, groups=6, size=2), name)[:2]:
        scores = near(piece, 0)
        ours, eager = compiled(scores, piece), loss(scores, piece)
        torch.testing.assert_close((ours.loss, ours.metrics), (eager.loss, eager.metrics))
        leaves = (scores.log_probs, scores.entropy)
        torch.testing.assert_close(
            *(torch.autograd.grad(r.loss, leaves, materialize_grads=True) for r in (ours, eager))
        )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_loss_still_refuses_a_nan_advantage(backend):
    torch.compiler.reset()
    batch = episodes(0)
    batch.rows.advantage = torch.nan
    with pytest.raises(RuntimeError, match="advantage is NaN"):
        torch.compile(policy_loss, fullgraph=True, backend=backend)(near(batch, 0), batch)
