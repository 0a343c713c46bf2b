"""Scoring

`score` and backward, in float32. The group is 8 replies of 16 to 64 tokens to one prompt of 192, on
SmolLM2-135M. The padded batch is the model's own forward with logits for the replies only. The small model is
a Llama of 2 layers and width 128. The small hybrids have that width and 4 layers, of which 3 are recurrent,
and both sides run transformers' reference kernels. We skip part of the last layer on a prompt, which saves
far more in these shallow models than in a deep one. So the case with nothing shared is also given with every
token scored, where there is nothing to skip. The agent runs are the first two in `LLM_DATA_TEST_DATA`, with a
vocabulary of the words that they use, and are left out without it.

The head is 4,096 tokens x 151,936 words at width 64, and its memory is what it adds to the peak of a process.
It takes four matrix products to full logits' three, so on a wide head it would save memory but not time.
torch's `linear_cross_entropy` gives a log-prob for each token, as ours does, in chunks of 128 tokens. The
group and each head are timed by one call.
"""

import json
import os
from pathlib import Path
from timeit import timeit

import numpy as np
import torch

from benchmarks.peers.harness import Remote, Row, interleave, race
from llm_data import Trajectories, score, tokenize_chats
from llm_data.kernels.trie import build_trie
from llm_data.models.logits import LogitTransform
from llm_data.scoring.head import Choices, linear_head

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD_TOKENS, HEAD_WORDS, HEAD_WIDTH = 4096, 151_936, 64
HYBRIDS = {
    "Qwen3.5": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
    },
    "LFM2": {"model_type": "lfm2", "layer_types": ["conv"] * 3 + ["full_attention"]},
}


def run():
    torch.manual_seed(0)
    yield trie_row()
    yield group_row()
    for shape, (rows, prompt) in unshared_shapes().items():
        ours, plain = ours_and_padded(small_model(2048), rows, prompt)
        yield race(f"{shape}, small model", ours, {"padded batch": plain})
    yield from hybrid_rows()
    if "LLM_DATA_TEST_DATA" in os.environ:
        yield agent_row(Path(os.environ["LLM_DATA_TEST_DATA"]))
    yield from head_rows()


def words(count):
    return torch.randint(2048, (count,)).tolist()


def small_model(vocabulary):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, max_position_embeddings=32_768, **sizes))


def small_hybrid(name):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 2048, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
    config = AutoConfig.for_model(**HYBRIDS[name], **sizes, num_attention_heads=4, num_key_value_heads=2)
    return AutoModelForCausalLM.from_config(config)


def unshared_shapes():
    """Each shape's rows, and the length of their prompts."""
    rows = [words(256) for _ in range(8)]
    return {"8 x 256, nothing shared or padded": (rows, 128), "8 x 256, every token scored": (rows, 1)}


def hybrid_shapes():
    long, short = words(768), words(64)
    return {
        "8 replies of 64 to a prompt of 768": ([long + words(64) for _ in range(8)], 768),
        "8 replies of 768 to a prompt of 64": ([short + words(768) for _ in range(8)], 64),
        **unshared_shapes(),
    }


def hybrid_rows():
    for name in HYBRIDS:
        model = small_hybrid(name)
        for shape, (rows, prompt) in hybrid_shapes().items():
            ours, plain = ours_and_padded(model, rows, prompt)
            yield race(f"{shape}, small {name}", ours, {"padded batch": plain}, rounds=5)


def scored(model, batch):
    def work():
        model.zero_grad()
        score(model, batch).log_probs.sum().backward()

    return work


def ours_and_padded(model, rows, prompt):
    batch = Trajectories.from_lists(rows, [[i >= prompt for i in range(len(row))] for row in rows])
    padded = batch.to_padded(0)
    replies, mask = padded.tokens[:, prompt:], padded.attention_mask[:, prompt:]

    def plain():
        model.zero_grad()
        # With padding on the right no mask is needed, which lets attention take its fastest kernel.
        logits = model(padded.tokens[:, :-1], logits_to_keep=replies.shape[1], use_cache=False).logits
        (logits.log_softmax(-1).gather(2, replies[..., None])[..., 0] * mask).sum().backward()

    return scored(model, batch), plain


def group_row():
    from transformers import AutoModelForCausalLM

    model, prompt = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), words(192)
    rows = [prompt + words(length) for length in torch.linspace(16, 64, 8).int().tolist()]
    for warm_up in ours_and_padded(model, [prompt[:8]], 4):
        warm_up()
    ours, plain = (timeit(work, number=1) for work in ours_and_padded(model, rows, 192))
    return Row("a group of 8 on one prompt", "s", ours, "padded batch", plain, note="one call each")


def trie_row():
    """128 groups of 8 rows, each 768 shared tokens and 256 of its own."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(50_000, size=(128, 768)).repeat(8, 0)
    ids = rng.permutation(np.hstack([prompts, rng.integers(50_000, size=(1024, 256))])).ravel()
    offsets = np.arange(1025) * 1024
    return race(
        "trie of 1 million tokens, with every slot", lambda: build_trie(ids, offsets).slots(), {}, seconds=0.5
    )


def agent_row(data):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    runs = json.loads((data / "agent/gpt-4o-airline.json").read_bytes())[:2]
    template = {"chat_template": (data / "chat_templates/qwen2_5.jinja").read_text()}
    episodes = tokenize_chats([run["traj"] for run in runs], tokenizer, template_options=template)
    used, episodes.tokens.ids = episodes.tokens.ids.unique(return_inverse=True)
    turns, model = one_row_per_turn(episodes), small_model(len(used))
    times = interleave({"turns": scored(model, turns), "episodes": scored(model, episodes)})
    note = f"{len(turns.tokens.ids) / len(episodes.tokens.ids):.1f}x the tokens"
    limit = {"limit_name": "one row per episode", "limit": times["episodes"]}
    return Row("agent runs as one row per turn, small model", "s", times["turns"], note=note, **limit)


def one_row_per_turn(episodes):
    ids, masks, lists = [], [], episodes.to_lists()
    for row, mask in zip(lists["ids"], lists["mask"], strict=True):
        for start, stop in np.flatnonzero(np.diff([False, *mask, False])).reshape(-1, 2).tolist():
            ids.append(row[:stop])
            masks.append([False] * start + [True] * (stop - start))
    return Trajectories.from_lists(ids, masks)


def head_rows():
    seconds, added = {}, {}
    for make in (our_head, torch_head, full_logits):
        with Remote(make) as remote:
            before = remote.peak_bytes
            seconds[make] = remote.time(1)
            added[make] = remote.peak_bytes - before
    for make, peer in ((full_logits, "full logits"), (torch_head, "torch's linear_cross_entropy")):
        yield Row("the head", "s", seconds[our_head], peer, seconds[make])
        yield Row("the head's peak memory", "B", added[our_head], peer, added[make])


def head_inputs():
    hidden = torch.randn(HEAD_TOKENS, HEAD_WIDTH, requires_grad=True)
    weight = torch.empty(HEAD_WORDS, HEAD_WIDTH).normal_(std=0.02).requires_grad_()
    return hidden, weight, torch.randint(HEAD_WORDS, (HEAD_TOKENS,))


def our_head():
    hidden, weight, ids = head_inputs()
    choices = Choices(ids, torch.ones(HEAD_TOKENS), entropy=False)
    return lambda: torch.autograd.grad(
        linear_head(hidden, weight, None, choices, LogitTransform())[:, 0].sum(), (hidden, weight)
    )


def full_logits():
    hidden, weight, ids = head_inputs()
    cross_entropy = torch.nn.functional.cross_entropy
    return lambda: torch.autograd.grad(
        cross_entropy(hidden @ weight.T, ids, reduction="sum"), (hidden, weight)
    )


def torch_head():
    hidden, weight, ids = head_inputs()
    # At this shape torch's default chunk is one token, which reads the whole weight for each.
    options = {"reduction": "none", "options": torch.nn.LinearCrossEntropyOptions(batch_chunk_size=128)}
    chunked = torch.nn.functional.linear_cross_entropy
    return lambda: torch.autograd.grad(chunked(hidden, weight, ids, **options).sum(), (hidden, weight))
