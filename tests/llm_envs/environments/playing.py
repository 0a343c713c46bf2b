"""Playing one group with scripted replies."""

import asyncio

from llm_envs.environments.rollout import play_group
from tests.llm_envs.scripted import ScriptedPolicy, random_words


def play(env, tokenizer, script=random_words, size=1, position=0, **policy):
    return asyncio.run(play_group(env, ScriptedPolicy(tokenizer, script, **policy), position, range(size)))


def said(text):
    """Messages that end in this reply."""
    return [{"role": "user", "content": "Question?"}, {"role": "assistant", "content": text}]
