"""Two ranks that walk unequal trees get the whole batch's gradient, from one reduction."""

import pytest
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.nn.parallel import DistributedDataParallel

from llm_data import backward, policy_loss
from tests.llm_data.scoring.models import assert_same_gradient, flat_gradient, tiny_model
from tests.llm_data.scoring.ranks import fsdp_layers, fsdp_with_checkpointing_and_a_sharded_head
from tests.llm_data.scoring.test_backward import plain, rollouts
from tests.ranks import on_two_ranks


def grpo(scores, batch):
    return policy_loss(scores, batch, "grpo")


def ddp(model, reductions):
    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(
        None, lambda state, bucket: reductions.append(1) or allreduce_hook(state, bucket)
    )
    return wrapped


WRAPPERS = {
    "ddp": (ddp, 1),
    "fsdp": (lambda model, _: fsdp_layers(model), 3),  # one for each unit
    "fsdp head": (lambda model, _: fsdp_with_checkpointing_and_a_sharded_head(model), 4),
}
# The loss, the budget, and how many rows rank 1 has. None is a share of the whole batch.
WORK = {
    "unequal": (grpo, 12, 2),
    "one pass on one rank": (policy_loss, 60, 1),
    "one pass on both": (grpo, 4096, 3),
    "an empty rank": (grpo, 30, 0),
    "a share": (lambda scores, batch: grpo(scores, batch).loss, 20, None),
}


def batch_with_idle_rows():
    batch = rollouts(tiny_model())
    batch.rows.advantage[4:7] = 0
    return batch


def on_a_rank(rank):
    batch, results, reductions = batch_with_idle_rows(), {}, []
    reduce = _fsdp_param_group.foreach_reduce
    _fsdp_param_group.foreach_reduce = lambda *args, **kwargs: reductions.append(1) or reduce(*args, **kwargs)
    for wrapper, (wrap, _) in WRAPPERS.items():
        model, reference = wrap(tiny_model(), reductions), tiny_model(seed=1)
        reference = reference if wrapper == "ddp" else fsdp_layers(reference)
        for name, (loss, budget, rows) in WORK.items():
            own, shard = (batch, (rank, 2)) if rows is None else ((batch[rows:], batch[:rows])[rank], None)
            model.zero_grad(), reductions.clear()
            backward(model, own, loss, budget, reference=reference, shard=shard)
            results[wrapper, name] = flat_gradient(model), len(reductions)
    _fsdp_param_group.foreach_reduce = reduce
    return results


@pytest.fixture(scope="module")
def results():
    return on_two_ranks(on_a_rank)


@pytest.mark.parametrize("work", WORK)
def test_two_ranks_get_the_whole_gradient_from_one_reduction(results, work):
    expected, _ = plain(tiny_model(), batch_with_idle_rows(), WORK[work][0], tiny_model(seed=1))
    for of_rank in results:
        for wrapper, (_, units) in WRAPPERS.items():
            assert_same_gradient(of_rank[wrapper, work][0], expected)
            assert of_rank[wrapper, work][1] == units
