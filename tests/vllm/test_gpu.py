"""vLLM's own weight transfer between GPUs."""

import asyncio

import pytest
import torch

from llm_envs import Request, Sampling, VLLMServerPolicy
from tests.vllm.engines import Server, free_port
from tests.vllm.models import PROMPT, gap, tiny

pytestmark = pytest.mark.gpu


def check_updates(folder, tokenizer, transfer, trainer_device):
    settings = {"weight_transfer_config": {"backend": transfer.backend}, "gpu_memory_utilization": 0.2}
    with Server(folder, enable_lora=False, **settings) as server, torch.cuda.device(trainer_device):
        policy = VLLMServerPolicy(
            server.url, tokenizer, Sampling(max_new_tokens=8, temperature=0.7), transfer=transfer
        )
        for version in (1, 2):
            asyncio.run(policy.update_weights(tiny(seed=version).to(trainer_device), version))
            reply = asyncio.run(policy.generate(Request(PROMPT, 0)))
            # vLLM's attention kernels use TF32 for float32. Stale weights are off by more than 1.
            assert gap(reply, {version: tiny(seed=version)}) < 5e-2


def test_ipc_on_a_shared_gpu(model_folder, tokenizer):
    from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo

    check_updates(model_folder, tokenizer, IPCTrainerInitInfo(rank=0), "cuda:0")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_nccl_from_another_gpu(model_folder, tokenizer):
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

    transfer = NCCLTrainerInitInfo("127.0.0.1", free_port(), world_size=2, rank=0)
    check_updates(model_folder, tokenizer, transfer, "cuda:1")
