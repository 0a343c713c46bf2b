"""Environment steps under a scripted policy: 4 episodes of 3 replies, one after another or all at once."""

import asyncio

import pytest

from llm_envs import ChatEnv, Env, Limits, Step
from llm_envs.environments.rollout import play_group
from tests.llm_data.chat.dialogues import CHATML, encode, make_tokenizer
from tests.llm_envs.scripted import ScriptedPolicy

EPISODES, TURNS = 4, 3
TEMPLATE = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML.replace("<|im_end|>", "<EOS>")
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'


# Users' functions are async here, since a hand-over to a thread would time the scheduler.
class Nagging:
    async def reset(self, prompt):
        return "Guess the word."

    async def step(self, reply):
        return Step("No. Try again.", reward=0.0)


async def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def was_told_the_sum(messages, info):
    return float(messages[-2]["content"] == "3")


@pytest.mark.parametrize("schedule", ["serial", "parallel"])
@pytest.mark.parametrize("kind", ["simple", "tools"])
def test_steps(benchmark, kind, schedule):
    env, reply, reward = {
        "simple": (Env(["Hi"], Nagging, limits=Limits(turns=TURNS)), "Is it apple?", 0),
        "tools": (ChatEnv(["Add."], was_told_the_sum, tools=[add], limits=Limits(turns=TURNS)), CALL, 1),
    }[kind]
    tokenizer = make_tokenizer(TEMPLATE)
    ids = encode(tokenizer, reply)
    policy = ScriptedPolicy(tokenizer, lambda request: ids)
    groups = [[seed] for seed in range(EPISODES)] if schedule == "serial" else [range(EPISODES)]

    async def play():
        policy.requests.clear()
        return [await play_group(env, policy, 0, seeds) for seeds in groups]

    with asyncio.Runner() as runner:
        batches = benchmark(lambda: runner.run(play()))
    assert len(policy.requests) == EPISODES * TURNS
    assert [value for batch in batches for value in batch.rows.reward.tolist()] == [reward] * EPISODES
