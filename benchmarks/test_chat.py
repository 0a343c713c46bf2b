"""Transcripts, finished chats, parsing and a group's rollout, on a small tokenizer."""

import asyncio

import pytest

from llm_data import Transcript, parse_reply, tokenize_chats
from llm_envs import ChatEnv, Limits
from llm_envs.environments.rollout import play_group
from tests.llm_data.chat.dialogues import CHATML, FORGETFUL, TOOLS, assistant, encode, make_tokenizer, user
from tests.llm_envs.scripted import ScriptedPolicy

QUESTION = "What is the weather in Paris? " * 8
REPLY = "<think>The user asks.</think>" + "It is sunny there. " * 8


@pytest.mark.parametrize(
    ("template", "append_only"),
    [(CHATML, False), (FORGETFUL, False), (FORGETFUL, True)],
    ids=["extends", "rewrites", "appends"],
)
def test_transcript_of_16_turns(benchmark, template, append_only):
    tokenizer = make_tokenizer(template)
    ids = encode(tokenizer, REPLY + "<|im_end|>")

    def episode():
        transcript = Transcript(tokenizer, [user(QUESTION)], append_only=append_only)
        for _ in range(16):
            assert transcript.prompt_ids
            transcript.add_reply(ids, [-1.0] * len(ids))
            transcript.add_messages([user(QUESTION)])
        return transcript.finish(1.0)

    benchmark(episode)


def test_tokenize_8_chats(benchmark):
    benchmark(tokenize_chats, [[user(QUESTION), assistant(REPLY)] * 3] * 8, make_tokenizer())


def test_parse_4_calls(benchmark):
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Paris", "days": 2}}</tool_call>'
    benchmark(parse_reply, REPLY + call * 4, TOOLS)


@pytest.mark.parametrize("turns", [1, 4])
def test_group_of_8(benchmark, turns):
    async def answer(messages, info):
        return QUESTION

    async def reward(messages, info):
        return 1.0

    env = ChatEnv([QUESTION], reward, user=answer, limits=Limits(turns=turns))
    policy = ScriptedPolicy(
        make_tokenizer(CHATML.replace("<|im_end|>", "<EOS>")), lambda request: [70, 71, 72]
    )

    def group():
        policy.requests.clear()
        return runner.run(play_group(env, policy, 0, range(8)))

    with asyncio.Runner() as runner:
        benchmark(group)
