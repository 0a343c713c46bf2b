"""Ours beside transformers and TRL on a GPU, in bfloat16, on published configs with random weights.

On a CPU the same cases run on tiny models, which shows only that they work.
"""

import argparse
import asyncio
import dataclasses
import functools
import json
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers

from benchmarks.peers import report
from benchmarks.peers.grpo_workloads import GRANITE, QWEN3_5, SHAPES
from benchmarks.peers.harness import Row, interleave
from llm_data import Trajectories, backward, pack, score, sft_loss
from llm_envs import Request, Sampling, TransformersPolicy
from llm_envs.threads import loop

QWEN3 = {
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
MODELS = {"Qwen3-0.6B": QWEN3, "Qwen3.5-0.8B": QWEN3_5, "Granite 3.1 1B-A400M": GRANITE}
TINY = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1}
TINY |= {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
# Prompts, replies to each, a prompt's tokens, and the longest reply's.
BATCHES = {
    "long prompts": (1, 8, 1024, 256),
    "long replies": (1, 8, 64, 1024),
    "nothing shared": (8, 1, 256, 512),
}


def model_of(name, device):
    config = MODELS[name] | {"tie_word_embeddings": True}
    if device == "cpu":
        config |= TINY | ({"num_hidden_layers": 4} if MODELS[name] is QWEN3_5 else {})
    torch.manual_seed(0)
    with torch.device(device):
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        config = transformers.AutoConfig.for_model(**config)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def sized(device, *tokens):
    return [count // 32 if device == "cpu" else count for count in tokens]


def compare(case, ours, peers, device):
    """A row for each peer, with peak memory. A peer that cannot run here gets its error as a note."""

    def finished(work):
        work()
        if device == "cuda":
            torch.cuda.synchronize()

    def peak(work):
        finished(work)  # compiles
        if device != "cuda":
            return ""
        torch.cuda.reset_peak_memory_stats()
        finished(work)
        return f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"

    our_peak, notes, works = peak(ours), {}, {"ours": ours}
    for name, work in peers.items():
        try:
            their_peak, works[name] = peak(work), work
            notes[name] = our_peak and f"peak memory {our_peak}, theirs {their_peak}"
        except Exception as error:
            notes[name] = f"the peer failed with {error!r:.200}"
    budget = {"seconds": 2.0, "rounds": 3} if device == "cuda" else {"seconds": 0.0, "rounds": 1}
    times = interleave({name: functools.partial(finished, work) for name, work in works.items()}, **budget)
    return [Row(case, "s", times["ours"], name, times.get(name), note=notes[name]) for name in peers]


def training(name, shape, device):
    """The gradient of the replies' mean log-likelihood. The peers compute logits only where it reads them."""
    prompts, samples, prompt, reply = BATCHES[shape]
    model, (prompt, reply) = model_of(name, device), sized(device, prompt, reply)
    stems = torch.randint(3, 512, (prompts, prompt)).repeat_interleave(samples, 0).tolist()
    lengths = torch.linspace(reply // 3, reply, len(stems)).int().tolist()
    rows = [stem + torch.randint(3, 512, (n,)).tolist() for stem, n in zip(stems, lengths, strict=True)]
    batch = Trajectories.from_lists(rows, [[i >= prompt for i in range(len(row))] for row in rows]).to(device)
    padded, packed, trained = batch.to_padded(0), pack(batch), batch.tokens.mask.nonzero()[:, 0]
    labels = padded.tokens.masked_fill(~padded.attention_mask.bool(), -100)[:, prompt:].flatten()

    def padded_loss():
        # With padding on the right no mask is needed, which lets SDPA take its fastest kernel.
        logits = model(padded.tokens[:, :-1], logits_to_keep=reply, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), labels)

    def packed_loss():
        logits = model(**packed.model_inputs(), logits_to_keep=trained - 1).logits
        return F.cross_entropy(logits[0].float(), batch.tokens.ids[trained])

    with torch.no_grad():
        expected = sft_loss(score(model, batch), batch).loss.item()

    def ours():
        model.zero_grad()
        backward(model, batch, sft_loss, len(batch.tokens.ids))

    def theirs(attention, loss_of):
        model.zero_grad()
        model.set_attn_implementation(attention)
        try:
            (loss := loss_of()).backward()
        finally:
            model.set_attn_implementation("sdpa")
        assert abs(loss.item() - expected) < 0.02, f"its loss is {loss.item()}, and ours {expected}"

    peers = {"padded, sdpa": functools.partial(theirs, "sdpa", padded_loss)}
    # Without the fast kernels, a recurrent layer runs on from one packed row into the next.
    can_pack = MODELS[name] is not QWEN3_5 or all(map(find_spec, ["fla", "causal_conv1d"]))
    for attention in attentions(device) if can_pack else ():
        peers[f"packed, {attention}"] = functools.partial(theirs, attention, packed_loss)
    return compare(f"{name}, {shape}", ours, peers, device)


def attentions(device):
    installed = {
        "sdpa": True,
        "flex_attention": device == "cuda",
        "flash_attention_2": transformers.utils.is_flash_attn_2_available(),
        "flash_attention_3": transformers.utils.is_flash_attn_3_available(),
    }
    return [name for name, there in installed.items() if there]


def generation(name, prompt, reply, device):
    """4 prompts x 8 samples at temperature 1, with no stop token, from an empty cache."""
    model, (prompt, reply) = model_of(name, device), sized(device, prompt, reply)
    prompts, sampling = torch.randint(3, 512, (4, prompt)), Sampling(max_new_tokens=reply, stop_ids=())
    policy = TransformersPolicy(model, SimpleNamespace(eos_token_id=None), sampling)

    async def ours():
        await policy.update_weights(model, policy.version + 1)
        requests = [Request(ids, seed) for seed, ids in enumerate(8 * prompts.tolist())]
        assert {len(one.ids) for one in await asyncio.gather(*map(policy.generate, requests))} == {reply}

    @torch.inference_mode()
    def theirs():
        options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "num_return_sequences": 8}
        ids = prompts.to(device)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=reply, **options)
        assert output.shape == (32, prompt + reply)

    case = f"{name}, 32 replies of {reply} to prompts of {prompt}"
    return compare(case, lambda: loop.run(ours()), {"generate": theirs}, device)


def grpo(name, device):
    from benchmarks.peers import grpo_shapes

    if device == "cpu":
        return [grpo_shapes.compare(dataclasses.replace(SHAPES[name], cut=30, longest=9))]
    shape = dataclasses.replace(SHAPES[name], cut=1, dtype=torch.bfloat16)
    return [grpo_shapes.compare(shape, 3, device=device, prompts=4)]


DENSE, *OTHERS = MODELS
TOPICS = {
    "training": (training, [*((DENSE, x) for x in BATCHES), *((x, "long replies") for x in OTHERS)]),
    "generation": (generation, [(DENSE, 1024, 64), (DENSE, 64, 256), *((x, 256, 64) for x in OTHERS)]),
    "grpo": (grpo, [("lora",)]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topic", choices=TOPICS)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--output", type=Path, help="gains a line of JSON for each figure")
    args = parser.parse_args()
    (measure, cases), failed = TOPICS[args.topic], False
    for case in cases:
        try:
            rows = measure(*case, args.device)
        except Exception:  # The machine's time is short, so the other cases still run.
            traceback.print_exc()
            failed = True
            continue
        print(report.table(rows))
        failed |= not any(row.ratio for row in rows)
        if args.output:
            with args.output.open("a") as file:
                file.writelines(json.dumps(vars(row) | {"ratio": row.ratio}) + "\n" for row in rows)
    sys.exit(failed)


if __name__ == "__main__":
    main()
