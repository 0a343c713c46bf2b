"""Attention, norms, experts and adapters, beside the plain computation that each replaces."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from llm_data.models.mixing import Options
from llm_data.models.twin import twin
from llm_envs.policies.transformers import attention, linear, norm
from llm_envs.policies.transformers.cpu.launch import openmp
from llm_envs.policies.transformers.engines import speed_up
from llm_envs.policies.transformers.plan import Plan, Run
from tests.llm_envs.policies.contract import SHORT
from tests.llm_envs.policies.tiny import assert_exact, policy_of, replies, tiny_model


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 2e-5), (torch.bfloat16, 0.02)])
@settings(max_examples=25)
@given(
    runs=st.lists(
        st.tuples(st.integers(0, 300), st.integers(0, 20), st.integers(1, 3)), min_size=1, max_size=6
    ),
    window=st.none() | st.integers(1, 30),
    threads=st.integers(1, 3),
    in_place=st.booleans(),
)
def test_attention_over_shared_and_own_keys_matches_float64(dtype, atol, runs, window, threads, in_place):
    torch.manual_seed(0)
    planned, nodes, slots = [], 300, 0
    for shared, own, count in runs:
        planned.append(Run([*range(shared), *range(nodes, nodes + own + count)], slots, count))
        nodes, slots = nodes + own + count, slots + count
    keys, values = (torch.randn(1, nodes, 3, dim).to(dtype).transpose(1, 2) for dim in (16, 24))
    query, plan = 4 * torch.randn(1, 6, slots, 16).to(dtype), Plan(planned, torch.device("cpu"))
    rule = window and (lambda q, k: (k <= q) & (k > q - window))
    mask = attention.DecodeStep(plan, [keys.clone(), values.clone()], nodes).mask(rule, query.device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        patch.setattr(attention, "openmp", openmp if in_place else lambda: None)
        output = mask.attend(None, query, keys[:, :, plan.nodes], values[:, :, plan.nodes], Options(0.3))
    for path, start, count in planned:
        for slot, length in enumerate(range(len(path) - count + 1, len(path) + 1), start):
            k, v = (x[0, :, path[:length][-(window or 0) :]].repeat_interleave(2, 0) for x in (keys, values))
            expected = (0.3 * query[0, :, slot, None].double() @ k.double().mT).softmax(-1) @ v.double()
            torch.testing.assert_close(output[0, slot].double(), expected[:, 0], atol=atol, rtol=atol)


def test_a_nan_among_the_keys_reaches_the_logits():
    model = tiny_model()
    policy = policy_of(model)
    replies(policy, [SHORT])
    model.model.layers[1].self_attn.k_proj.weight.data[0] = math.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        replies(policy, [[3, 4]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [20, 2048])
@pytest.mark.parametrize("kind", [LlamaRMSNorm, GemmaRMSNorm])
@torch.inference_mode()
def test_a_norm_gives_its_own_result(kind, dtype, width, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    module, x = kind(width, eps=0.1).to(dtype), torch.randn(width, 41).to(dtype).T[None]
    module.weight.normal_()
    expected, wider = module(x), module(x.double())
    speed_up(module)
    assert "forward" in vars(module)
    torch.testing.assert_close(module(x), expected)
    torch.testing.assert_close(module(x.double()), wider, atol=1e-5, rtol=1e-5)
    assert (
        dtype == torch.float32 or (module(x) != expected).float().mean() < 0.001
    )  # It rounds where they do.


def test_norms_of_another_form_are_left_alone():
    class Clamped(LlamaRMSNorm):
        def forward(self, hidden_states):
            return super().forward(hidden_states).clamp(max=100)

    assert [norm.fused_norm(kind(16)) for kind in (Olmo2RMSNorm, Clamped)] == [None, None]


@pytest.mark.parametrize("experts", ["grouped_mm", "eager"])
def test_experts_stay_exact_when_some_get_no_token(experts, monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 1)
    grouped, multiply = [], linear._multiply
    monkeypatch.setattr(linear, "_multiply", lambda *args: grouped.append(len(args) == 4) or multiply(*args))
    model = tiny_model("mixtral", num_local_experts=8, num_experts_per_tok=2)
    model.set_experts_implementation(experts)
    prompts = [list(range(3, 90)), SHORT]
    for prompt, reply in zip(prompts, replies(policy_of(model), prompts), strict=True):
        assert_exact(model, prompt, reply)
    assert any(grouped) == (experts == "grouped_mm" and openmp() is not None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("options", "direct"),
    [({}, True), ({"use_rslora": True, "lora_dropout": 0.5}, True), ({"use_dora": True}, False)],
)
@torch.no_grad()
def test_an_adapter_gives_pefts_result(dtype, options, direct):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["up_proj"], lora_alpha=3, init_lora_weights=False, **options)
    model = peft.get_peft_model(tiny_model().to(dtype), config).eval()
    own, ours = (one.get_base_model().model.layers[0].mlp.up_proj for one in (model, twin(model)))
    speed_up(ours)
    x = torch.randn(2, 5, 32).to(dtype)
    assert ("forward" in vars(ours)) == direct
    torch.testing.assert_close(ours(x), own(x))
    if direct:
        names = ["default", "__base__"]
        torch.testing.assert_close(ours(x, adapter_names=names), own(x, adapter_names=names))


@pytest.mark.parametrize("name", ["up_proj", "up_proj.base_layer", "up_proj.lora_A.default"])
def test_a_hook_in_or_on_an_adapted_layer_still_runs(name):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(), config).eval()
    layer = model.get_base_model().model.layers[0]
    for module in (layer.mlp.get_submodule(name), layer.input_layernorm):
        module.register_forward_hook(lambda _, __, output: 2 * output)
    assert_exact(model, SHORT, replies(policy_of(model), [SHORT])[0])
