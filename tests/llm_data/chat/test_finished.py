import contextlib
import datetime
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_data import ChatTemplateError, Role, read_chats, tokenize_chats
from tests.llm_data.chat.dialogues import (
    CHATML,
    FORGETFUL,
    TOOLS,
    assistant,
    calling,
    encode,
    make_tokenizer,
    render,
    trained_spans,
    user,
)

END = "<|im_end|>"


def trained_texts(batch, tokenizer):
    return [tokenizer.decode(ids) for _, ids, _ in trained_spans(batch)]


def test_masks_agree_with_generation_markers(tokenizer):
    marked = CHATML.replace(
        "{{ m.content }}<|im_end|>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}\n",
    )
    chat = [
        {"role": "system", "content": "Be brief."},
        user("Say: yes"),
        assistant("yes"),
        user("yes"),
        assistant("no 😀"),
    ]
    expected = tokenizer.apply_chat_template(chat, chat_template=marked, return_assistant_tokens_mask=True)
    batch = tokenize_chats([chat], tokenizer)
    assert batch.tokens.ids.tolist() == expected["input_ids"]
    assert batch.tokens.mask.tolist() == expected["assistant_masks"]
    assert batch.tokens.log_probs.isnan().tolist() == expected["assistant_masks"]
    assert batch.turns.role.tolist() == [Role.SYSTEM, *[Role.USER, Role.ASSISTANT] * 2]


@pytest.mark.parametrize("style", ["bytes", "first"])
@given(st.lists(st.text(" \naé😀the", max_size=6), min_size=2, max_size=6))
def test_the_mask_covers_exactly_the_replies(style, contents):
    tokenizer = make_tokenizer(CHATML, style)
    chat = [(assistant if index % 2 else user)(content) for index, content in enumerate(contents)]
    batch = tokenize_chats([chat], tokenizer)
    assert tokenizer.decode(batch.tokens.ids) == render(tokenizer, chat, prompt=False)
    replies = [tokenizer.decode([tokenizer.eos_token_id, *ids]) for _, ids, _ in trained_spans(batch)]
    assert replies == [f"<EOS>{content}{END}" for content in contents[1::2]]


def test_reasoning_that_later_turns_drop_is_trained_in_a_row_of_its_own():
    tokenizer = make_tokenizer(
        FORGETFUL.replace("m.content.split", "m.content if loop.last else m.content.split")
    )
    chat = [
        user("One"),
        assistant("<think>a</think>A"),
        user("Two"),
        assistant("B"),
        user("Three"),
        assistant("<think>c</think>C"),
    ]
    batch = tokenize_chats([chat], tokenizer)
    assert batch.rows.segment.tolist() == [0, 1]
    assert trained_texts(batch, tokenizer) == [message["content"] + END for message in chat[1::2]]
    contexts = [tokenizer.decode(before) for before, _, _ in trained_spans(batch)]
    assert contexts == [render(tokenizer, chat[:index]) for index in (1, 3, 5)]


def test_reasoning_in_the_content_is_trained_though_the_template_always_strips_it():
    tokenizer = make_tokenizer(FORGETFUL)
    chat = [user("One"), assistant("<think>a</think>A"), user("Two"), assistant("<think>b</think>B")]
    batch = tokenize_chats([chat], tokenizer)
    assert trained_texts(batch, tokenizer) == [message["content"] + END for message in chat[1::2]]
    contexts = [tokenizer.decode(before) for before, _, _ in trained_spans(batch)]
    assert contexts == [render(tokenizer, chat[:index]) for index in (1, 3)]


@pytest.mark.parametrize("off", [{"weight": 0}, {"loss": 0}, {"loss": False}, {"train": False}], ids=str)
def test_a_reply_that_is_switched_off_is_context(off):
    tokenizer = make_tokenizer()
    batch = tokenize_chats([[user("Q"), assistant("bad", **off), user("Q"), assistant("good")]], tokenizer)
    assert trained_texts(batch, tokenizer) == ["good" + END]


def test_weights_columns_and_odd_shapes():
    tokenizer = make_tokenizer()
    chats = [
        {"messages": [user("Q"), assistant("bad", weight=0), user("Q"), assistant("good")], "source": "x"},
        [assistant("Welcome"), user(f"bye{END}")],
        [user([{"type": "text", "text": "no reply"}])],
    ]
    batch = tokenize_chats(chats, tokenizer)
    assert trained_texts(batch, tokenizer) == ["good" + END, "Welcome" + END]
    assert batch.info == [{"source": "x"}, None, None]
    assert batch[1].tokens.ids.tolist().count(tokenizer.convert_tokens_to_ids(END)) == 2
    assert len(tokenize_chats([], tokenizer)) == 0


def test_a_pair_is_a_group_of_two():
    tokenizer = make_tokenizer()
    batch = tokenize_chats(read_chats([{"prompt": "Q", "chosen": "good", "rejected": "bad"}] * 2), tokenizer)
    assert trained_texts(batch, tokenizer) == ["good" + END, "bad" + END] * 2
    assert batch.rows.reward.tolist() == [1, 0, 1, 0]
    assert batch.rows.group_id.unique(return_counts=True)[1].tolist() == [2, 2]


def test_what_a_template_would_lose_is_reported_with_its_chat():
    tokenizer, fine = make_tokenizer(), [user("Q"), assistant("A")]
    with pytest.raises(ChatTemplateError, match=r"Chat 1: .* drops tool calls"):
        tokenize_chats([fine, [user("Q"), calling(1, city="Rome")]], tokenizer)
    with pytest.warns(UserWarning, match="leaves out reasoning"):
        tokenize_chats([[user("Q"), assistant("A", reasoning_content="hm")]], tokenizer)
    with pytest.raises(TypeError, match="Chat 0: Expected a list of messages"):
        tokenize_chats(fine, tokenizer)


@pytest.mark.parametrize(
    "name",
    [
        "toy_chat_fine_tuning.jsonl",
        "drone_training.jsonl",
        "glaive_toolcall_en_demo.json",
        "reason_tool_use_demo.jsonl",
        "kto_en_demo.json",
    ],
)
def test_real_files_give_the_ids_of_the_template(name, data_dir, tokenizer):
    options = {"chat_template": (data_dir / "chat_templates/qwen2_5.jinja").read_text()}
    chats = list(read_chats(data_dir / "chats" / name))[:12]
    with pytest.warns(match="leaves out reasoning") if "reason" in name else contextlib.nullcontext():
        batch = tokenize_chats(chats, tokenizer, template_options=options)
    for ids, chat in zip(batch.to_lists()["ids"], chats, strict=True):
        text = render(tokenizer, chat.messages, chat.tools, prompt=False, **options)
        assert ids == encode(tokenizer, text) or ("assistant\n\n" in text and tokenizer.decode(ids) == text)
    assert len(list(trained_spans(batch))) == sum(
        m["role"] == "assistant" for chat in chats for m in chat.messages
    )


def test_chats_that_are_tokenised_together_come_out_as_they_do_alone():
    tokenizer = make_tokenizer(CHATML.replace("\n", " "))  # so that a token would span a reply's start
    kinds = [[user("Hello"), assistant(text)] for text in ("?", "there", f"a{END}", "é")]
    alone = [tokenize_chats([chat], tokenizer).to_lists() for chat in kinds]
    together = tokenize_chats(iter(kinds * 70), tokenizer)
    for name in ("ids", "mask"):
        assert together.to_lists()[name] == [lists[name][0] for lists in alone] * 70
    assert trained_texts(together[:4], tokenizer) == [chat[1]["content"] + END for chat in kinds]


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        ({"messages": [user("Q")], "tools": [3]}, "tool"),
        ([user("Q"), assistant([{"type": "image"}])], "content must be text"),
    ],
)
def test_a_bad_chat_is_named(bad, problem):
    with pytest.raises((TypeError, ValueError), match=f"Chat 1: .*{problem}"):
        tokenize_chats([[user("Q"), assistant("A")], bad], make_tokenizer())


def test_a_chat_from_a_file_is_named_by_its_place_even_in_a_list():
    chats = list(read_chats([[user("Q")], [user("Q"), calling(1, city="Rome")]]))[::-1]
    with pytest.raises(ChatTemplateError, match=r"the list, record 2: .* drops tool calls"):
        tokenize_chats(chats, make_tokenizer())


def test_a_call_in_the_older_field_is_trained():
    tokenizer = make_tokenizer(
        CHATML.replace(
            "{{ m.content }}", "{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}"
        )
    )
    call = {"name": "weather", "arguments": {"city": "Rome"}}
    batch = tokenize_chats([[user("Q"), assistant(None, function_call=call)]], tokenizer)
    assert trained_texts(batch, tokenizer) == [json.dumps(call) + END]


def test_columns_that_are_not_json_become_it():
    columns = {"day": datetime.date(2020, 1, 2), "scores": np.arange(2), "role": Role.USER, "raw": b"a"}
    batch = tokenize_chats([{"messages": [user("Q")], **columns}], make_tokenizer())
    assert batch.info == [{"day": "2020-01-02", "scores": [0, 1], "role": 1, "raw": "a"}]


def test_many_chats_get_the_rows_that_each_gets_alone():
    """They are tokenised in chunks, on several threads."""
    tokenizer, texts = make_tokenizer(), ["plain", "<|im_end|>", "\N{SNOWMAN}", " spaced "]
    chats = [[user(f"{n} {texts[n % 4]}"), assistant(texts[n % 3] * (n % 5))] for n in range(330)]
    whole, alone = tokenize_chats(chats, tokenizer), [tokenize_chats([chat], tokenizer) for chat in chats]
    for key in ("tokens.ids", "tokens.mask", "turns.start", "turns.stop"):
        assert whole.columns()[key].tolist() == [x for one in alone for x in one.columns()[key].tolist()]


@pytest.mark.parametrize(
    ("written", "info"), [("tools | tojson", None), ("tools | length", {"tools": TOOLS})]
)
def test_tools_that_the_ids_do_not_hold_are_kept_in_info(written, info):
    tokenizer = make_tokenizer("{% if tools %}{{ " + written + " }}{% endif %}" + CHATML)
    assert tokenize_chats([[user("Hi"), assistant("Yes")]], tokenizer, tools=TOOLS).info[0] == info
