import pytest

from llm_data import ChatTemplateError, Transcript
from tests.llm_data.chat.dialogues import CHATML, make_tokenizer, user


@pytest.mark.parametrize(
    "expression",
    [
        "messages.append(1)",
        "messages[0].update(a=1)",
        "messages[0].__class__.__name__",
        "messages[0].tool.run()",
    ],
)
def test_a_template_stays_in_its_sandbox(expression):
    class Tool:
        def run(self):
            return "ran"

    tokenizer = make_tokenizer("{{ messages.index(messages[0]) }}{{ " + expression + " }}" + CHATML)
    for _ in range(2):  # the second time, verdicts are remembered
        with pytest.raises(ChatTemplateError, match=r"unsafe|has no attribute"):
            Transcript(tokenizer, [user("Hi") | {"tool": Tool()}])


def test_a_syntax_error_names_its_line():
    with pytest.raises(ChatTemplateError, match="the-test-model has a syntax error on line 2"):
        Transcript(make_tokenizer("\n{% if %}"), [user("Hi")])


def test_a_tokenizers_own_rendering_code_is_used():
    tokenizer = make_tokenizer(CHATML + "   ")

    class Shouting(type(tokenizer)):
        def apply_chat_template(self, *args, **kwargs):
            return "HEAR: " + super().apply_chat_template(*args, **kwargs)

    tokenizer.__class__ = Shouting
    assert tokenizer.decode(Transcript(tokenizer, [user("Hi")]).prompt_ids).startswith("HEAR: <|im_start|>")
