"""Multi-turn transcripts

The 140 airline runs of tau-bench under ``LLM_DATA_TEST_DATA``, a turn at a time, on SmolLM2's vocabulary.
``Transcript`` gives each turn's prompt, takes its reply and builds the rows. The peer gives only the prompts,
by rendering and tokenising the whole history. The limit is the rendering alone.
"""

import os
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.peers.harness import race
from llm_data.files import read_chats
from tests.llm_data.chat.agent_runs import replay, script, with_template

DATA = Path(os.environ.get("LLM_DATA_TEST_DATA", ""))


def transcripts(tokenizer, runs):
    for messages, replies in runs:
        replay(tokenizer, messages, replies)


def whole_histories(tokenizer, runs, **options):
    for messages, replies in runs:
        for index in replies:
            tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, **options)


def run():
    chats = list(read_chats(DATA / "agent/gpt-4o-airline.json"))
    base = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", model_max_length=10**6)
    for name, file in (("Qwen 2.5", "qwen2_5.jinja"), ("Qwen 3", "qwen3.jinja")):
        tokenizer = with_template(base, DATA / "chat_templates" / file)
        runs = [(chat.messages, script(tokenizer, chat.messages)) for chat in chats]
        yield race(
            f"{len(runs)} agent runs, {name} template",
            partial(transcripts, tokenizer, runs),
            {"apply_chat_template": partial(whole_histories, tokenizer, runs, return_dict=False)},
            limit=("rendering alone", partial(whole_histories, tokenizer, runs, tokenize=False)),
            seconds=0,
            rounds=1,
        )
