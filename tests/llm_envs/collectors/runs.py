"""A small environment, and a whole training run that can be killed and started again."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

from llm_data import group_advantages, policy_loss, score
from llm_envs import ChatEnv, Collector, Sampling, TransformersPolicy, latest_checkpoint
from llm_replay import GroupSampler, LazyTensorStorage, ReplayBuffer
from tests.conftest import MODEL
from tests.llm_envs.policies.tiny import tiny_model

STEPS = 5


def numbered_env(count, **options):
    return ChatEnv([{"messages": f"Question {n}", "n": n} for n in range(count)], **options)


def prompts_of(batch):
    """The prompt of each group, in order."""
    return list(
        dict(
            zip(batch.rows.group_id.tolist(), (info["n"] for info in batch.info.tolist()), strict=True)
        ).values()
    )


def replies_of(batch):
    return [tuple(row.tokens.ids[row.tokens.mask].tolist()) for row in batch]


def train(path, tokenizer, reached=lambda step, place: None):
    """GRPO from the last checkpoint under ``path``. Each step's batch is written to a file of its own."""
    model = tiny_model(vocab_size=len(tokenizer), hidden_size=16, tie_word_embeddings=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    buffer = ReplayBuffer(LazyTensorStorage(64), GroupSampler(max_lag=1, max_uses=1), seed=0)
    env = numbered_env(7, reward=lambda messages, info: len(messages[-1]["content"]))
    policy = TransformersPolicy(model, tokenizer, Sampling(max_new_tokens=3))
    with Collector(env, policy, group_size=3, groups_per_batch=2, seed=5) as collector:
        if folder := latest_checkpoint(path):
            model.load_state_dict(torch.load(folder / "model.pt"))
            optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
            collector.resume(folder, model, buffer)
        while (step := collector.version) < STEPS:
            buffer.extend(next(collector))
            batch = buffer.sample(2)
            Path(path, f"{step}.json").write_text(
                json.dumps([batch.to_lists(), batch.tokens.version.tolist()])
            )
            batch.rows.advantage = group_advantages(batch)
            policy_loss(score(model, batch), batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            collector.update_weights(model)
            reached(step, "trained")
            with collector.checkpoint(path, buffer) as folder:
                torch.save(model.state_dict(), folder / "model.pt")
                reached(step, "saving")
                torch.save(optimizer.state_dict(), folder / "optimizer.pt")
            reached(step, "saved")


if __name__ == "__main__":

    def die(step, place):
        if f"{step}:{place}" == sys.argv[2]:
            os.kill(os.getpid(), signal.SIGKILL)

    train(sys.argv[1], AutoTokenizer.from_pretrained(MODEL), die)
