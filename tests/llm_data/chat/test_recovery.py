"""Rows give back the messages that made them, under every real template."""

import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_data import ChatTemplateError, Finish, Trajectories, Transcript, to_chats, tokenize_chats
from llm_data.chat.images import image_part
from llm_data.chat.recovery import tools_info
from tests.llm_data.chat.dialogues import (
    CHATML,
    FORGETFUL,
    TOOLS,
    assistant,
    calling,
    encode,
    make_tokenizer,
    result,
    user,
)
from tests.llm_data.chat.test_real_templates import (
    TEMPLATES,
    UNLIKE,
    each_template_few_fast,
    replay,
    setting,
    shows_results,
)
from tests.vision import FAMILIES, file_of, picture, tiny_processor

pytestmark = pytest.mark.filterwarnings("ignore:.*never shows the model its tools")
SYSTEM = {"role": "system", "content": "Be brief."}


def essence(messages):
    """What a conversation says, whichever way it spells reasoning and names its calls."""
    said = []
    for message in messages:
        thought, _, content = message["content"].rpartition("</think>")
        thought = message.get("reasoning_content", thought.removeprefix("<think>").strip())
        calls = [call["function"] for call in message.get("tool_calls", ())]
        said.append((message["role"], content.strip(), thought, calls))
    return said


@each_template_few_fast
@pytest.mark.parametrize("kind", ["plain", "reasoning", "tools"])
def test_sampled_episodes_give_back_their_messages(name, kind):
    tokenizer, messages, tools = setting(name, kind)
    if kind == "tools" and not shows_results(tokenizer, messages, tools):
        pytest.skip("the template has no tool results")
    for append_only in (False, True):
        batch, _ = replay(tokenizer, messages, tools, append_only=append_only)
        batch.turns.finish = batch.turns.finish.clamp(max=Finish.STOP)  # some templates have no stop token
        batch.info = [tools_info(Transcript(tokenizer, messages[:1], tools))] * len(batch)
        (chat,) = to_chats(batch, tokenizer)
        assert essence(chat.messages) == essence(messages)
        assert [m["content"] for m in chat.messages[::2]] == [m["content"] for m in messages[::2]]
        assert chat.tools == tools
        assert not any("weight" in message or "</think>" in message["content"] for message in chat.messages)


def round_trip(tokenizer, messages, tools, *, trained):
    """Tokenise the chat with only the replies at ``trained`` trained, and compare what comes back."""
    given = [
        m | {"weight": 0} if m["role"] == "assistant" and at not in trained else m
        for at, m in enumerate(messages)
    ]
    try:
        batch = tokenize_chats([given], tokenizer, tools=tools)
    except ChatTemplateError:
        return False
    (chat,) = to_chats(batch, tokenizer, tools=tools)
    assert essence(chat.messages) == essence(messages)
    assert [m.get("weight") for m in chat.messages] == [m.get("weight") for m in given]
    return True


@each_template_few_fast
@pytest.mark.parametrize("style", ["bytes", "first"])
def test_replies_in_the_prompt_come_back_untrained(name, style):
    tokenizer, messages, tools = setting(name, "tools", style)
    messages = [SYSTEM, *messages[:2], result(1, 'He said "no".\nC:\\dir'), *messages[3:]]
    if not round_trip(tokenizer, messages, tools, trained=[len(messages) - 1]):
        pytest.skip("the template has no form for this conversation")


@each_template_few_fast
def test_calls_come_back_without_schemas_or_results(name):
    tokenizer, _, tools = setting(name, "tools")
    one, two, done = calling(1, city="Paris"), calling(2, city="Rome"), assistant("Done.")
    answered = [user("Go"), one, result(1, "sunny"), two, result(2, "rain"), done]
    unanswered = [user("Paris?"), one, user("Rome?"), two]  # as in a prompt with examples
    cases = [(answered, None, [5]), (answered, None, [1, 3, 5]), (unanswered, tools, [3])]
    if not sum(round_trip(tokenizer, *case[:2], trained=case[2]) for case in cases):
        pytest.skip("the template has no form for calls")


def random_chat(rng, silent_calls):
    """Each content, thought and argument is a word of its own, whose first letter says where it belongs."""
    words = iter(range(10, 999))
    messages = [{"role": "system", "content": f"sx{next(words)}"}] * rng.randrange(2)
    for _ in range(rng.randint(1, 3)):
        messages.append(user(f"ux{next(words)}"))
        for count in [*rng.choices([1, 1, 2], k=rng.randrange(3)), 0]:
            calls = [calling(n, city=f"cx{next(words)}")["tool_calls"][0] for n in range(count)]
            reply = assistant("" if calls and rng.random() < silent_calls else f"ax{next(words)}")
            extras = {"tool_calls": calls, "reasoning_content": rng.random() < 0.3 and f"rx{next(words)}"}
            messages.append(reply | {k: v for k, v in extras.items() if v} | rng.choice([{}, {"weight": 0}]))
            messages += [result(n, f"tx{next(words)}") for n in range(count)]
    messages[-1].pop("weight", None)
    return messages


@each_template_few_fast
@pytest.mark.filterwarnings("ignore:.*leaves out reasoning")
def test_all_that_the_rows_show_comes_back_once_and_in_order(name):
    tokenizer, _, tools = setting(name, "tools")
    silent_calls = 1 if name == "trl-gemma4" else 0.7  # it writes the content beside a call after the result
    for seed in range(12):
        try:
            batch = tokenize_chats([random_chat(random.Random(seed), silent_calls)], tokenizer, tools=tools)
        except ChatTemplateError:
            continue
        shown = set(re.findall(r"[suarct]x\d+", tokenizer.decode(batch.tokens.ids)))
        (chat,) = to_chats(batch, tokenizer, tools=tools)
        found = []
        for role, content, thought, calls in essence(chat.messages):
            # gpt-oss writes the content beside a call as reasoning.
            assert re.fullmatch(rf"({role[0]}x\d+)?", content) and re.fullmatch(r"([ra]x\d+)?", thought), seed
            found += filter(None, [*(call["arguments"]["city"] for call in calls), content, thought])
        assert found == sorted(shown, key=lambda word: int(word[2:])), seed


@pytest.mark.parametrize("trained", [[1, 3], [3]])
def test_a_reply_that_the_template_writes_as_two_turns_is_one_message(trained):
    tokenizer, *_ = setting("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "tools")
    looking = calling(1, city="Paris") | {"content": "Looking."}
    messages = [user("Go"), looking, result(1, "sunny"), assistant("Done.")]
    assert round_trip(tokenizer, messages, TOOLS, trained=trained)


def test_an_untrained_call_that_ends_the_row_comes_back():
    messages = [user("Hi"), assistant("Hello."), user("Paris?"), calling(1, city="Paris")]
    assert round_trip(make_tokenizer(TEMPLATES["qwen2_5"]), messages, TOOLS, trained=[1])


def test_a_header_that_the_prompt_lacked_is_no_content():
    tokenizer, *_ = setting("ibm-granite-granite-3.3-2B-Instruct", "plain")
    assert round_trip(tokenizer, [SYSTEM, assistant("Hello.")], None, trained=[1])


@pytest.mark.parametrize("answer", ['{"name": "Ada", "parameters": {"age": 36}}', "Write <tool_call> first."])
def test_with_no_sign_of_tools_an_answer_is_no_call(answer):
    tokenizer = make_tokenizer(TEMPLATES["qwen2_5"])
    assert round_trip(tokenizer, [user("Go"), assistant(answer)], None, trained=[1])


CALLS = "{% for c in m.tool_calls or [] %}RUN {{ c.function | tojson }}{% endfor %}"
WITH_NO_HEADER = (
    "{% for m in messages %}{% if m.tool_calls %}" + CALLS + "<EOS>"
    "{% elif m.role == 'assistant' %}<|bot|>{{ m.content }}<EOS>{% else %}<|{{ m.role }}|>{{ m.content }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
)


@pytest.mark.parametrize(
    "template",
    [CHATML.replace("m.content }}", "m.content }}" + CALLS), WITH_NO_HEADER],
    ids=["header", "none"],
)
def test_an_untrained_call_in_an_unknown_form_is_refused_and_not_lost(template):
    tokenizer = make_tokenizer(template)
    messages = [user("Go"), calling(1, city="Paris") | {"weight": 0}, result(1, "sunny"), assistant("Done.")]
    batch = tokenize_chats([messages], tokenizer)
    with pytest.raises(ValueError, match=r"Row 0: the untrained reply 'RUN .* Pass parser="):
        to_chats(batch, tokenizer)

    def parser(text, tools):
        said, _, call = text.partition("RUN ")
        return assistant(
            said, tool_calls=[{"type": "function", "function": json.loads(call)}] if call else []
        )

    assert essence(to_chats(batch, tokenizer, parser=parser)[0].messages) == essence(messages)


def test_a_pair_that_was_drawn_twice_is_two_pairs(tokenizer):
    pair = tokenize_chats([{"prompt": "Hi", "chosen": "Good", "rejected": "Bad"}], tokenizer)
    chats = to_chats(Trajectories.cat([pair, pair]), tokenizer)
    assert [(chat.messages[1:], chat.rejected[1:]) for chat in chats] == [
        ([assistant("Good")], [assistant("Bad")])
    ] * 2


TEXT = st.lists(
    st.sampled_from(["a", " ", "\n", "?", ".", "é", "😀", '"', "<|im_end|>", "<tool_call>", "user"])
).map("".join)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(TEXT, min_size=2, max_size=4))
def test_any_text_comes_back_exactly(tokenizer, texts):
    messages = [{"role": "system", "content": texts[0]}]
    for text in texts[1:]:
        messages += [user(text), assistant("Yes.")]
    assert to_chats(tokenize_chats([messages], tokenizer), tokenizer)[0].messages == messages


def test_parallel_calls_are_paired_with_their_results():
    tokenizer = make_tokenizer(TEMPLATES["qwen3_5_think"])
    both = assistant(
        "Looking.", tool_calls=[*calling(1, city="A")["tool_calls"], *calling(2, city="B")["tool_calls"]]
    )
    messages = [user("Both?"), both, result(1, "same"), result(2, "same"), assistant("Done.")]
    (chat,) = to_chats(tokenize_chats([messages], tokenizer, tools=TOOLS), tokenizer)
    assert essence(chat.messages) == essence(messages)
    ids = [call["id"] for call in chat.messages[1]["tool_calls"]]
    assert [(m["tool_call_id"], m["name"]) for m in chat.messages[2:4]] == [(id_, "weather") for id_ in ids]
    assert len(set(ids)) == 2


def test_a_prefill_is_part_of_its_reply_and_a_branch_inherits_untrained():
    tokenizer = make_tokenizer(FORGETFUL)
    parent = Transcript(tokenizer, [user("One?"), assistant("It is")])
    parent.add_reply(encode(tokenizer, " one.<|im_end|>"))
    child = parent.branch()
    child.add_messages([user("Two?")])
    child.add_reply(encode(tokenizer, "Two.<|im_end|>"))
    first, second = to_chats(Trajectories.cat([parent.finish(1.0), child.finish(0.1)]), tokenizer)
    assert first.messages == [user("One?"), assistant("It is one.")]
    assert second.messages == [
        user("One?"),
        assistant("It is one.", weight=0),
        user("Two?"),
        assistant("Two."),
    ]
    assert second.info == {"reward": 0.1}


@pytest.mark.parametrize("name", UNLIKE[1:3])
def test_reasoning_that_is_turned_off_leaves_no_tags(name):
    tokenizer = make_tokenizer(TEMPLATES[name])
    transcript = Transcript(
        tokenizer, [user("Hi")], template_options={"enable_thinking": False, "thinking": False}
    )
    transcript.add_reply([*encode(tokenizer, "Hello."), tokenizer.eos_token_id])
    assert to_chats(transcript.finish(), tokenizer)[0].messages == [user("Hi"), assistant("Hello.")]


def test_an_episode_whose_history_was_replaced_is_several_conversations():
    tokenizer = make_tokenizer(CHATML)
    chats = [[user("Long task"), assistant("Step.")], [user("Summary so far"), assistant("Done.")]]
    batch = tokenize_chats(chats, tokenizer)
    batch.rows.episode_id, batch.rows.segment = [7, 7], [0, 1]
    assert [chat.messages for chat in to_chats(batch, tokenizer)] == chats


def test_a_row_continues_the_try_that_it_shows():
    tokenizer, (first, second) = make_tokenizer(CHATML), ([user("Go"), assistant(text)] for text in "AB")
    later = [user("And?"), assistant("C")]
    batch = tokenize_chats([first, second, [user("Go"), assistant("A", weight=0), *later]], tokenizer)
    batch.rows.episode_id, batch.rows.segment = 7, [0, 1, 2]
    assert [chat.messages for chat in to_chats(batch, tokenizer)] == [first + later, second]


def test_a_users_own_entry_named_tools_stays_in_info():
    tokenizer, messages, tools = setting("qwen3", "tools")
    batch, own = (
        tokenize_chats([messages], tokenizer, tools=tools),
        {"tools": [{"name": "weather", "cost": 2}]},
    )
    batch.info = [own] * len(batch)
    (chat,) = to_chats(batch, tokenizer)
    assert (chat.tools, chat.info) == (tools, {"info": own})


def test_schemas_that_the_prompt_does_not_keep_are_asked_for():
    tokenizer, messages, tools = setting("gptoss", "tools")
    batch = tokenize_chats([messages], tokenizer, tools=tools)
    assert to_chats(batch, tokenizer)[0].tools == tools
    batch.info = [None] * len(batch)
    with pytest.raises(ValueError, match=r"Row 0: .*does not keep their schemas.*tools="):
        to_chats(batch, tokenizer)
    with pytest.raises(ValueError, match="not the given ones"):
        to_chats(batch, tokenizer, tools=json.loads(json.dumps(tools).replace("weather", "climate")))


def test_rows_that_cannot_be_read_are_refused():
    tokenizer = make_tokenizer(FORGETFUL)
    batch = tokenize_chats(
        [[user("A"), assistant("<think>x</think>B"), user("C"), assistant("D")]], tokenizer
    )
    with pytest.raises(ValueError, match="only part of this row's episode"):
        to_chats(batch[0], tokenizer)
    with pytest.raises(ValueError, match="did not write these rows"):
        to_chats(batch, tokenizer, template_options={"chat_template": CHATML.replace("assistant", "model")})
    with pytest.raises(ValueError, match="do not say who wrote each message"):
        to_chats(Trajectories.from_lists([[5, 6]], [[False, True]]), tokenizer)
    with pytest.raises(ValueError, match="is it the right one"):
        to_chats(Trajectories.from_lists([[5, 10**6]], [[False, True]]), tokenizer)


@pytest.mark.parametrize("family", FAMILIES)
def test_images_come_back_as_their_files_in_their_places(family):
    processor, (one, two) = tiny_processor(family), (image_part(file_of(picture(n))) for n in range(2))
    first, second = ({"type": "text", "text": text} for text in ("Is it red?", "Or this:"))
    messages = [user([one, first]), assistant("No."), user([second, two, one]), assistant("Yes.")]
    batch = tokenize_chats([messages], processor)
    (chat,) = to_chats(batch, processor)
    assert chat.messages[::2] == messages[::2]
    assert [message["content"].strip() for message in chat.messages[1::2]] == ["No.", "Yes."]
    with pytest.raises(ValueError, match="Pass the processor"):
        to_chats(batch, processor.tokenizer, template_options={"chat_template": processor.chat_template})
