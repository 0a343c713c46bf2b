"""Generating

SmolLM2-135M-Instruct in float32 samples 2 prompts x 8 replies x 32 tokens at temperature 1, with no stop
token. Our side starts from an empty cache every time, and also keeps each token's log-prob. The prompts are
those of the GRPO step. The limit reads every weight once for each of the 32 steps.
"""

import asyncio

import torch

from benchmarks.peers.grpo_loops import PROMPTS, SAMPLES, TOKENS, load, padded_prompts
from benchmarks.peers.harness import race
from llm_envs import Request, Sampling, TransformersPolicy
from llm_envs.threads import loop


def ours(model, tokenizer, chats):
    policy = TransformersPolicy(model, tokenizer, Sampling(max_new_tokens=TOKENS, stop_ids=()))
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    async def generate():
        await policy.update_weights(model, policy.version + 1)
        requests = [
            Request(prompts[n // SAMPLES], 100 * policy.version + n) for n in range(PROMPTS * SAMPLES)
        ]
        replies = await asyncio.gather(*map(policy.generate, requests))
        assert sum(len(reply.ids) for reply in replies) == PROMPTS * SAMPLES * TOKENS

    return lambda: loop.run(generate())


def transformers(model, tokenizer, chats):
    ids, mask = padded_prompts(tokenizer, chats)
    options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "num_return_sequences": SAMPLES}

    @torch.inference_mode()
    def generate():
        output = model.generate(ids, attention_mask=mask, max_new_tokens=TOKENS, **options)
        assert output.shape == (PROMPTS * SAMPLES, ids.shape[1] + TOKENS)

    return generate


def run():
    model, tokenizer, chats = load()

    @torch.inference_mode()
    def read_weights():
        for _ in range(TOKENS):
            for parameter in model.parameters():
                parameter.sum()

    yield race(
        f"{PROMPTS} prompts x {SAMPLES} samples x {TOKENS} tokens",
        ours(model, tokenizer, chats),
        {"transformers generate": transformers(model, tokenizer, chats)},
        limit=("reading the weights", read_weights),
    )
