"""The collector's own cost, a policy's decoding, and the stage timer."""

import pytest
import torch

from llm_data.timing import StageTimer, stage
from llm_envs import ChatEnv, Collector, Sampling, TransformersPolicy
from llm_envs.policies.transformers.linear import linear
from llm_envs.threads.loop import run
from tests.llm_envs.scripted import ScriptedPolicy

PROMPT = [5 + 7 * i % 80 for i in range(128)]


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    from tests.conftest import MODEL

    return AutoTokenizer.from_pretrained(MODEL)


def decoding(device, family="llama"):
    """Two prompts x 8 samples x 6 tokens, from an empty cache."""
    from tests.llm_envs.policies.tiny import NO_TOKENIZER, generate_all, tiny_model

    model = tiny_model(family).to(device)
    policy = TransformersPolicy(model, NO_TOKENIZER, Sampling(max_new_tokens=6, stop_ids=()))

    async def decode():
        await policy.update_weights(model, 0)
        await generate_all(policy, [PROMPT[:-1], PROMPT[1:]] * 8)

    return lambda: run(decode())


@pytest.mark.parametrize("turns", [1, 4])
def test_collect(benchmark, tokenizer, turns):
    async def user(messages, info):
        return "Go on." if len(messages) < 2 * turns else None

    def collect():
        next(collector)
        policy.requests.clear()

    policy = ScriptedPolicy(tokenizer)
    with Collector(ChatEnv(["a", "b"], user=user), policy, group_size=4, groups_per_batch=2) as collector:
        benchmark(collect)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_decode(benchmark, family):
    benchmark(decoding("cpu", family))


@pytest.mark.gpu
def test_decode_on_gpu(gpu_benchmark):
    gpu_benchmark(decoding("cuda"))


@pytest.mark.parametrize("rows", [1, 16])
def test_linear(benchmark, rows):
    benchmark(linear, torch.randn(1536, 576), None, torch.randn(rows, 576))


def test_timed_stage(benchmark):
    def pass_through():
        with stage("env", tokens=1):
            pass

    with StageTimer(max_spans=100):
        benchmark(pass_through)
