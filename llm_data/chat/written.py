"""The rows in which a model would have written a finished conversation, as text."""

import warnings
from functools import partial
from math import nan
from typing import NamedTuple

from llm_data.chat.messages import Message
from llm_data.chat.reasoning import before_tags, closing_tag, opened_by, split_reasoning, without_empty_block
from llm_data.chat.renderer import Variables
from llm_data.chat.spans import Rendering, SampledTokens, Span
from llm_data.chat.template import Template
from llm_data.record.fields import Finish, Role

_WRITTEN = SampledTokens(nan, -1, Finish.STOP)


class _Row(NamedTuple):
    text: str
    messages: int
    """How many messages come before the reply that ends the row, or all if the template ends it."""
    replies: dict[int, Span]


def chat_rows(
    template: Template, messages: list[Message], variables: Variables
) -> list[tuple[str, list[Span]]]:
    """The text of each row of a conversation's prepared messages, and where its messages lie."""
    if not messages:
        raise ValueError("there are no messages")
    trained = [i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0]
    # Going back from the last reply: one that the latest row holds after its own context is trained there.
    rows = [_Row(template.render(messages, variables, prompt=False), len(messages), {})]
    for index in reversed(trained):
        context, text = _reply(template, messages, index, variables, rows[0].text)
        if not rows[-1].text.startswith(context + text):
            if rows[-1].text.startswith(context + (bare := without_empty_block(text))):
                text = bare
            else:
                rows.append(_Row(context + text, index, {}))
        start = len(context)
        rows[-1].replies[index] = Span(start, start + len(text), index, Role.ASSISTANT, _WRITTEN)
    return [
        (row.text, _spans(template, messages, variables, row))
        for row in reversed(rows)
        if row.replies or not trained
    ]


def _reply(
    template: Template, messages: list[Message], index: int, variables: Variables, whole: str
) -> tuple[str, str]:
    """The context in which a model would write a message, and the text that it would write."""
    shown = messages[: index + 1]
    text = whole if len(shown) == len(messages) else template.render(shown, variables, prompt=False)
    context, text = template.split_reply(shown, variables, text)
    content = messages[index]["content"]
    inline, answer = split_reasoning(content)
    reasoning = (messages[index].get("reasoning_content") or inline or "").strip()
    if reasoning and reasoning not in text:
        prompt = template.render(messages[:index], variables, prompt=True) if index else ""
        if opened := opened_by(prompt):  # it asks for reasoning, but never writes any back
            context, text = prompt, f"{reasoning}\n{closing_tag(opened)}\n\n{text.lstrip()}"
        elif reasoning == inline:  # it strips the block from every reply, but a model writes one
            context, text = before_tags(context), content.removesuffix(answer) + text.lstrip()
        else:
            warnings.warn(str(template.error("leaves out reasoning, so it is not trained.")), stacklevel=1)
    if not template.markers.closer and index + 1 < len(messages):
        is_call = messages[index + 1]["role"] == "tool"
        text += template.markers.before_tool if is_call else template.markers.before_user
    return context, text


def _spans(template: Template, messages: list[Message], variables: Variables, row: _Row) -> list[Span]:
    is_whole, shown = row.messages == len(messages), messages[: row.messages]
    text = row.text if is_whole or not shown else template.render(shown, variables, prompt=True)
    earlier = [i for i in range(min(row.replies, default=0)) if messages[i]["role"] == "assistant"]
    rendering = Rendering(
        template, shown, partial(template.render, variables=variables, prompt=not is_whole), text
    )
    return rendering.spans(0, 0, 1 + max(earlier, default=-1), row.replies)
