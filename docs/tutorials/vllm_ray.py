"""Sample with vLLM on a Ray cluster.

Ray workers each hold a vLLM engine and sample while this process trains. Their rollouts go through a buffer
in an actor, and their log-probs are checked against the trainer's after the last weight update.

It needs the `vllm` and `ray` extras, and joins a cluster that is already running. On one machine, run
`ray start --head`, then `python docs/tutorials/vllm_ray.py`, then `ray stop`.
"""

import argparse
import os

import ray
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm_data import backward, group_advantages, policy_loss, score
from llm_envs import ChatEnv, Sampling, VLLMPolicy
from llm_envs.cluster import RayCollector
from llm_replay import GroupSampler, LazyTensorStorage, ReplayBuffer
from llm_replay.cluster import RayBuffer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a full path")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--workers", type=int, default=2, help="each takes a GPU, if the cluster has any")
args = parser.parse_args()

if not ray.is_initialized():
    ray.init("auto")  # finds a running cluster, or the one that RAY_ADDRESS names, and never starts one
gpus_each = 1 if ray.cluster_resources().get("GPU") else 0

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
prompts = [f"Name a {thing}." for thing in ("colour", "fruit", "river", "tree", "bird", "city", "metal")]
env = ChatEnv(prompts, reward=lambda messages, info: -len(messages[-1]["content"]))

# ## What each actor builds
#
# An engine cannot be sent to a worker, so a [`RayCollector`](../cluster.md) takes functions, and each worker
# calls one. With `processed_logprobs`, vLLM reports log-probs at the temperature that it samples at. The
# first line of options is for a CPU; [vLLM](../vllm.md#on-a-cpu) says how to get that build.


def make_policy():
    # The engine then runs in the worker's own process, and takes weights from memory and not from a file.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    options = {} if gpus_each else {"enforce_eager": True, "enable_chunked_prefill": False}
    options |= {"max_model_len": 256, "gpu_memory_utilization": 0.3}  # The trainer may share this GPU.
    llm = LLM(args.model, dtype="float32", logprobs_mode="processed_logprobs", **options)
    return VLLMPolicy(llm, tokenizer, Sampling(max_new_tokens=12, temperature=0.7))


# The buffer is built in its actor in the same way. Any Ray task that is handed the `RayBuffer` draws from
# that one buffer, so several trainers could share it and still train on each group once.


def make_buffer():
    return ReplayBuffer(LazyTensorStorage(10_000), GroupSampler(max_lag=1, max_uses=1), seed=0)


# ## The check
#
# Each token carries the version of the weights that sampled it. For tokens of the trainer's own version,
# [`score`](../scoring.md) must give what vLLM recorded: to about 1e-4 in float32 on a CPU. A worker that had
# missed an update would show here.


@torch.no_grad()
def largest_gap(batch, version):
    current = batch.tokens.mask & (batch.tokens.version == version)
    return (score(model, batch).log_probs - batch.tokens.log_probs)[current].abs().max().item()


# ## The loop
#
# It is the loop of one machine. With `max_lag=1`, the workers sample the next batch while this process
# trains, so a batch may be one version behind, and the ratio in `policy_loss` corrects for that.
# `update_weights` returns once every worker has the new weights.

with (
    RayBuffer(make_buffer) as buffer,
    RayCollector(
        env,
        [make_policy] * args.workers,
        weights=model,
        actor_options={"num_gpus": gpus_each},
        group_size=4,
        groups_per_batch=args.workers,
        max_lag=1,
    ) as collector,
):
    for step in range(args.steps):
        buffer.extend(next(collector))
        batch = buffer.sample(args.workers)
        batch.rows.advantage = group_advantages(batch)
        backward(model, batch, policy_loss, max_tokens=2048)
        optimizer.step()
        optimizer.zero_grad()
        collector.update_weights(model)
        versions = batch.tokens.version[batch.tokens.mask].unique().tolist()
        print(f"step {step}: reward {batch.episode_rewards.mean():.1f}, sampled by versions {versions}")

    next(collector)  # This batch was begun before the last update.
    latest = next(collector)
    gap = largest_gap(latest, version=args.steps)
    rollouts, timings = buffer[:], collector.worker_timings()

print(f"After {args.steps} updates, vLLM's log-probs are within {gap:.1e} of the trainer's.")
for worker in range(args.workers):
    print(f"worker {worker} spent {timings[f'time/worker_{worker}/weight_sync/busy']:.1f} s loading weights")
