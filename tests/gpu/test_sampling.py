"""``TransformersPolicy`` on the device, against the model's own forward and against ``score``."""

import pytest
import torch

from llm_data import backward, group_advantages, policy_loss, rollout_metrics, score
from llm_envs import ChatEnv, Collector, TransformersPolicy
from tests.gpu.test_scoring import MODELS, model_of
from tests.llm_envs.policies import test_images
from tests.llm_envs.policies.contract import PROMPT, SHORT, PolicyContract, endless
from tests.llm_envs.policies.tiny import assert_exact, plain_log_probs, policy_of, replies, tiny_model
from tests.vision import (
    FAMILIES,
    WORDS,
    image_batch,
    tiny_processor,
    tiny_vision_model,
)
from tests.vision import plain_log_probs as with_images

PROMPTS = [SHORT, SHORT, PROMPT[:45], [4]]


class TestContract(PolicyContract):
    @pytest.fixture(scope="class", params=["llama", "lfm2"])
    @staticmethod
    def model(request, device):
        return tiny_model(request.param).to(device)

    @pytest.fixture
    def make_policy(self, model):
        return lambda sampling: policy_of(model, sampling)


@pytest.mark.parametrize("family", [*MODELS, "bloom", "rwkv"])
def test_two_turns(family, device):
    model, reference = (model_of(family) if family in MODELS else tiny_model(family) for _ in range(2))
    policy, prompts = policy_of(model.to(device), endless(temperature=0.7, top_p=0.9)), PROMPTS
    for _ in range(2):
        answers = replies(policy, prompts)
        for prompt, reply in zip(prompts, answers, strict=True):
            assert_exact(reference, prompt, reply, atol=1e-3 if family == "llama" else 1e-2)
        prompts = [[*prompt, *reply.ids, 9, 8] for prompt, reply in zip(prompts, answers, strict=True)]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_bfloat16_is_as_near_to_float32_as_the_models_own_forward(family, device):
    exact, model = model_of(family), model_of(family).to(device, torch.bfloat16)
    ours, own = [], []
    for prompt, reply in zip(
        PROMPTS, replies(policy_of(model, endless(max_new_tokens=20)), PROMPTS), strict=True
    ):
        expected = plain_log_probs(exact, prompt, reply.ids)
        ours.append(torch.tensor(reply.log_probs) - expected)
        own.append(plain_log_probs(model, prompt, reply.ids) - expected)
    assert torch.cat(ours).norm() < 2 * torch.cat(own).norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_with_images(family, device):
    processor, prompts = tiny_processor(family), test_images.PROMPTS
    policy = TransformersPolicy(
        tiny_vision_model(family).to(device), processor, endless(temperature=0, max_new_tokens=2)
    )
    answers = test_images.ask(policy, prompts)
    batch = image_batch(processor, [[*p, reply.ids] for p, reply in zip(prompts, answers, strict=True)])
    expected = with_images(tiny_vision_model(family), processor, batch)[batch.tokens.mask]
    assert [x for reply in answers for x in reply.log_probs] == pytest.approx(expected.tolist(), abs=1e-2)


def test_training_on_fresh_rollouts_with_kept_sets_and_routes_has_ratios_of_one(device):
    model = model_of("mixtral", vocab_size=WORDS).to(device)
    sampling = endless(top_k=20, top_p=0.9, record_support=True, record_routes=True, max_new_tokens=3)
    policy = TransformersPolicy(model, tiny_processor("qwen2_5_vl").tokenizer, sampling)
    policy.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    env = ChatEnv(["a", "b"], lambda messages, info: sum(messages[-1]["content"].encode()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    with Collector(env, policy, group_size=3, groups_per_batch=2, seed=0, device=device) as collector:
        for _, batch in zip(range(2), collector, strict=False):
            assert batch.offsets.device == device and rollout_metrics(batch) == rollout_metrics(batch.cpu())
            batch.rows.advantage = group_advantages(batch)
            metrics = backward(model, batch, policy_loss)
            assert metrics["approx_kl"] < 1e-6
            optimizer.step()
            assert (score(model, batch).log_probs - batch.tokens.log_probs).abs().max() > 0.01
            collector.update_weights(model)


def test_a_precision_set_through_torchs_newer_switch(device):
    """Once it is set, reading the older ``allow_tf32`` raises."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        (reply,) = replies(policy_of(model_of().to(device)), [SHORT])
    finally:
        matmul.fp32_precision = before
    assert_exact(model_of(), SHORT, reply, atol=0.1)
