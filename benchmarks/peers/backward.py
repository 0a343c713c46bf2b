"""Backward

`backward` with `policy_loss`, in float32, on a Llama of 2 layers and width 128 with as many key heads as
query heads. Every row has an advantage, so none is left out. Memory is what the call adds to the peak of a
warm process, which is its activations and whatever it carries. It is given twice: as resident memory, and
with glibc made to return each freed tensor at once, which leaves out the heap's gaps.

A row in pieces runs forward twice, to save memory. The pass with checkpointed layers does the same work.
"""

import os
from unittest import mock

import torch

from benchmarks.peers.harness import Remote, Row, interleave, race
from benchmarks.peers.scoring import small_model, words
from llm_data import Trajectories, backward, policy_loss, score

LONG_ROW = 16_384


def run():
    torch.manual_seed(0)
    model, prompt = small_model(2048), words(4096)
    group = rollouts([prompt + words(256) for _ in range(16)], len(prompt))
    case = "16 replies of 256 to a prompt of 4,096, max_tokens=5120"
    yield race(case, in_pieces(model, group, 5120), {"the micro_batches loop": loop(model, group, 5120)})

    case = f"a row of {LONG_ROW:,} tokens, max_tokens=1024"
    with (
        Remote(long_row, 1024) as ours,
        Remote(long_row, None) as whole,
        Remote(long_row, None, True) as again,
    ):
        peers, memory = {"one pass": whole, "one pass, checkpointed": again}, added(ours)
        for name, peer in peers.items():
            yield Row(f"{case}: resident memory", "B", memory, name, added(peer))
        times = interleave({"ours": ours, **peers}, rounds=1)
        for name in peers:
            yield Row(case, "s", times["ours"], name, times[name])
    with (
        mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"),
        Remote(long_row, 1024) as ours,
        Remote(long_row, None) as whole,
    ):
        yield Row(f"{case}: live tensors", "B", added(ours), "one pass", added(whole))


def added(remote):
    before = remote.peak_bytes
    remote.time(1)
    return remote.peak_bytes - before


def rollouts(rows, prompt):
    batch = Trajectories.from_lists(rows, [[i >= prompt for i in range(len(row))] for row in rows])
    batch.tokens.log_probs = -7.6 * batch.tokens.mask  # an untrained model's, over 2,048 ids
    batch.rows.advantage = torch.linspace(0.5, 1, len(rows))
    return batch


def in_pieces(model, batch, max_tokens):
    def work():
        model.zero_grad()
        backward(model, batch, policy_loss, max_tokens=max_tokens)

    return work


def loop(model, batch, max_tokens):
    def work():
        model.zero_grad()
        for micro in batch.micro_batches(max_tokens):
            policy_loss(score(model, micro), micro).loss.backward()

    return work


def long_row(max_tokens, checkpointed=False):
    torch.manual_seed(0)
    model = small_model(2048)
    if checkpointed:
        model.gradient_checkpointing_enable()
    batch = rollouts([words(LONG_ROW)], 1)
    in_pieces(model, rollouts([words(24)], 1), 8)()  # loads the kernels
    return in_pieces(model, batch, max_tokens) if max_tokens else loop(model, batch, LONG_ROW)
