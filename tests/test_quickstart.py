import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from llm_replay import ReplayBuffer
from tests.llm_data.scoring.models import tiny_model

SCRIPT = str(Path(__file__).parents[1] / "docs" / "tutorials" / "quickstart.py")


@pytest.fixture
def quickstart(tmp_path, monkeypatch, capsys):
    """Run the script, and give the two rewards on its last line, and all that it printed."""

    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [SCRIPT, *arguments])
        runpy.run_path(SCRIPT, run_name="__main__")
        out = capsys.readouterr().out
        return *map(
            float, re.fullmatch(r"held-out reward: (\S+) -> (\S+)", out.splitlines()[-1]).groups()
        ), out

    return run


def test_a_file_of_questions_trains_and_keeps_its_rollouts(quickstart, tokenizer, tmp_path):
    tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=512).save_pretrained(
        tmp_path / "tiny"
    )
    tokenizer.save_pretrained(tmp_path / "tiny")
    lines = [json.dumps({"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"}) for n in range(6)]
    (tmp_path / "sums.jsonl").write_text("\n".join(lines))
    *_, out = quickstart("--model", "tiny", "--data", "sums.jsonl", "--steps", "2", "--device", "cpu")
    for name in (
        "generate",
        "env",
        "reward",
        "buffer",
        "score",
        "backward",
        "optimizer",
        "weight sync",
        "unaccounted",
    ):
        assert re.search(rf"^{name} +\d", out, re.M)
    (run,) = (tmp_path / "runs").iterdir()
    with ReplayBuffer.open(run, readonly=True) as buffer:
        assert buffer.summary()["version"].tolist() == [0] * 32 + [1] * 32


def test_the_word_task_holds_words_out_and_rewards_the_word_alone():
    script = runpy.run_path(SCRIPT)
    seen, unseen = (
        {p.info[key] for p in env.prompts for key in p.info} for env in script["load_task"](None)[:2]
    )
    assert (len(seen), len(unseen), seen & unseen) == (32, 16, set())
    replies = {"Brazil.": 1, "a brazil": 1, "It is Brazil": 0.5, "Brazil or banana": 0, "banana": 0, "": 0}
    for reply, reward in replies.items():
        assert script["word_reward"]([{"content": reply}], {"right": "brazil", "wrong": "banana"}) == reward


@pytest.mark.slow
@pytest.mark.parametrize("seed", ["0", "1", "2"])
def test_the_real_model_learns(quickstart, seed):
    before, after, _ = quickstart("--seed", seed)
    assert before < 0.3 < 0.85 < after
