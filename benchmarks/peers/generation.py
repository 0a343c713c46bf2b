"""Generating

SmolLM2-135M-Instruct in float32 samples 2 prompts x 8 replies x 32 tokens at temperature 1, with no stop
token. Our side starts from an empty cache every time, and also keeps each token's log-prob. The prompts are
those of the GRPO step. The limit reads every weight once for each step. With 256 tokens, each side is
timed by one call, after one to warm up.

The hybrids sample 32 tokens with random weights. Each has the first 8 layers of its config (Qwen3.5-0.8B,
LFM2-350M) at half their width, and SmolLM2's vocabulary.
"""

import asyncio

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.peers.grpo_loops import PROMPTS, SAMPLES, TOKENS, load, padded_prompts
from benchmarks.peers.harness import race
from llm_envs import Request, Sampling, TransformersPolicy
from llm_envs.threads import loop

LONG = 256
SIZES = {"vocab_size": 49152, "hidden_size": 512, "num_hidden_layers": 8, "tie_word_embeddings": True}
HYBRIDS = {
    "Qwen3.5": {
        "model_type": "qwen3_5_text",
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
        "intermediate_size": 1792,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
    "LFM2": {
        "model_type": "lfm2",
        "layer_types": (["conv", "conv", "full_attention"] * 3)[:8],
        "intermediate_size": 3328,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
    },
}


def hybrid(name):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**SIZES | HYBRIDS[name])).eval()


def ours(model, tokenizer, chats, tokens):
    policy = TransformersPolicy(model, tokenizer, Sampling(max_new_tokens=tokens, stop_ids=()))
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    async def generate():
        await policy.update_weights(model, policy.version + 1)
        requests = [
            Request(prompts[n // SAMPLES], 100 * policy.version + n) for n in range(PROMPTS * SAMPLES)
        ]
        replies = await asyncio.gather(*map(policy.generate, requests))
        assert sum(len(reply.ids) for reply in replies) == PROMPTS * SAMPLES * tokens

    return lambda: loop.run(generate())


def transformers(model, tokenizer, chats, tokens):
    ids, mask = padded_prompts(tokenizer, chats)
    options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "num_return_sequences": SAMPLES}

    @torch.inference_mode()
    def generate():
        output = model.generate(ids, attention_mask=mask, max_new_tokens=tokens, **options)
        assert output.shape == (PROMPTS * SAMPLES, ids.shape[1] + tokens)

    return generate


def compare(case, model, tokenizer, chats, tokens=TOKENS, **budget):
    @torch.inference_mode()
    def read_weights():
        for _ in range(tokens):
            for parameter in model.parameters():
                parameter.sum()

    return race(
        case,
        ours(model, tokenizer, chats, tokens),
        {"transformers generate": transformers(model, tokenizer, chats, tokens)},
        limit=("reading the weights", read_weights),
        **budget,
    )


def run():
    model, tokenizer, chats = load()
    yield compare(f"{PROMPTS} prompts x {SAMPLES} samples x {TOKENS} tokens", model, tokenizer, chats)
    yield compare(f"the same with {LONG} tokens", model, tokenizer, chats, LONG, seconds=0, rounds=1)
    for name in HYBRIDS:
        yield compare(f"{TOKENS} tokens on a {name} config", hybrid(name), tokenizer, chats)
