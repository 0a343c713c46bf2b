"""Both sides of each GRPO shape do the same work, on models far smaller than the benchmark's."""

from dataclasses import replace

import pytest

from benchmarks.peers import grpo_loops, grpo_workloads
from benchmarks.peers.grpo_step import time_steps

pytest.importorskip("trl")


@pytest.mark.slow
@pytest.mark.parametrize("name", grpo_workloads.SHAPES)
def test_trl_gets_the_same_tokens(name, monkeypatch):
    monkeypatch.setitem(grpo_workloads.SMOLVLM_TOWER, "hidden_size", 12)
    monkeypatch.setitem(grpo_workloads.SMOLVLM_TOWER, "intermediate_size", 12)
    shape = grpo_workloads.SHAPES[name]
    heads = {key: 2 for key in shape.config if key.endswith("_heads")}
    config = (
        shape.config | heads | {"hidden_size": 32, "intermediate_size": 16, "vocab_size": 512 * shape.cut}
    )
    shape = replace(shape, config=config, longest=15, turns=min(shape.turns, 3))

    def make():
        return grpo_workloads.workload(shape, prompts=2)

    ours, theirs = (time_steps(loop, 2, make).tokens for loop in (grpo_loops.ours, grpo_loops.trl))
    between_turns = (shape.turns - 1) * (grpo_workloads.RESULT_TOKENS + grpo_workloads.TEMPLATE_TOKENS + 1)
    assert ours == theirs == make().trained_tokens + 16 * (shape.prompt + between_turns)
