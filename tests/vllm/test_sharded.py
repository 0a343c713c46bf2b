"""A trainer under FSDP2 updates real engines."""

import asyncio
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from llm_envs import ChatEnv, Collector, Request, Sampling, VLLMPolicy, VLLMServerPolicy
from llm_envs.policies import weight_stream
from tests.ranks import fsdp, on_two_ranks
from tests.vllm.models import PROMPT, gap, tiny, with_adapter
from tests.vllm.training import largest_gap

SHORT = Sampling(max_new_tokens=4, temperature=0.7, stop_ids=[])


def models(route):
    return [tiny(seed=1), with_adapter(tiny(seed=1), 2) if route == "adapter" else tiny(seed=2)]


def share_a_server(rank, url, tokenizer, route, folder):
    transfer = None
    if route == "transfer":
        from tests.vllm.file_transfer import FileTrainerInitInfo

        transfer = FileTrainerInitInfo(str(folder / "wire"), rank=0)
    policy = VLLMServerPolicy(url, tokenizer, SHORT, transfer=transfer)
    first, second = (fsdp(model, *model.get_decoder().layers) for model in models(route))
    env = ChatEnv([f"Rank {rank}"])
    with (
        mock.patch.object(weight_stream, "BUCKET_BYTES", 1),
        Collector(env, policy, weights=first, group_size=2, groups_per_batch=1) as collector,
    ):
        before = next(collector)
        collector.update_weights(second)
        return before.columns(), next(collector).columns()


@pytest.mark.parametrize("route", ["files", "adapter", "transfer"])
def test_two_ranks_update_and_sample_from_one_server(server, tokenizer, route, tmp_path):
    from llm_data import Trajectories

    for batches in on_two_ranks(share_a_server, server.url, tokenizer, route, tmp_path):
        for version, (model, columns) in enumerate(zip(models(route), batches, strict=True)):
            batch = Trajectories.from_columns(columns)
            assert batch.tokens.version[batch.tokens.mask].tolist() == [version] * 8
            assert largest_gap(model, batch) < 1e-4


@pytest.mark.skipif(torch.cuda.is_available(), reason="shards over the CPU engine's process group")
@pytest.mark.parametrize("merged", [False, True])
def test_an_engine_in_the_process_reads_shards_a_layer_at_a_time(llm, tokenizer, merged, monkeypatch):
    monkeypatch.setattr(weight_stream, "BUCKET_BYTES", 1)
    with monkeypatch.context() as engine:
        if merged:
            engine.setattr(llm.llm_engine.vllm_config, "lora_config", None)
        policy = VLLMPolicy(llm, tokenizer, SHORT)
    model, expected = (models("adapter" if merged else "model")[1] for _ in range(2))
    for unit in (*model.get_decoder().layers, model):
        fully_shard(unit, mesh=init_device_mesh("cpu", (1,)))
    asyncio.run(policy.update_weights(model, 1))
    assert gap(asyncio.run(policy.generate(Request(PROMPT, 0))), {1: expected}) < 1e-4
