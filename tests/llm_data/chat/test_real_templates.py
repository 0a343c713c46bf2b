"""Every real template, with plain replies, reasoning and tools, against ``apply_chat_template`` itself."""

import contextlib
import json
import os
import re
import warnings
from pathlib import Path

import pytest

from llm_data import ChatTemplateError, Transcript, tokenize_chats
from tests.llm_data.chat.dialogues import (
    TOOLS,
    assistant,
    calling,
    make_tokenizer,
    real_templates,
    render,
    result,
    spell,
    trained_spans,
    user,
)

TEMPLATES = real_templates()
CHATS = {
    "plain": [
        user("Hello?"),
        assistant("Good day."),
        user("And 2+2?"),
        assistant("Four é."),
        user("Thanks"),
        assistant("Bye."),
    ],
    "reasoning": [
        user("Hello?"),
        assistant("<think>\nfirst thought\n</think>\n\nGood day."),
        user("And 2+2?"),
        assistant("<think>\nsecond thought\n</think>\n\nFour."),
        user("Thanks"),
        assistant("<think>\nthird thought\n</think>\n\nBye."),
    ],
    "tools": [
        user("Weather?"),
        calling(1, city="Paris", days=2),
        result(1, "sunny and 21 degrees"),
        calling(2, city="75001"),
        result(2, "rain all day"),
        assistant("Mixed."),
        user("Thanks"),
        assistant("Bye."),
    ],
}
BEYOND_THE_SCRIPT = {
    "trl-inkling": "its calls are in a form that needs a parser of its own",
    "trl-diffusion_gemma": "after a result, its prompt lacks a header that its history has",
}
SLOW = pytest.mark.slow
each_template = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=SLOW if at >= 24 else ()) for at, name in enumerate(TEMPLATES)]
)
# For the tests that cost more: these templates always run, and the others are slow.
UNLIKE = ("gptoss", "qwen3_5_think", "nemotron_3_nano", "deepseekv3", "mistralai-Mistral-Nemo-Instruct-2407")
each_template_few_fast = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in UNLIKE else SLOW) for name in TEMPLATES]
)


def attempt(tokenizer, messages, tools, prompt=True):
    """The template's text, with arguments in whichever form it takes, or None."""
    as_json = [
        m
        | {
            "tool_calls": [
                c | {"function": c["function"] | {"arguments": json.dumps(c["function"]["arguments"])}}
                for c in m["tool_calls"]
            ]
        }
        if "tool_calls" in m
        else m
        for m in messages
    ]
    as_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    for form in (messages, as_json, as_parts):
        with contextlib.suppress(Exception):
            if messages[0]["content"] in (text := render(tokenizer, form, tools, prompt)):
                return text
    return None


def written(tokenizer, messages, tools):
    """What a model that was trained on this template writes for the last message, with its stop marker."""
    prompt, reply = attempt(tokenizer, messages[:-1], tools), messages[-1]
    plain = attempt(tokenizer, [*messages[:-1], assistant("XQX")], tools, prompt=False)
    header, ending = plain.split("XQX")
    stop = re.match(r"\s*(<\|(?:end_message|END_RESPONSE)\|>)?(<[^<>]+>)?", ending)[0].strip()
    opened = re.search(r"<think>\s*$", prompt)
    if "tool_calls" not in reply:
        text = reply["content"].removeprefix("<think>\n") if opened else reply["content"]
        return (
            (
                header[len(prompt) :]
                if header.endswith(("<|message|>", "<|content_text|>", "RESPONSE|>"))
                else ""
            )
            + text
            + stop
        )
    whole = attempt(tokenizer, messages, tools, prompt=False) or ""
    if reply["tool_calls"][0]["function"]["arguments"]["city"] not in whole:
        call = json.dumps(reply["tool_calls"][0]["function"])
        return f"{'</think>' if opened else ''}<tool_call>{call}</tool_call>{stop}"
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
    text = whole[len(shared if shared == prompt else re.sub(r"<[^<>]*$", "", shared)) :]
    if "sunny" in whole and "<|im_start|>" in text:  # the reply changes how the result before it is written
        text = text.rpartition("<|im_start|>assistant\n")[2]
    if opened and "</think>" not in text:
        text = "</think>" + text
    return (
        text[: text.index(stop) + len(stop)]
        if stop and stop in text
        else text.removesuffix("<|call|>") + "<|call|>" * ("<|call|>" in text)
    )


def setting(name, kind, style="bytes", markers=True):
    if kind == "tools" and name in BEYOND_THE_SCRIPT:
        pytest.skip(BEYOND_THE_SCRIPT[name])
    tokenizer = make_tokenizer(TEMPLATES[name], style, markers)
    needs_tools = kind == "tools" or attempt(tokenizer, [user("Hello?")], None) is None
    return tokenizer, CHATS[kind], TOOLS if needs_tools else None


def shows_results(tokenizer, messages, tools):
    """Whether the template writes the tool results, given the calls as fields or as text."""
    as_text = [assistant("a call") if "tool_calls" in m else m for m in messages]
    return any("rain all day" in (attempt(tokenizer, form[:5], tools) or "") for form in (messages, as_text))


def replay(tokenizer, messages, tools, **options):
    """The batch, and each turn's prompt, reply and log-probs."""
    transcript, turns = Transcript(tokenizer, messages[:1], tools, **options), []
    for index in range(1, len(messages), 2):
        ids = spell(tokenizer, written(tokenizer, messages[: index + 1], tools))
        turns.append((transcript.prompt_ids, ids, [-(index + at / 64) for at in range(len(ids))]))
        reply = transcript.add_reply(*turns[-1][1:])
        expected = [call["function"] for call in messages[index].get("tool_calls", ())]
        assert [call["function"] for call in reply.get("tool_calls", ())] == expected
        assert "thought" not in messages[index]["content"] or "thought" in str(reply)
        transcript.add_messages(messages[index + 1 : index + 2])
    return transcript.finish(), turns


@each_template
@pytest.mark.filterwarnings("ignore:.*never shows the model its tools")
@pytest.mark.parametrize("kind", CHATS)
@pytest.mark.parametrize("markers", [True, pytest.param(False, marks=SLOW)], ids=["special", "spelled"])
def test_each_reply_is_trained_in_the_context_that_the_template_renders(name, kind, markers):
    tokenizer, messages, tools = setting(name, kind, markers=markers)
    if kind == "tools" and not shows_results(tokenizer, messages, tools):
        with pytest.raises(ChatTemplateError, match="the-test-model drops or refuses tool results"):
            replay(tokenizer, messages, tools)
        return
    batch, turns = replay(tokenizer, messages, tools)
    assert list(trained_spans(batch)) == turns

    raw, parsed = list(messages), list(messages)
    for turn, index in enumerate(range(1, len(messages), 2)):
        forms = [attempt(tokenizer, form[:index], tools) for form in (parsed, raw, messages)]
        assert tokenizer.decode(turns[turn][0]) in forms
        text = re.sub(r"<[^<>]+>$(?<!</tool_call>)", "", tokenizer.decode(turns[turn][1]))
        if "tool_calls" in messages[index]:
            opened = re.search(r"<think>\s*$", tokenizer.decode(turns[turn][0]))
            raw[index] = assistant((opened[0] if opened else "") + text)
            if opened:
                parsed[index] = messages[index] | {
                    "content": raw[index]["content"].partition("<tool_call>")[0]
                }
        elif kind == "reasoning":
            if opened := re.search(r"<think>\s*$", tokenizer.decode(turns[turn][0])):
                raw[index] = assistant(opened[0] + text)
            thought, answer = messages[index]["content"].removeprefix("<think>\n").split("\n</think>\n\n")
            parsed[index] = assistant(answer, reasoning_content=thought)


@each_template
@pytest.mark.filterwarnings("ignore:.*never shows the model its tools")
@pytest.mark.parametrize("kind", CHATS)
def test_appending_keeps_one_row(name, kind):
    tokenizer, messages, tools = setting(name, kind)
    if kind == "tools" and not shows_results(tokenizer, messages, tools):
        with pytest.raises(ChatTemplateError):
            replay(tokenizer, messages, tools, append_only=True)
        return
    batch, turns = replay(tokenizer, messages, tools, append_only=True)
    assert len(batch) == 1
    assert list(trained_spans(batch)) == turns
    text = tokenizer.decode(batch.tokens.ids)
    assert all(text.count(message["content"]) == 1 for message in messages[::2])
    default, _ = replay(tokenizer, messages, tools)
    if len(default) == 1:
        assert text == tokenizer.decode(default.tokens.ids)


@each_template
@pytest.mark.parametrize("kind", CHATS)
@pytest.mark.parametrize("style", ["bytes", pytest.param("first", marks=SLOW)])
def test_finished_chats_train_each_reply_once_and_nothing_else(name, kind, style):
    tokenizer, messages, tools = setting(name, kind, style=style)
    whole = attempt(tokenizer, messages, tools, prompt=False) or ""
    if kind == "tools" and not ("Paris" in whole and "rain all day" in whole):
        with pytest.raises(ChatTemplateError, match="Chat 0: The chat template of the-test-model"):
            tokenize_chats([messages], tokenizer, tools=tools)
        return
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        batch = tokenize_chats([messages], tokenizer, tools=tools)
    spans = list(trained_spans(batch))
    assert len(spans) == len(messages) // 2
    for (before, ids, _), index in zip(spans, range(1, len(messages), 2), strict=True):
        context, text, reply = tokenizer.decode(before), tokenizer.decode(ids), messages[index]
        said = reply["content"].split("\n\n")[-1] or reply["tool_calls"][0]["function"]["arguments"]["city"]
        assert said in text
        assert kind != "reasoning" or "thought" in text or "leaves out reasoning" in str(warned[0].message)
        assert messages[index - 1]["content"] in context
        assert not any(message["content"] in text for message in messages[::2])
        assert text.endswith((">", "]")) or index == len(messages) - 1
    if len(batch) == 1 and kind == "plain":
        expected = tokenizer.encode(whole, add_special_tokens=False)
        opening = attempt(tokenizer, messages[:1], tools, prompt=True)
        prompt = tokenizer.encode(opening, add_special_tokens=False)
        if whole.startswith(opening) and expected[: len(prompt)] != prompt:
            # A token of the whole text spans the reply's start. The model is given the prompt's own ids.
            assert (spans[0][0], tokenizer.decode(batch.tokens.ids)) == (prompt, whole)
        else:
            assert batch.tokens.ids.tolist() == expected


@pytest.mark.parametrize(("name", "style"), [("muse_spark", "bytes"), ("deepseekv3", "first")])
def test_a_call_and_the_text_beside_it_are_read_back(name, style):
    """One template gives that text its own header. The other's tags hold SentencePiece's space."""
    file = Path(pytest.importorskip("trl").__file__).with_name("chat_templates") / f"{name}.jinja"
    if not file.exists():
        pytest.skip("this TRL lacks the template")
    tokenizer = make_tokenizer(file.read_text(encoding="utf-8"), style)
    said = calling(1, city="Oslo") | {"content": "Looking.", "reasoning_content": "Hm."}
    tokens = tokenize_chats([[user("Weather?"), said]], tokenizer, tools=TOOLS).tokens
    with warnings.catch_warnings(action="ignore"):  # DeepSeek's never shows the tools
        reply = Transcript(tokenizer, [user("Weather?")], TOOLS).add_reply(tokens.ids[tokens.mask])
    assert reply["content"].rpartition("</think>")[2].strip() == "Looking."
    assert [call["function"] for call in reply["tool_calls"]] == [said["tool_calls"][0]["function"]]
