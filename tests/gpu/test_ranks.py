"""DDP and FSDP2 on every GPU up to two, or on two processes of a CPU, against one plain backward."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from llm_data import backward, policy_loss, score
from tests.gpu.test_scoring import model_of
from tests.llm_data.scoring.models import assert_same_gradient, flat_gradient
from tests.llm_data.scoring.test_backward import plain, rollouts
from tests.llm_data.scoring.test_compilations import with_lora
from tests.llm_envs.policies.contract import SHORT
from tests.llm_envs.policies.tiny import assert_exact, policy_of, replies


def sharded(model, **precision):
    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
    for unit in (*(m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")), model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(**precision))
    return model


def on_a_rank(rank, ranks, kind, folder):
    torch.set_num_threads(1)
    if kind == "cuda":
        torch.cuda.set_device(rank)
    # With no backend named a GPU job gets NCCL alone, and the batch stays on the host.
    backend = None if kind == "cuda" else "gloo"
    dist.init_process_group(backend, (folder / "store").as_uri(), timedelta(minutes=5), ranks, rank)
    batch = rollouts(model_of())
    own, expected = batch[rank::ranks], plain(model_of(), batch, policy_loss)[0]
    for wrap in (DistributedDataParallel, sharded):
        model = wrap(model_of().to(kind))
        for micro in own.micro_batches(100):
            policy_loss(score(model, micro), micro).loss.backward()
        assert_same_gradient(flat_gradient(model).cpu(), expected, 1e-3)
        model.zero_grad()
        backward(model, batch.to(kind), policy_loss, 40, shard=(rank, ranks))
        assert_same_gradient(flat_gradient(model).cpu(), expected, 1e-3)

    def unclipped(scores, batch):
        """Rounding to 16 bits would move tokens across a clip."""
        return policy_loss(scores, batch, "grpo", surrogate="plain")

    model = with_lora(model_of(), ["q_proj", "v_proj"])
    expected = plain(model, batch, unclipped, model_of())[0]
    model.to(kind).train().gradient_checkpointing_enable({"use_reentrant": False})
    backward(sharded(model, param_dtype=torch.bfloat16), own, unclipped, 40, reference=model.disable_adapter)
    assert_same_gradient(flat_gradient(model).cpu(), expected, 0.15)

    policy, prompts = policy_of(sharded(model_of().to(kind))), [SHORT, [4]][rank:]
    with policy.gathered():
        for prompt, reply in zip(prompts, replies(policy, prompts), strict=True):
            assert_exact(model_of(), prompt, reply, atol=1e-3)
    dist.barrier()
    dist.destroy_process_group()


def test_ranks_give_the_whole_batchs_gradient_and_sample_exactly(device, tmp_path):
    if device.type not in ("cuda", "cpu"):
        pytest.skip("it has no collectives")
    ranks = min(2, torch.cuda.device_count()) if device.type == "cuda" else 2
    torch.multiprocessing.spawn(on_a_rank, (ranks, device.type, tmp_path), ranks)
