"""Collecting episodes

256 episodes of 4 turns, with a scripted policy that answers at once. After each turn a tool answers, at once
or after a random 0-200 ms; the ideal time is then the slowest episode's. Our side renders the chat template,
tokenises and builds the record. TorchRL's ``LLMCollector`` steps one batched ``ChatEnv`` that calls all the
tools of a turn at once. It runs in text mode, which is far faster than its message histories, and only joins
strings: no template, no tokens, no log-probs. Where both tokenise, its policy also gives each turn's
conversations to one batched ``apply_chat_template``, decodes the replies, and keeps ids and log-probs in
padded tensors, which are checked equal to ours. Some rounds meet a full pass of Python's garbage collector,
which is slow with these libraries loaded. The figures are medians of 9 rounds.
"""

import asyncio
import operator

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict
from transformers import AutoTokenizer

from benchmarks.peers.harness import Row, interleave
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
    collector = Collector(env, policy, group_size=GROUP_SIZE, groups_per_batch=GROUPS, shuffle=False)

    def collect():
        rows[:] = delays.tolist()
        batch = next(collector)
        assert len(policy.requests) == EPISODES * TURNS and not env.failures
        policy.requests.clear()
        return batch

    return collect


def torchrl(delays, tokenizer=None):
    from torchrl.collectors.llm import LLMCollector
    from torchrl.envs.llm import ChatEnv
    from torchrl.modules.llm.policies.common import LogProbs, Text, Tokens

    def prompts(texts):
        return TensorDict(
            text=Text(prompt=NonTensorStack(*texts), batch_size=[EPISODES]), batch_size=[EPISODES]
        )

    async def tools(turn):
        return await asyncio.gather(*map(tool, delays[:, turn].tolist()))

    class Lookups(ChatEnv):
        def _reset(self, data, **options):
            self.turn, questions = -1, [f"Question {n // GROUP_SIZE}" for n in range(EPISODES)]
            if tokenizer:
                self.chats = [[{"role": "user", "content": question}] for question in questions]
            return prompts(questions)

        def _step(self, data):
            self.turn += 1
            results = asyncio.run(tools(self.turn))
            if not tokenizer:
                return prompts(map(operator.add, data["text"].full, results))
            for chat, said, result in zip(self.chats, data["text"].full, results, strict=True):
                chat += [{"role": "assistant", "content": said}, {"role": "user", "content": result}]
            return prompts(results)

    def policy(data):
        if not tokenizer:
            data["text"].full = NonTensorStack(*(prompt + REPLY for prompt in data["text"].prompt))
            return data
        options = {"add_generation_prompt": True, "tokenizer_kwargs": {"return_attention_mask": False}}
        rows = tokenizer.apply_chat_template(env.chats, return_dict=True, **options)["input_ids"]
        width, replies = max(map(len, rows)), [reply] * EPISODES
        padded = torch.from_numpy(np.array([[-1] * (width - len(row)) + row for row in rows]))
        sampled = torch.from_numpy(np.array(replies))
        data["tokens"] = Tokens(prompt=padded, response=sampled, batch_size=[EPISODES])
        data["log_probs"] = LogProbs(response=-0.25 * (1 + sampled % 7), batch_size=[EPISODES])
        data["text"].full = NonTensorStack(*tokenizer.batch_decode(replies, skip_special_tokens=True))
        return data

    reply = tokenizer and [*tokenizer.encode(REPLY), tokenizer.eos_token_id]
    policy.in_keys, policy.out_keys = [("text", "prompt")], [("text", "full")]
    env = Lookups(batch_size=[EPISODES], input_mode="text")
    turns = EPISODES * TURNS
    batches = iter(LLMCollector(env, policy=policy, dialog_turns_per_batch=turns, reset_at_each_iter=True))

    def collect():
        batch = next(batches)
        assert batch.numel() == turns
        return batch

    return collect


def check_same(ours, theirs):
    """Each episode's last turn holds the ids of our row, and the log-probs of its last reply."""
    for row in (0, EPISODES // 2, EPISODES - 1):
        tokens, last = ours[row].tokens, theirs[row, -1]
        ids = torch.cat([last["tokens"].prompt, last["tokens"].response])
        log_probs = last["log_probs"].response
        assert torch.equal(ids[ids >= 0], tokens.ids)
        assert torch.equal(log_probs, tokens.log_probs[-len(log_probs) :])


def run():
    torch.set_num_threads(1)
    tokenizer, peer = AutoTokenizer.from_pretrained(MODEL), "TorchRL LLMCollector"
    delays = np.random.default_rng(0).uniform(0, 0.2, (EPISODES, TURNS))
    times = interleave({"ours": ours(tokenizer, delays), peer: torchrl(delays)}, rounds=ROUNDS)
    ideal = float(delays.sum(1).max())
    yield Row("tools that take 0-200 ms", "s", times["ours"], peer, times[peer], "slowest episode", ideal)

    works = {"ours": ours(tokenizer, 0 * delays), "tokens": torchrl(0 * delays, tokenizer)}
    check_same(works["ours"](), works["tokens"]())
    times = interleave(works | {"text": torchrl(0 * delays)}, rounds=ROUNDS)
    turn = {name: seconds / delays.size for name, seconds in times.items()}
    yield Row("a turn, both tokenise", "s", turn["ours"], peer, turn["tokens"])
    yield Row("a turn, the peer only joins strings", "s", turn["ours"], peer, turn["text"])
