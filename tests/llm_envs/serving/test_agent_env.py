"""``AgentEnv`` wherever an environment goes, and agents that misbehave."""

import asyncio
import json
import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from llm_data import Finish
from llm_envs import AgentEnv, Collector, Limits, Sampling, check_env, evaluate
from llm_envs.serving import agents, env, processes
from llm_envs.serving.agents import Endpoint
from tests.llm_envs.serving.clients import TOOLS, Watched, play, post, say, trained, user

COMMAND = """
import json, os, sys, urllib.request
def say(text):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    key = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
"""


def command(code, *arguments):
    return [sys.executable, "-S", "-c", COMMAND + code, *arguments]


def two_turns(prompt, endpoint):
    reply = say(endpoint, prompt.messages)
    return say(endpoint, [*prompt.messages, reply, user("Sure?")])["content"]


def for_ever(prompt, endpoint):
    messages = prompt.messages
    while True:
        messages += [say(endpoint, messages), user("Go on")]


def length(messages, info):
    return len(messages)


def returned_its_last_reply(messages, info):
    return messages[-1]["content"] == info["agent_result"]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_collector_gives_scored_groups_and_resumes_to_the_same_rows(qwen):
    def collector(seed=0):
        game = pickle.loads(pickle.dumps(AgentEnv(list("abcdef"), two_turns, returned_its_last_reply)))
        return Collector(game, Watched(qwen), group_size=3, groups_per_batch=2, seed=seed)

    with collector() as first:
        batch = next(first)
        state, later = first.state_dict(), next(first)
    assert batch.rows.reward.tolist() == [1] * 6 and batch.rows.group_size.tolist() == [3] * 6
    assert len(batch.groups()) == 2 and len({tuple(ids) for ids in batch.to_lists()["ids"]}) == 6
    with collector() as resumed, collector(seed=1) as other:
        resumed.load_state_dict(state, {})
        assert next(resumed).to_lists()["ids"] == later.to_lists()["ids"]
        assert next(other).to_lists()["ids"] != batch.to_lists()["ids"]


def test_a_collectors_sampling_and_a_policys_columns_reach_the_rows(qwen):
    class Routed(Watched):
        async def generate(self, request):
            reply = await super().generate(request)
            reply.columns["tokens.extra.copy"] = torch.tensor(reply.ids)
            return reply

    def agent(prompt, endpoint):
        first = say(endpoint, prompt.messages)
        say(endpoint, [user("Aside")], stop="zzz")
        say(endpoint, [*prompt.messages, first, user("Go")])

    batch = evaluate(AgentEnv(["a"], agent), Routed(qwen), sampling=Sampling(temperature=0.5), group_size=2)
    assert batch.rows.temperature.tolist() == [0.5] * 4
    assert batch.tokens.extra["copy"].equal(batch.tokens.ids.where(batch.tokens.mask, -1))


@pytest.mark.parametrize(
    ("limits", "finish", "tokens"),
    [
        (Limits(turns=3), Finish.TURNS, 18),
        (Limits(tokens=8), Finish.LENGTH, 8),
        (Limits(context=70), Finish.CONTEXT, None),
    ],
)
def test_a_limit_ends_the_episode_which_is_still_scored(limits, finish, tokens, qwen):
    batch = play(for_ever, Watched(qwen), length, limits=limits)
    assert batch.rows.finish == finish and batch.rows.reward > 0
    assert batch.tokens.mask.sum() == tokens if tokens else len(batch.tokens) <= 70


def test_requests_side_by_side_keep_to_the_limits_together(qwen):
    def agent(prompt, endpoint):
        with ThreadPoolExecutor(6) as pool:
            return sorted(pool.map(lambda n: post(endpoint, {"messages": [user(f"{n}")]})[0], range(6)))

    for limits in (Limits(turns=2), Limits(tokens=12)):
        batch = play(agent, Watched(qwen, delay=0.002), limits=limits)
        assert batch.info[0]["agent_result"] == [200] * 2 + [400] * 4 and batch.tokens.mask.sum() == 12


def test_an_agent_that_ignores_the_limit_is_ended(qwen, monkeypatch):
    def agent(prompt, endpoint):
        while post(endpoint, {"messages": prompt.messages})[0] != 401:
            time.sleep(0.01)

    monkeypatch.setattr(env, "_WRAP_UP_SECONDS", 0.1)
    assert play(agent, Watched(qwen), limits=Limits(turns=1)).rows.finish == Finish.TURNS


@pytest.mark.parametrize("how", [{"limits": Limits(seconds=1)}, {"idle_seconds": 1}], ids=["seconds", "idle"])
def test_an_agent_that_crashes_hangs_or_never_calls_spoils_only_its_own_episode(how, qwen):
    released, cleaned = threading.Event(), []

    async def agent(prompt, endpoint):
        kind = prompt.messages[0]["content"]
        if kind not in ("silent", "early crash"):
            say(endpoint, prompt.messages)  # a sync call in an async agent, which must not deadlock
        if "crash" in kind:
            raise KeyError("lost")
        if kind == "exit":
            sys.exit(3)
        if kind == "hang":
            try:
                await asyncio.sleep(60)
            finally:
                cleaned.append(kind)
        if kind == "sync hang":
            await asyncio.to_thread(released.wait)

    kinds = ["good", "crash", "early crash", "exit", "silent", "hang", "sync hang"]
    game, policy = AgentEnv(kinds, agent, length, **how), Watched(qwen)
    batch = evaluate(game, policy)
    released.set()
    assert batch.rows.finish.tolist() == [Finish.STOP, *[Finish.ERROR] * 4, Finish.TIME, Finish.TIME]
    assert batch.rows.reward.nan_to_num(-1).tolist() == [2, -1, -1, -1, -1, 2, 2]
    errors = [info["errors"]["episode"] for info in batch.info.tolist()[1:5]]
    assert all(
        word in error for word, error in zip(["lost", "lost", "SystemExit", "its URL"], errors, strict=True)
    )
    assert trained(batch) == sorted(policy.sampled) and game.failures["episode"] == 4 and cleaned == ["hang"]


def test_an_agent_that_blocks_the_agents_loop_does_not_stop_later_episodes(qwen, monkeypatch):
    async def agent(prompt, endpoint):
        say(endpoint, prompt.messages)
        released.wait()

    released = threading.Event()
    monkeypatch.setattr(agents, "_CLEANUP_SECONDS", 0.1)
    try:
        assert play(agent, Watched(qwen), idle_seconds=0.3).rows.finish == Finish.TIME
        assert play(two_turns, Watched(qwen), idle_seconds=5).rows.finish == Finish.STOP
    finally:
        released.set()


def test_a_fault_of_the_policy_is_raised(qwen):
    with pytest.raises(ZeroDivisionError):
        evaluate(AgentEnv(["a"], two_turns), Watched(qwen, lambda _: 1 / 0))


def test_each_episode_has_a_key_of_its_own_that_dies_with_it_and_nothing_is_kept(qwen):
    def agent(prompt, endpoint):
        endpoints.append(endpoint)
        assert post(Endpoint(endpoint.anthropic_base_url, "m"), {"messages": prompt.messages})[0] == 401
        return two_turns(prompt, endpoint)

    endpoints = []
    batch = evaluate(AgentEnv(["a"], agent, length), Watched(qwen), group_size=3)
    assert batch.rows.reward.tolist() == [4] * 3 and len({endpoint.api_key for endpoint in endpoints}) == 3
    assert endpoints[0].base_url.startswith("http://127.0.0.1:")
    status, answer = post(endpoints[0], {"messages": [user("Hi")]})
    assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
    assert post(endpoints[0], {}, "/messages")[1]["error"]["type"] == "authentication_error"
    assert not any(server.accounts or server._under_way for server, _ in env._servers.values())


def test_a_key_in_the_shared_environment_is_refused_unless_agents_take_turns(qwen, monkeypatch):
    def agent(prompt, endpoint):
        os.environ["OPENAI_API_KEY"] = endpoint.api_key
        time.sleep(0.05)
        say(
            SimpleNamespace(base_url=endpoint.base_url, api_key=os.environ["OPENAI_API_KEY"]), prompt.messages
        )

    monkeypatch.setenv("OPENAI_API_KEY", "")
    with pytest.raises(RuntimeError, match=r"put its key in os\.environ"):
        evaluate(AgentEnv(["a"], agent), Watched(qwen), group_size=2)
    batch = evaluate(AgentEnv(["a"], agent, length, max_agents=1), Watched(qwen), group_size=2)
    assert batch.rows.reward.tolist() == [2, 2]


def test_no_more_agents_run_at_once_than_allowed(qwen):
    def agent(prompt, endpoint):
        running.append(endpoint)
        say(endpoint, prompt.messages)
        count = len(running)
        running.remove(endpoint)
        return count

    running = []
    batch = evaluate(AgentEnv(["a"], agent, max_agents=2), Watched(qwen, delay=0.01), group_size=6)
    assert max(info["agent_result"] for info in batch.info.tolist()) == 2


def test_a_command_gets_its_prompt_as_text_and_no_secret(qwen, monkeypatch):
    secrets = [
        "OPENAI_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "GEMINI_API_KEY",
        "HF_TOKEN",
        "AWS_SECRET_ACCESS_KEY",
        "OPENAI_API_KEY2",
        "HFTOKEN",
        "PGPASSWORD",
        "MYSQL_PWD",
        "GIT_CONFIG_COUNT",
        "GIT_CONFIG_KEY_0",
        "GIT_CONFIG_VALUE_0",
    ]
    for name in secrets:
        monkeypatch.setenv(name, "not-for-agents")
    monkeypatch.setenv("ODD_NAME", "sk-not-for-agents")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:not-for-agents@db:5432/runs")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    code = "say('Hi'); print(json.dumps([sys.argv[1:], sys.stdin.read(), dict(os.environ)]))"
    text = "$(touch x); {info.id} \"é'"
    prompts, given = [{"prompt": text, "id": 7}], {"MY_TOKEN": "given"}
    for arguments, expected in (
        (["--task={prompt}", "{info.id}", "echo {prompt};"], [[f"--task={text}", "7", "echo {prompt};"], ""]),
        ([], [[], text]),
    ):
        batch = evaluate(AgentEnv(prompts, command(code, *arguments), environ=given), Watched(qwen))
        *seen, environ = json.loads(batch.info[0]["agent_result"])
        assert seen == expected and "not-for-agents" not in str(environ)
        assert (environ["MY_TOKEN"], environ["TOKENIZERS_PARALLELISM"]) == ("given", "false")


CHILDREN = """
import signal, subprocess, time
sleep = [sys.executable, "-S", "-c", "import time; time.sleep(60)"]
children = [subprocess.Popen(sleep, env={}), subprocess.Popen(sleep, start_new_session=True)]
with open(sys.argv[1], "w") as file:
    json.dump([os.getpid(), *(child.pid for child in children)], file)
say("Hi")
"""


@pytest.mark.parametrize(
    ("ending", "finish"),
    [
        ("", Finish.STOP),
        ("sys.exit('out of luck')", Finish.ERROR),
        ("signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(60)", Finish.TIME),
    ],
)
def test_a_commands_processes_end_with_its_episode(ending, finish, qwen, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_EXIT_SECONDS", 0.2)
    game = AgentEnv(["a"], command(CHILDREN + ending, tmp_path / "pids"), idle_seconds=1.5)
    batch = evaluate(game, Watched(qwen))
    assert batch.rows.finish == finish and batch.tokens.mask.any()
    assert all(map(has_ended, json.loads((tmp_path / "pids").read_text())))
    if finish == Finish.ERROR:
        assert "exited with 1: out of luck" in batch.info[0]["errors"]["episode"]


def test_closing_a_collector_ends_what_a_function_started_with_the_endpoints_variables(qwen):
    def agent(prompt, endpoint):
        if prompt.messages[0]["content"] == "slow":
            children.append(subprocess.Popen(command("import time; time.sleep(60)"), env=endpoint.environ))
            started.set()
            children[-1].wait()
        started.wait()
        say(endpoint, prompt.messages)

    children, started = [], threading.Event()
    options = {"group_size": 1, "groups_per_batch": 1, "max_lag": 1, "shuffle": False, "epochs": 1}
    with Collector(AgentEnv(["quick", "slow"], agent), Watched(qwen), **options) as collector:
        next(collector)
    assert has_ended(children[0].pid)


def test_mistakes_in_the_set_up_are_named(qwen):
    with pytest.raises(TypeError, match="never a shell line"):
        AgentEnv(["a"], "python agent.py")
    with pytest.raises(TypeError, match=r"function of \(prompt, endpoint\)"):
        AgentEnv(["a"], lambda prompt: None)
    with pytest.raises(ValueError, match=r"\{info.task\}"):
        AgentEnv(["a"], ["agent", "{info.task}"])
    for argument in ("Solve: {prompt}", "task={prompt}", "--log=runs/{seed}.txt"):
        with pytest.raises(ValueError, match="Make it a whole argument"):
            AgentEnv(["a"], ["agent", argument])
    with pytest.raises(ValueError, match="agent_result"):
        AgentEnv([{"prompt": "a", "agent_result": 1}], two_turns)
    with pytest.raises(FileNotFoundError, match="no-such-agent"):
        evaluate(AgentEnv(["a"], ["no-such-agent"]), Watched(qwen))


def test_check_env_runs_the_agent_with_or_without_a_tokenizer(qwen, tokenizer):
    def with_tool(prompt, endpoint):
        messages = prompt.messages
        while calls := (reply := say(endpoint, messages, tools=TOOLS)).get("tool_calls"):
            called.append(calls[0]["function"]["name"])
            messages += [reply, {"role": "tool", "tool_call_id": calls[0]["id"], "content": "3"}]
        return reply["content"]

    called, game = [], AgentEnv(["a"], with_tool, lambda messages, info: info["agent_result"] == "3")
    assert (
        check_env(game, replies=["3"]) == check_env(game, qwen, replies=["3"]) == [] and called == ["add"] * 2
    )
    assert "never shows the model its tools" in check_env(game, tokenizer)[0]
    fragile = AgentEnv(["a"], lambda prompt, endpoint: int(two_turns(prompt, endpoint)), length)
    assert "the agent failed (ValueError" in check_env(fragile)[0]
    assert "without a reply" in check_env(AgentEnv(["a"], lambda prompt, endpoint: None, length))[0]
