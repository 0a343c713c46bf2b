"""Collecting episodes

256 episodes of 4 turns, with a scripted policy that answers at once. After each turn a tool answers, at once
or after a random 0-200 ms; the ideal time is then the slowest episode's. Our side renders the chat template,
tokenises and builds the record. TorchRL's ``LLMCollector`` steps one batched ``ChatEnv`` that calls all the
tools of a turn at once. It runs in text mode, which is far faster than its message histories, and only joins
strings: no template, no tokens, no log-probs. Some rounds meet a full pass of Python's garbage collector,
which is slow with these libraries loaded. The figures are medians of 9 rounds.
"""

import asyncio
import contextlib
import operator
import time
from collections import Counter
from unittest import mock

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict
from transformers import AutoTokenizer

from benchmarks.peers.harness import Row, interleave
from llm_data.chat.codec import Codec
from llm_data.chat.template import Template
from llm_envs import Collector, Env, Step
from tests.conftest import MODEL
from tests.llm_envs.scripted import ScriptedPolicy

GROUPS, GROUP_SIZE, TURNS = 32, 8, 4
EPISODES = GROUPS * GROUP_SIZE
ROUNDS = 9
REPLY = "Let me look that up."


async def tool(seconds):
    await asyncio.sleep(seconds)
    return "Here is what was found."


def ours(tokenizer, delays):
    rows = []

    class Lookups:
        async def reset(self, prompt):
            self.delays = rows.pop()
            return prompt.messages

        async def step(self, reply):
            return Step(await tool(self.delays.pop(0)), done=not self.delays)

    reply = tokenizer.encode(REPLY)
    policy = ScriptedPolicy(tokenizer, lambda request: reply)
    env = Env([f"Question {n}" for n in range(GROUPS)], Lookups)
    collector = Collector(env, policy, group_size=GROUP_SIZE, groups_per_batch=GROUPS)

    def collect():
        rows[:] = delays.tolist()
        next(collector)
        assert len(policy.requests) == EPISODES * TURNS and not env.failures
        policy.requests.clear()

    return collect


def torchrl(delays):
    from torchrl.collectors.llm import LLMCollector
    from torchrl.envs.llm import ChatEnv
    from torchrl.modules.llm.policies.common import Text

    def prompts(texts):
        return TensorDict(
            text=Text(prompt=NonTensorStack(*texts), batch_size=[EPISODES]), batch_size=[EPISODES]
        )

    async def tools(turn):
        return await asyncio.gather(*map(tool, delays[:, turn].tolist()))

    class Lookups(ChatEnv):
        def _reset(self, data, **options):
            self.turn = -1
            return prompts(f"Question {n // GROUP_SIZE}" for n in range(EPISODES))

        def _step(self, data):
            self.turn += 1
            return prompts(map(operator.add, data["text"].full, asyncio.run(tools(self.turn))))

    def policy(data):
        data["text"].full = NonTensorStack(*(prompt + REPLY for prompt in data["text"].prompt))
        return data

    policy.in_keys, policy.out_keys = [("text", "prompt")], [("text", "full")]
    env = Lookups(batch_size=[EPISODES], input_mode="text")
    turns = EPISODES * TURNS
    batches = iter(LLMCollector(env, policy=policy, dialog_turns_per_batch=turns, reset_at_each_iter=True))

    def collect():
        assert next(batches).numel() == turns

    return collect


def share_outside_tokenising(collect):
    """The part of ``collect`` that is not the chat template or the tokenizer."""
    spent = Counter()

    def timed(function):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent["tokenising"] += time.perf_counter() - start
            return result

        return call

    with contextlib.ExitStack() as stack:
        for owner, name in [(Template, "render"), (Codec, "encode"), (Codec, "decode")]:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        shares = []
        for _ in range(ROUNDS):
            spent.clear()
            start = time.perf_counter()
            collect()
            shares.append(1 - spent["tokenising"] / (time.perf_counter() - start))
        return float(np.median(shares))


def run():
    torch.set_num_threads(1)
    tokenizer, peer = AutoTokenizer.from_pretrained(MODEL), "TorchRL LLMCollector"
    delays = np.random.default_rng(0).uniform(0, 0.2, (EPISODES, TURNS))
    times = interleave({"ours": ours(tokenizer, delays), peer: torchrl(delays)}, rounds=ROUNDS)
    ideal = float(delays.sum(1).max())
    yield Row("tools that take 0-200 ms", "s", times["ours"], peer, times[peer], "slowest episode", ideal)

    instant = ours(tokenizer, 0 * delays)
    times = interleave({"ours": instant, peer: torchrl(0 * delays)}, rounds=ROUNDS)
    turn, their_turn = (times[name] / delays.size for name in ("ours", peer))
    yield Row("a turn, tokenising included", "s", turn, peer, their_turn, note="TorchRL does not tokenise")
    own = turn * share_outside_tokenising(instant)
    yield Row("a turn, tokenising aside", "s", own, peer, their_turn, note="Less the template and tokenizer")
