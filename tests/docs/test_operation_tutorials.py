"""The tutorials on running and checking a training job. The one on vLLM and Ray is in tests/vllm."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from llm_replay import ReplayBuffer


def test_a_killed_run_resumes_to_the_same_rows_and_weights(tutorial, tiny_folder):
    run = tutorial("resume", "--model", tiny_folder, "--steps", 4)
    assert "resumed after step 2: the store went back from 32 rows to 16" in run.printed
    with ReplayBuffer.open(run.broken / "store") as one, ReplayBuffer.open(run.unbroken / "store") as other:
        assert one.summary()["version"].tolist() == sorted(8 * [0, 1, 2, 3])
        assert one[:].to_lists()["ids"] == other[:].to_lists()["ids"]
    untrained = list(AutoModelForCausalLM.from_pretrained(tiny_folder).parameters())[-len(run.resumed) :]
    for resumed, expected, start in zip(run.resumed, run.expected, untrained, strict=True):
        assert torch.equal(resumed, expected)
        assert not torch.equal(resumed, start)


def test_the_audit_names_each_fault_and_nothing_else(tutorial, tiny_folder):
    pytest.importorskip("torchrl")
    run = tutorial("audit", "--model", tiny_folder)
    reports = [run.as_recorded, run.mended, run.at_another_temperature, run.off_by_one]
    faults = [[finding.fault for finding in report.findings] for report in reports]
    assert faults == [["missing_log_probs"], [], ["wrong_temperature"], ["shifted_log_probs"]]
    seen = [[token for token in prompt if token != run.tokenizer.pad_token_id] for prompt in run.prompts]
    assert run.seen == seen[0] != run.prompts[0]
    firsts = [(row, len(prompt), len(prompt) + 1) for row, prompt in enumerate(seen)]
    assert list(run.as_recorded.findings[0].tokens) == firsts
    assert run.at_another_temperature.findings[0].details["temperature"] == pytest.approx(0.7, abs=0.01)
    assert "shifted_log_probs" in Path("runs/audit/shifted.html").read_text(encoding="utf-8")


def test_the_gate_passes_then_fails_then_accepts(tutorial):
    tutorial("gate")
    statuses = {
        path.stem: [result["status"] for result in json.loads(path.read_text())["benchmarks"]]
        for path in Path("runs/gate").glob("*.json")
    }
    assert statuses == {"same": ["unchanged"], "slower": ["slower"], "accepted": ["accepted"]}
