"""Reading users' files, and converting batches for other tools."""

import json

import pytest
import torch

from llm_data import Trajectories, read_chats
from llm_data.files import IndexedDataset, collate, from_arrow, to_arrow, write_indexed

ROWS, LENGTH, VOCAB = 128, 512, 50_000


@pytest.fixture(scope="module")
def batch():
    total = ROWS * LENGTH
    mask = torch.arange(total) % LENGTH >= LENGTH // 2
    return Trajectories.from_flat(
        torch.arange(total) % VOCAB, torch.arange(ROWS + 1) * LENGTH, mask, -1.0 * mask
    )


def test_read_chats(benchmark, tmp_path):
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}
    messages = [
        {"role": "user", "content": "What is one and two? " * 10},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "3", "tool_call_id": "c"},
        {"role": "assistant", "content": "It is three. " * 20},
    ]
    (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": messages, "id": 1}) + "\n") * 100)
    benchmark(list, read_chats(tmp_path / "chats.jsonl"))


def test_to_arrow(benchmark, batch):
    pytest.importorskip("pyarrow")
    benchmark(to_arrow, batch)


def test_from_arrow(benchmark, batch):
    pytest.importorskip("pyarrow")
    benchmark(from_arrow, to_arrow(batch))


def test_indexed_batch(benchmark, batch, tmp_path):
    write_indexed(batch, tmp_path / "rows", VOCAB)
    benchmark(IndexedDataset(tmp_path / "rows").trajectories, range(0, ROWS, 2))


def test_collate(benchmark, batch):
    benchmark(collate, batch)
