import asyncio
import contextlib
import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_data import Finish
from llm_data.models.mixing import Options
from llm_envs import Request, Sampling, TransformersPolicy
from llm_envs.policies.transformers import attention, packed
from llm_envs.policies.transformers.engines import engine_for
from llm_envs.threads.loop import run
from tests.llm_envs.policies.contract import PROMPT, SHORT, PolicyContract, changed, endless
from tests.llm_envs.policies.tiny import (
    FAMILIES,
    assert_exact,
    count_tokens,
    generate_all,
    plain_log_probs,
    policy_of,
    replies,
    tiny_model,
)

ENGINES = {"bloom": "CachedEngine", "mamba": "CachedEngine", "lfm2": "HybridEngine", "rwkv": "UncachedEngine"}


@pytest.fixture(scope="module")
def llama():
    model = tiny_model()
    assert engine_for(model) is packed.PackedEngine
    return model


def with_fixed_logits(logits):
    model = tiny_model(vocab_size=len(logits), tie_word_embeddings=False, eos_token_id=1)
    model.lm_head = torch.nn.Linear(32, len(logits))
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = torch.tensor(logits)
    return model


class TestContract(PolicyContract):
    @pytest.fixture(scope="class", params=["llama", "lfm2"])
    @staticmethod
    def model(request):
        return tiny_model(request.param)

    @pytest.fixture
    def make_policy(self, model):
        return lambda sampling: policy_of(model, sampling)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_exact_over_two_turns_on_the_engine_meant_for_it(family):
    model = tiny_model(family)
    policy = policy_of(model, endless(max_new_tokens=7, temperature=0.7, stop_ids=range(3, 12)))
    prompts = [SHORT, SHORT, SHORT, PROMPT[:45], PROMPT[3:12], [4]]
    for _ in range(2):
        answers = replies(policy, prompts)
        for prompt, reply in zip(prompts, answers, strict=True):
            assert_exact(model, prompt, reply)
        prompts = [[*prompt, *reply.ids, 9, 8] for prompt, reply in zip(prompts, answers, strict=True)]
    assert engine_for(model).__name__ == ENGINES.get(family, "PackedEngine")


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
def test_a_model_that_numbers_positions_by_its_pad_id_is_exact(dtype, atol):
    model = tiny_model("camembert", is_decoder=True, initializer_range=0.02).to(dtype)
    prompts = [SHORT, [5, model.config.pad_token_id, 7, 8]]
    for prompt, reply in zip(prompts, replies(policy_of(model), prompts), strict=True):
        assert_exact(model, prompt, reply, atol)


def test_a_model_that_ignores_position_ids_is_not_packed_even_where_rounding_hides_it():
    model = tiny_model("gpt2", initializer_range=0.02).bfloat16()
    model.transformer.wpe.register_forward_pre_hook(lambda _, args: torch.arange(args[0].shape[1])[None])
    assert engine_for(model) is not packed.PackedEngine


def test_a_model_that_is_not_causal_is_refused():
    with pytest.raises(ValueError, match="CamembertForCausalLM is not causal"):
        replies(policy_of(tiny_model("camembert")), [SHORT])


def test_the_callers_autocast_changes_no_sample(llama):
    async def on_the_callers_thread():
        await asyncio.sleep(0.05)
        return await generate_all(policy_of(llama), [SHORT])

    with torch.autocast("cpu"):
        assert run(on_the_callers_thread()) == replies(policy_of(llama), [SHORT])


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_a_pretrained_model_is_exact(smollm, tokenizer, temperature):
    chat = [{"role": "user", "content": "Which is a country: banana or Brazil?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    policy = TransformersPolicy(smollm, tokenizer, Sampling(max_new_tokens=6, temperature=temperature))
    for reply in replies(policy, [prompt] * 2):
        assert_exact(smollm, prompt, reply)
    assert engine_for(smollm) is packed.PackedEngine


@settings(max_examples=25)
@given(
    waves=st.lists(
        st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=14), min_size=1, max_size=5), max_size=3
    ),
    step_tokens=st.sampled_from([2, 7, 64]),
    cache_tokens=st.sampled_from([0, 6, 1000]),
    max_batch_size=st.sampled_from([1, 3, 8]),
)
def test_no_overlap_of_prompts_or_shortage_of_room_changes_a_log_prob(
    llama, waves, step_tokens, cache_tokens, max_batch_size
):
    policy = policy_of(
        llama, endless(max_new_tokens=3), cache_tokens=cache_tokens, max_batch_size=max_batch_size
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed, "STEP_TOKENS", step_tokens)
        for prompts in waves:
            for prompt, reply in zip(prompts, replies(policy, prompts), strict=True):
                assert_exact(llama, prompt, reply)


def test_a_prompt_is_read_once_and_kept_until_the_weights_change():
    model = tiny_model()
    counts, policy = count_tokens(model), policy_of(model)
    first = replies(policy, [PROMPT] * 8)[0]
    assert counts[0] == len(PROMPT) and max(counts[1:]) <= 8
    second_turn = [*PROMPT, *first.ids, 7, 7]
    counts.clear()
    replies(policy, [second_turn])
    assert counts[0] == 3
    asyncio.run(policy.update_weights(model, 1))
    counts.clear()
    replies(policy, [second_turn])
    assert counts[0] == len(second_turn)


def test_replies_join_and_leave_a_running_batch():
    model = tiny_model()
    counts, policy = count_tokens(model), policy_of(model, endless(max_new_tokens=12))

    async def play():
        long = asyncio.create_task(policy.generate(Request([3], 0)))
        await policy.generate(Request([4], 0, max_new_tokens=2))
        await policy.generate(Request([5, 6, 7], 0, max_new_tokens=1))
        await long

    asyncio.run(play())
    assert counts == [2, 2, 4] + [1] * 9


def test_a_request_joins_a_long_reply_at_once_and_a_cancelled_one_leaves(monkeypatch):
    monkeypatch.setattr("llm_envs.policies.transformers.policy._BURST_SECONDS", 1e9)
    model = tiny_model(max_position_embeddings=10**6)
    counts, policy = count_tokens(model), policy_of(model, endless(max_new_tokens=2000))

    async def play():
        long = asyncio.create_task(policy.generate(Request([3], 0)))
        while len(counts) < 3:
            await asyncio.sleep(0.001)
        await policy.update_weights(model, 1)
        await policy.generate(Request([4], 0, max_new_tokens=2))
        assert not long.done()
        await asyncio.sleep(0.01)
        long.cancel()
        await policy._driver

    asyncio.run(play())
    assert len(counts) < 2000


def test_the_cache_levels_off(llama):
    policy = policy_of(llama, endless(max_new_tokens=1), cache_tokens=50)
    for first in range(60):
        replies(policy, [[first, *PROMPT[:30]]])
    assert policy._engine._best._store[0].shape[2] < 200


def test_an_update_in_mid_reply_marks_each_token_with_the_weights_that_sampled_it(llama):
    policy, other = policy_of(llama, endless(max_new_tokens=40)), changed(llama)

    async def play():
        long = asyncio.create_task(policy.generate(Request(SHORT, 0)))
        await policy.generate(Request(SHORT, 1, max_new_tokens=3))
        await policy.update_weights(other, 1)
        return await long

    reply = asyncio.run(play())
    assert reply.versions == sorted(reply.versions) and set(reply.versions) == {0, 1}
    old, new = (plain_log_probs(model, SHORT, reply.ids) for model in (llama, other))
    expected = torch.where(torch.tensor(reply.versions) == 0, old, new)
    torch.testing.assert_close(torch.tensor(reply.log_probs), expected, atol=1e-4, rtol=0)


def test_the_model_is_left_as_it_was_found_and_dropout_is_off_in_sampling():
    model = tiny_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5).train()
    model.gradient_checkpointing_enable()
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    policy = policy_of(model)
    (reply,) = replies(policy, [SHORT])
    asyncio.run(policy.update_weights(changed(model), 1))
    assert all(module.training for module in model.modules())
    assert model.config._attn_implementation == "eager"
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    model(torch.tensor([SHORT])).logits.sum().backward()
    assert_exact(model.eval(), SHORT, reply)


def test_updating_with_the_same_model_copies_nothing(llama):
    policy = policy_of(llama)
    asyncio.run(policy.update_weights(torch.nn.DataParallel(llama), 1))
    replies(policy, [SHORT])
    assert all(
        a is b for a, b in zip(policy._engine._parts.model.parameters(), llama.parameters(), strict=True)
    )


def test_training_that_nobody_announced_leaves_no_stale_cache():
    model = tiny_model()
    policy = policy_of(model)
    replies(policy, [SHORT])
    model.model.layers[0].self_attn.k_proj.weight.data.mul_(2)
    assert_exact(model, SHORT, replies(policy, [SHORT])[0])


def test_weights_come_as_a_state_dict_or_a_folder(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    policy, first, second = policy_of(model), changed(model), changed(changed(model))
    second.save_pretrained(tmp_path)
    untied = {f"module.{name}": tensor for name, tensor in first.named_parameters()}
    for source, weights in [(first, untied), (second, tmp_path)]:
        asyncio.run(policy.update_weights(weights, 1))
        assert_exact(source, SHORT, replies(policy, [SHORT])[0])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "lack 1 .* 'model.norm.weight'"),
        (lambda weights: weights.update(surplus=torch.ones(1)), "hold 'surplus'"),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(1)}), r"shape \(1,\)"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(llama, edit, message):
    policy, weights = policy_of(llama), changed(llama).state_dict()
    edit(weights)
    with pytest.raises(ValueError, match=message):
        asyncio.run(policy.update_weights(weights, 1))
    assert policy.version == 0
    assert_exact(llama, SHORT, replies(policy, [SHORT])[0])


def test_compiled_layers_take_the_fast_engine_and_a_snapshot_shares_none_of_them():
    model = tiny_model()
    first, second = copy.deepcopy(model), changed(model)
    layers = list(model.model.layers)
    for number, layer in enumerate(layers):
        model.model.layers[number] = torch.compile(layer, backend="eager")
    policy = policy_of(model)
    policy.snapshot()
    for layer, trained in zip(layers, second.model.layers, strict=True):
        layer.load_state_dict(trained.state_dict())
    assert_exact(first, SHORT, replies(policy, [SHORT])[0])
    first.model.layers = second.model.layers
    asyncio.run(policy.update_weights(model, 1))
    assert_exact(first, SHORT, replies(policy, [SHORT])[0])
    assert engine_for(model) is packed.PackedEngine


def test_a_lora_model_takes_the_fast_engine_and_may_be_switched_off():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(), lora).eval()
    policy = policy_of(model)
    for state in (contextlib.nullcontext, model.disable_adapter, contextlib.nullcontext):
        with state():
            assert_exact(model, SHORT, replies(policy, [SHORT])[0])
    assert engine_for(model) is packed.PackedEngine


def test_an_adapter_that_searches_its_input_is_exact():
    peft = pytest.importorskip("peft")
    options = {
        "target_modules": "all-linear",
        "init_lora_weights": False,
        "alora_invocation_tokens": SHORT[3:5],
    }
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    (reply,) = replies(policy_of(model), [SHORT])
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([SHORT + reply.ids])).logits[0, len(SHORT) - 1 : -1]
    assert reply.log_probs == pytest.approx(logits.log_softmax(-1)[range(5), reply.ids].tolist(), abs=1e-4)


def test_bfloat16_takes_the_fast_engine():
    model = tiny_model().bfloat16()
    assert_exact(model, SHORT, replies(policy_of(model), [SHORT])[0], atol=0.15)
    assert engine_for(model) is packed.PackedEngine


def test_the_log_prob_reflects_the_temperature():
    policy = policy_of(with_fixed_logits([0.0, math.log(2)]), endless(temperature=0.5, max_new_tokens=20))
    (reply,) = replies(policy, [[0]])
    assert set(reply.ids) == {0, 1}
    assert reply.log_probs == pytest.approx([math.log([0.2, 0.8][token]) for token in reply.ids], abs=1e-6)


def test_top_k_narrows_the_choice_and_not_the_log_prob():
    probs = [0.5, 0.3, 0.2]
    policy = policy_of(with_fixed_logits([math.log(p) for p in probs]), endless(top_k=2, max_new_tokens=30))
    (reply,) = replies(policy, [[0]])
    assert set(reply.ids) == {0, 1} and reply.log_probs_of.top_k == 0
    assert reply.log_probs == pytest.approx([math.log(probs[token]) for token in reply.ids], abs=1e-6)


def test_any_stop_id_ends_a_reply_even_at_the_cap_and_even_the_pad_id():
    policy = policy_of(with_fixed_logits([0.0] * 4), Sampling(max_new_tokens=2, stop_ids=(0, 3)))
    answers = replies(policy, [[1, 0, 2]] * 40)
    assert {(len(r.ids), r.finish) for r in answers} == {
        (1, Finish.STOP),
        (2, Finish.STOP),
        (2, Finish.LENGTH),
    }
    for reply in answers:
        assert (reply.ids[-1] in (0, 3)) == (reply.finish == Finish.STOP)
        assert reply.log_probs == pytest.approx([math.log(0.25)] * len(reply.ids))


def test_a_stop_string_may_span_tokens(tokenizer):
    model = tiny_model(vocab_size=2000)
    (free,) = replies(TransformersPolicy(model, tokenizer, endless()), [SHORT])
    stop = tokenizer.decode(free.ids[1:3])
    (reply,) = replies(TransformersPolicy(model, tokenizer, endless(stop=[stop])), [SHORT])
    assert (reply.ids, reply.finish) == (free.ids[:3], Finish.STOP)


def test_the_generation_config_changes_no_setting_that_was_given(llama):
    model = tiny_model()
    model.generation_config.update(
        do_sample=True, top_k=1, repetition_penalty=5.0, eos_token_id=list(range(90))
    )
    assert replies(policy_of(model), [SHORT]) == replies(policy_of(llama), [SHORT])


@pytest.mark.parametrize("as_list", [False, True])
def test_an_end_of_turn_id_that_only_the_generation_config_names_stops_a_reply(as_list):
    model = with_fixed_logits([0.0, 0.0, 0.0, 50.0])
    model.generation_config.eos_token_id = [1, 3] if as_list else 3
    (reply,) = replies(policy_of(model, Sampling()), [[0]])
    assert (reply.ids, reply.finish) == ([3], Finish.STOP)


def test_the_context_of_a_model_that_skips_positions_is_what_it_can_read():
    model = tiny_model("camembert", is_decoder=True, max_position_embeddings=16, pad_token_id=1)
    (reply,) = replies(policy_of(model, endless(max_new_tokens=50)), [SHORT])
    assert (len(SHORT + reply.ids), reply.finish) == (14, Finish.CONTEXT)
    assert_exact(model, SHORT, reply)


def test_the_attention_that_decodes_on_cuda_is_sdpa():
    q, k, v = torch.randn(3, 2, 4, 5, 8)
    bias = torch.zeros(2, 1, 5, 5).masked_fill(torch.ones(5, 5).triu(1).bool(), -math.inf)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, scale=0.3)
    torch.testing.assert_close(attention._unfused_attention(q, k, v, bias, Options(0.3)), expected)


def test_diverged_weights_are_named_and_the_policy_recovers(llama):
    model = tiny_model()
    model.model.norm.weight.data[0] = math.nan
    policy = policy_of(model)
    with pytest.raises(FloatingPointError, match="NaN"):
        replies(policy, [SHORT])
    asyncio.run(policy.update_weights(llama, 1))
    assert_exact(llama, SHORT, replies(policy, [SHORT])[0])


def test_bad_arguments_are_refused(llama):
    with pytest.raises(TypeError, match="causal language model, not LlamaModel"):
        policy_of(llama.model)
    with pytest.raises(ValueError, match="within the model's 256"):
        policy_of(llama, context_length=257)
    with pytest.raises(TypeError, match="must be a Sampling"):
        policy_of(llama, {"temperature": 1})
    for stop_ids in (2, ["</s>"], [None], [-1]):
        with pytest.raises(ValueError, match="stop_ids must be a list of token ids"):
            Sampling(stop_ids=stop_ids)
    with pytest.raises(ValueError, match="max_batch_size=0"):
        policy_of(llama, max_batch_size=0)


@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
def test_long_replies_in_unequal_blocks_stay_exact_while_their_plan_is_extended(family):
    model, stem = tiny_model(family), list(range(5, 25))
    prompts = [stem, stem, stem, [*stem[:15], 3], [7, 8], [9]]
    answers = replies(policy_of(model, endless(max_new_tokens=22, temperature=0.5)), prompts)
    for prompt, reply in zip(prompts, answers, strict=True):
        assert_exact(model, prompt, reply)
