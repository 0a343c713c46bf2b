"""What ``apply_chat_template`` renders, at a fraction of its cost a turn.

Rendering is most of a turn's work, and most of rendering is checks: transformers copies the conversation
twice to make it plain data, and the sandbox vets each attribute anew. Our messages are plain already, and the
sandbox's verdict depends only on the type and the name, so it can be remembered.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from llm_data.chat.messages import Message, Schema
from llm_data.extras import require

Renderer: TypeAlias = Callable[[list[Message], list[Schema] | None, bool], str]
"""Takes plain messages, tools, and whether to add the generation prompt."""

_DICT_ATTRIBUTES = frozenset(dir(dict))


def renderer_for(tokenizer: Any, source: str, options: Mapping[str, Any]) -> Renderer:
    base = require("transformers", "transformers").PreTrainedTokenizerBase
    if type(tokenizer).apply_chat_template is not base.apply_chat_template:  # it has code of its own to run
        own = functools.partial(
            tokenizer.apply_chat_template, chat_template=source, tokenize=False, **options
        )
        return lambda messages, tools, prompt: str(own(messages, tools=tools, add_generation_prompt=prompt))
    template, variables = _compile(source), {"documents": None, **tokenizer.special_tokens_map, **options}
    return lambda messages, tools, prompt: str(
        template.render(variables, messages=messages, tools=tools, add_generation_prompt=prompt)
    )


def _compile(source: str) -> Any:
    """The template in a copy of transformers' own sandbox, with its filters and globals."""
    helpers = require("transformers.utils.chat_template_utils", "transformers")
    sandbox = helpers._compile_jinja_template("").environment
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        key = type(owner), name
        if key not in verdicts:
            verdicts[key] = sandbox.is_safe_attribute(owner, name, value)
        return verdicts[key]

    def attribute(owner: Any, name: str) -> Any:
        # For `message.role`, Jinja tries the attribute first and pays for an exception.
        if type(owner) is dict and name not in _DICT_ATTRIBUTES:
            return owner[name] if name in owner else copied.undefined(obj=owner, name=name)
        return type(sandbox).getattr(copied, owner, name)

    copied = sandbox.overlay()
    copied.is_safe_attribute, copied.getattr = is_safe_attribute, attribute
    template = copied.from_string(source)
    template.globals = dict(template.globals)  # a ChainMap, which every render would flatten
    return template
