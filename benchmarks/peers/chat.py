"""Multi-turn transcripts

The 140 airline runs of tau-bench under ``LLM_DATA_TEST_DATA``, a turn at a time, on SmolLM2's vocabulary.
``Transcript`` gives each turn's prompt, takes its reply and builds the rows. The peer gives only the prompts,
by rendering and tokenising the whole history. The limit is the rendering alone. All three play each run once,
in turns, and the figures are the sums.
"""

import os
import time
from collections import Counter
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.peers.harness import Row
from llm_data import read_chats
from tests.conftest import MODEL
from tests.llm_data.chat.agent_runs import replay, script, with_template

PEER, LIMIT = "apply_chat_template", "rendering alone"


def whole_histories(tokenizer, messages, replies, **options):
    for index in replies:
        tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, **options)


def compare(case, tokenizer, chats):
    """One round, since the peer is slow. Taking turns at each run spreads a slow spell over all three."""
    runs = [(chat.messages, script(tokenizer, chat.messages)) for chat in chats]
    works = {
        "ours": replay,
        PEER: partial(whole_histories, return_dict=False),
        LIMIT: partial(whole_histories, tokenize=False),
    }
    for work in works.values():  # compiles the template, and learns its traits
        work(tokenizer, *runs[0])
    seconds = Counter()
    for messages, replies in runs:
        for name, work in works.items():
            start = time.perf_counter()
            work(tokenizer, messages, replies)
            seconds[name] += time.perf_counter() - start
    return Row(case, "s", seconds["ours"], PEER, seconds[PEER], LIMIT, seconds[LIMIT])


def run():
    if not os.environ.get("LLM_DATA_TEST_DATA"):
        raise SystemExit("The chat topic needs LLM_DATA_TEST_DATA, the folder of agent runs and templates")
    data = Path(os.environ["LLM_DATA_TEST_DATA"])
    chats = list(read_chats(data / "agent/gpt-4o-airline.json"))
    base = AutoTokenizer.from_pretrained(MODEL, model_max_length=10**6)
    for name, file in (("Qwen 2.5", "qwen2_5.jinja"), ("Qwen 3", "qwen3.jinja")):
        tokenizer = with_template(base, data / "chat_templates" / file)
        yield compare(f"{len(chats)} agent runs, {name} template", tokenizer, chats)
