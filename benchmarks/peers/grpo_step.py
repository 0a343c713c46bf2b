"""One whole GRPO step.

SmolLM2-135M-Instruct in float32, on every core: sample 2 prompts x 8 replies x 32 tokens, reward them, take
the clipped loss and its gradient, clip that, and step fused AdamW. No side uses gradient checkpointing or a
reference model, and no reply stops early. The bare loop is plain torch and transformers that computes each
prompt once and records nothing. The prompts are GSM8K's first two where ``LLM_DATA_TEST_DATA`` holds
``gsm8k/train.jsonl``.

Two of these would not fit in a small machine, so each runs alone in a new process: one step to warm up, then
two that are timed (one for TorchRL and the bare loop). TRL runs straight after ours.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch

from benchmarks.peers import grpo_loops
from benchmarks.peers.harness import Row, peak_bytes

PEERS = [
    ("TRL GRPOTrainer", grpo_loops.trl, 3),
    ("bare loop", grpo_loops.bare, 2),
    ("TorchRL", grpo_loops.torchrl, 2),
]


class Steps(NamedTuple):
    seconds: float
    """A step, from the end of the first to the end of the last."""
    peak: int
    tokens: int | None
    """In the last step's rows."""


def smollm():
    return grpo_loops.Workload(*grpo_loops.load())


def time_steps(loop, steps, make):
    work, ends = make(), []
    gpu = work.model.device.type == "cuda"

    def done(tokens):
        if gpu:
            torch.cuda.synchronize()
        ends.append((time.perf_counter(), tokens))

    loop(work, steps, done)
    peak = torch.cuda.max_memory_allocated() if gpu else peak_bytes()
    return Steps((ends[-1][0] - ends[0][0]) / (len(ends) - 1), peak, ends[-1][1])


def measure(loop, steps, make=smollm):
    """Run the loop on the workload that ``make`` gives, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(time_steps, loop, steps, make).result()


def run():
    step = f"step, {'GSM8K' if grpo_loops.GSM8K.exists() else 'stand-in'} prompts"
    our_seconds, our_peak, _ = measure(grpo_loops.ours, 3)
    failures = []
    for peer, loop, steps in PEERS:
        try:
            seconds, peak, _ = measure(loop, steps)
        except Exception as error:  # Even a peer that runs out of memory must not cost the others' figures.
            failures.append(error)
            yield Row(step, "s", our_seconds, peer, note=f"the peer failed with {type(error).__name__}")
        else:
            yield Row(step, "s", our_seconds, peer, seconds)
            yield Row("peak memory", "B", our_peak, peer, peak, note=f"{our_peak / peak:.0%} of theirs")
    if failures:
        raise ExceptionGroup("These peers failed", failures)
