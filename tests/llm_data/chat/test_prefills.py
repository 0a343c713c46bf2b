"""Prefills on every real template, against transformers' own ``continue_final_message``."""

import re

import pytest

from llm_data import Transcript
from tests.llm_data.chat.dialogues import (
    TOOLS,
    assistant,
    encode,
    make_tokenizer,
    render,
    trained_spans,
    user,
)
from tests.llm_data.chat.test_real_templates import TEMPLATES, attempt, each_template_few_fast

pytestmark = pytest.mark.filterwarnings("ignore:.*never shows the model its tools")
QUESTION = [user("Sum?")]


def setting(name):
    tokenizer = make_tokenizer(TEMPLATES[name])
    return tokenizer, None if attempt(tokenizer, QUESTION, None) else TOOLS


def continued(tokenizer, messages, tools, field=True, **options):
    """transformers' ids, or None where it refuses."""
    if field is True:  # transformers 5.17 does not copy reasoning to the name that gpt-oss reads
        messages = [m | {"thinking": text} if (text := m.get("reasoning_content")) else m for m in messages]
    as_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    for form in (messages, as_parts):
        try:
            text = render(tokenizer, form, tools, prompt=False, continue_final_message=field, **options)
        except Exception:
            continue
        if "Sum?" in text:
            return encode(tokenizer, text)
    return None


@each_template_few_fast
@pytest.mark.parametrize("history", [QUESTION, [user("Hi"), assistant("Hello."), *QUESTION]], ids=len)
def test_an_answer_is_continued_as_the_template_does(name, history):
    tokenizer, tools = setting(name)
    prefills = [assistant(text) for text in ("It is", "It is ", "```json\n", "")]
    for prefill in [*prefills, assistant("It is", reasoning_content="Add them.")]:
        for options in ({}, {"enable_thinking": False}):
            transcript = Transcript(tokenizer, [*history, prefill], tools, template_options=options)
            expected = continued(tokenizer, [*history, prefill], tools, **options)
            assert expected or not prefill["content"]
            assert transcript.prompt_ids == expected or not expected


@each_template_few_fast
@pytest.mark.parametrize("append_only", [False, True])
def test_the_reply_completes_the_prefill_and_the_conversation_goes_on(name, append_only):
    tokenizer, tools = setting(name)
    transcript, turns = (
        Transcript(tokenizer, [*QUESTION, assistant("It is")], tools, append_only=append_only),
        [],
    )
    for ending, answer in ((" 4", "It is 4"), ("s", "Yes")):
        ids = encode(tokenizer, ending + "<EOS>")
        turns.append((transcript.prompt_ids, ids, [-1.0] * len(ids)))
        assert transcript.add_reply(*turns[-1][1:]) == assistant(answer)
        transcript.add_messages([user("Sure?"), assistant("Ye")])
    assert list(trained_spans(transcript.finish())) == turns
    history = [*QUESTION, assistant("It is 4"), user("Sure?"), assistant("Ye")]
    assert append_only or turns[1][0] == continued(tokenizer, history, tools)


@each_template_few_fast
@pytest.mark.parametrize(
    "prefill", [assistant("", reasoning_content="Let me"), assistant("<think>\nLet me")], ids=["field", "tag"]
)
def test_unfinished_reasoning_is_continued(name, prefill):
    tokenizer, tools = setting(name)
    transcript = Transcript(tokenizer, [*QUESTION, prefill], tools)
    text = tokenizer.decode(transcript.prompt_ids).partition("Sum?")[2]
    assert text.endswith("Let me") and text.count("<think>") <= 1 and "</think>" not in text
    expected = continued(tokenizer, [*QUESTION, prefill], tools, "reasoning_content")
    assert transcript.prompt_ids == expected or not expected
    reply = transcript.add_reply(encode(tokenizer, " add"))
    assert reply.get("reasoning_content") == "Let me add" or re.search(
        r"[>\]]\s*Let me add$", reply["content"]
    )


@each_template_few_fast
def test_finished_reasoning_and_the_system_message_reach_the_model(name):
    tokenizer, tools = setting(name)
    opening = [{"role": "system", "content": "Be brief."}, *QUESTION]
    if "Be brief." not in (attempt(tokenizer, opening, tools) or ""):
        opening = QUESTION
    prefill = assistant("<think>\nAdd them.\n</think>\n\nIt is")
    for last in (assistant("It is"), prefill):
        text = tokenizer.decode(Transcript(tokenizer, [*opening, last], tools).prompt_ids)
        assert text.endswith("It is") and opening[0]["content"] in text
        assert all(text.partition("Sum?")[2].count(tag) <= 1 for tag in ("<think>", "</think>"))
    assert "Add them." in text


@each_template_few_fast
def test_a_reply_keeps_the_reasoning_that_its_prompt_shows(name):
    tokenizer, tools = setting(name)
    transcript = Transcript(tokenizer, [*QUESTION, assistant("It is", reasoning_content="Add them.")], tools)
    is_shown = "Add them." in tokenizer.decode(transcript.prompt_ids)
    reply = transcript.add_reply(encode(tokenizer, " 4<EOS>"))
    assert re.sub(r"(?s)^.*?(</think>|\[/THINK\])\s*", "", reply["content"], count=1) == "It is 4"
    assert ("Add them." in str(reply)) == is_shown
