"""Real agent runs, replayed a turn at a time, against rendering the whole history at each turn."""

import pytest

from llm_data import read_chats, tokenize_chats
from tests.llm_data.chat.agent_runs import replay, script, with_template
from tests.llm_data.chat.dialogues import encode, render, trained_spans


@pytest.fixture(scope="module")
def runs(data_dir):
    return [chat.messages for chat in read_chats(data_dir / "agent/gpt-4o-airline.json")]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize(
    "which", [slice(0, 140, 47), pytest.param(slice(None), marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_text_and_masks(name, which, runs, data_dir, tokenizer):
    tokenizer = with_template(tokenizer, data_dir / f"chat_templates/{name}.jinja")
    assert len(runs) == 140
    for messages in runs[which]:
        replies = script(tokenizer, messages)
        spans = list(trained_spans(replay(tokenizer, messages, replies)))
        assert [ids for _, ids, _ in spans] == list(replies.values())
        prompts = [render(tokenizer, messages[:index]) for index in replies]
        assert [tokenizer.decode(before) for before, _, _ in spans] == prompts
        assert spans[-1][0] == encode(tokenizer, prompts[-1])

        finished = list(trained_spans(tokenize_chats([messages], tokenizer)))
        assert [tokenizer.decode(before) for before, _, _ in finished] == prompts
        for (_, ids, _), reply in zip(finished, replies.values(), strict=True):
            text = tokenizer.decode(reply)
            assert tokenizer.decode(ids) in (text, text.removeprefix("<think>\n\n</think>\n\n"))
