"""Bytes on disk

Every file of a store, over its tokens, with SmolLM2's tokenizer and a float32 log-prob for each policy token.
Each group is a write of its own. The agent runs are tau-bench's airline tasks, in Qwen2.5's template since
SmolLM2's drops tool calls; GSM8K has four model solutions a question. TorchRL can save only padded rows.
"""

import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from tensordict import TensorDict

from benchmarks.peers.harness import Row
from llm_data import Trajectories, tokenize_chats
from llm_data.record.fields import new_ids
from llm_replay import LazyMemmapStorage, ReplayBuffer


def agent_groups(data):
    groups = defaultdict(list)
    for run in json.loads((data / "agent/gpt-4o-airline.json").read_text(encoding="utf-8")):
        groups[run["task_id"]].append((run["traj"], run["reward"]))
    return groups.values(), {
        "chat_template": (data / "chat_templates/qwen2_5.jinja").read_text(encoding="utf-8")
    }


def gsm8k_groups(data):
    groups = []
    for line in (data / "gsm8k/example_model_solutions.jsonl").read_text(encoding="utf-8").splitlines():
        problem = json.loads(line)
        question = {"role": "user", "content": problem["question"]}
        answers = [answer for answer in problem.values() if isinstance(answer, dict)]
        groups.append(
            [([question, {"role": "assistant", "content": a["solution"]}], a["is_correct"]) for a in answers]
        )
    return groups, None


def as_rollouts(group, tokenizer, template_options):
    """The group with the fields that a collector would fill."""
    chats, rewards = zip(*group, strict=True)
    batch = tokenize_chats(chats, tokenizer, template_options=template_options)
    mask = batch.tokens.mask
    batch.tokens.log_probs = torch.where(mask, -torch.rand(len(mask)), 0.0)
    batch.tokens.version = torch.where(mask, 7, -1)
    batch.rows.prompt_id, batch.rows.group_id = new_ids(2)
    batch.rows.group_size, batch.rows.temperature = len(batch), 1.0
    batch.rows.reward = torch.tensor(rewards, dtype=torch.float32)
    return batch


def folder_size(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def our_size(batches):
    with tempfile.TemporaryDirectory() as folder:
        with ReplayBuffer(LazyMemmapStorage(100_000, path=folder)) as buffer:
            for batch in batches:
                buffer.extend(batch)
        return folder_size(folder)


def torchrl_size(batch):
    from torchrl import data

    table = {name: batch.pad(getattr(batch.tokens, name)) for name in ("ids", "mask", "log_probs")}
    with tempfile.TemporaryDirectory() as folder:
        buffer = data.ReplayBuffer(storage=data.LazyMemmapStorage(len(batch), scratch_dir=folder))
        buffer.extend(TensorDict({**table, "length": batch.lengths}, [len(batch)]))
        return folder_size(folder)


def run():
    from transformers import AutoTokenizer

    data = os.environ.get("LLM_DATA_TEST_DATA")
    if not data:
        print("Bytes on disk: skipped, since LLM_DATA_TEST_DATA is not set")
        return
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for case, read in (("agent runs", agent_groups), ("GSM8K solutions", gsm8k_groups)):
        groups, options = read(Path(data))
        batches = [as_rollouts(group, tokenizer, options) for group in groups]
        whole = Trajectories.cat(batches)
        tokens = len(whole.tokens.ids)
        note = f"{tokens:,} tokens, {whole.tokens.mask.float().mean():.0%} the policy's"
        yield Row(
            case,
            "bytes a token",
            our_size(batches) / tokens,
            "TorchRL padded",
            torchrl_size(whole) / tokens,
            note=note,
        )
