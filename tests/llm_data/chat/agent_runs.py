"""Replaying a recorded conversation as if a model were sampling it. The benchmarks use this too."""

import copy

from llm_data import Transcript


def with_template(tokenizer, path):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = path.read_text()
    return tokenizer


def script(tokenizer, messages):
    """The ids of each assistant message as the template writes it, by the message's index."""
    replies = {}
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = tokenizer.apply_chat_template(
                messages[:index], tokenize=False, add_generation_prompt=True
            )
            text = tokenizer.apply_chat_template(messages[: index + 1], tokenize=False)
            assert text.startswith(prompt)
            replies[index] = tokenizer.encode(
                text[len(prompt) :].removesuffix("\n"), add_special_tokens=False
            )
    return replies


def replay(tokenizer, messages, replies):
    done = min(replies)
    transcript = Transcript(tokenizer, messages[:done])
    for index, ids in replies.items():
        if index > done:
            transcript.add_messages(messages[done:index])
        assert transcript.prompt_ids
        transcript.add_reply(ids, [-1.0] * len(ids))
        done = index + 1
    return transcript.finish()
