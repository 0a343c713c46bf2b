"""The quickstart's own training loop, with a vLLM policy in place of its usual one."""

import copy
import sys

import pytest

from docs.tutorials import quickstart
from llm_envs import ChatEnv, Sampling, VLLMServerPolicy, evaluate
from llm_replay import ReplayBuffer
from tests.vllm.engines import Server, in_new_process
from tests.vllm.training import largest_gap


def check_steps(model, policy, env, path):
    """vLLM agrees with ``score`` before the steps and after them, and the steps are large enough to tell."""
    untrained, probe = copy.deepcopy(model), ChatEnv(["Name a fruit.", "Say hello."], lambda *_: 0.0)
    before = largest_gap(model, evaluate(probe, policy, group_size=2))
    quickstart.train(model, policy, env, path, steps=2, seed=0)
    batch = evaluate(probe, policy, group_size=2)
    after, stale = largest_gap(model, batch), largest_gap(untrained, batch)
    print(f"largest gap: {before:.1e} before, {after:.1e} after, {stale:.1e} to the untrained model")
    assert max(before, after) < 1e-4
    assert stale > 1e-3
    with ReplayBuffer.open(path, readonly=True) as buffer:
        assert buffer.summary()["version"].tolist() == [0] * 32 + [1] * 32


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_steps_with_each_policy(make_policy, model, temperature, tmp_path):
    # The tiny model never gets the task right, so reward something that varies.
    env = ChatEnv(quickstart.word_prompts(slice(2)), lambda messages, _: len(messages[-1]["content"]))
    check_steps(
        model, make_policy(Sampling(max_new_tokens=4, temperature=temperature)), env, tmp_path / "run"
    )


def run_script(*arguments):
    sys.argv = ["quickstart.py", *arguments]
    quickstart.main()


def test_the_script_starts_an_engine_of_its_own(model, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    in_new_process(run_script, "--model", str(model_folder), "--vllm", "local", "--steps", "2")
    (run,) = (tmp_path / "runs").iterdir()
    with ReplayBuffer.open(run, readonly=True) as buffer:
        assert buffer.summary()["version"].tolist() == [0] * 32 + [1] * 32
        assert largest_gap(model, buffer[:32]) < 1e-4


@pytest.mark.slow
def test_steps_with_the_pretrained_model(smollm, tokenizer, tmp_path):
    env, _, max_new_tokens = quickstart.load_task(None)
    with Server(smollm.name_or_path, enable_lora=False) as server:
        policy = VLLMServerPolicy(
            server.url, tokenizer, Sampling(max_new_tokens=max_new_tokens, temperature=0.7)
        )
        check_steps(copy.deepcopy(smollm), policy, env, tmp_path / "run")
