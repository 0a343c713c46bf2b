"""Runs a chat template, giving the text that ``apply_chat_template`` gives.

This is the only module that uses a private function of transformers. ``apply_chat_template`` copies the
conversation twice, and its sandbox checks every attribute access anew. Our messages are plain data already,
and the check depends only on a type and a name, so it can be cached. With the public call, the cases in
``benchmarks/test_chat.py`` and ``test_environments.py`` take longer on one CPU thread: a 16-turn transcript
by 39% to 55%, ``tokenize_chats`` by 55% to 60%, and rollouts of several turns by 11% to 29%.
"""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypeAlias

from llm_data.chat.messages import Message
from llm_data.extras import require

Variables: TypeAlias = Mapping[str, Any]
"""What a template is given at every turn of one conversation: the tools, the options and the time."""

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})
# apply_chat_template takes data but no functions, so there a macro formats the fixed time.
_CLOCK_MACRO = (
    "{% macro strftime_now(format) %}{% set out = namespace(text=format) %}"
    "{% for code, value in time_codes.items() %}{% set out.text = out.text.replace(code, value) %}"
    "{% endfor %}{{ out.text }}{% endmacro %}\n"
)


class Renderer:
    """One template. A tokenizer that overrides ``apply_chat_template`` is rendered by its own code."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer, self._source = tokenizer, source
        self._helpers = require("transformers.utils.chat_template_utils", "transformers")
        self._reads_clock = "strftime_now" in source
        base = require("transformers", "transformers").PreTrainedTokenizerBase
        self._compiled: Any = None
        if type(tokenizer).apply_chat_template is base.apply_chat_template:
            self._compiled = _compile(self._helpers._compile_jinja_template("").environment, source)
            self._compiled.globals |= {"documents": None, **tokenizer.special_tokens_map}

    def __call__(self, messages: list[Message], variables: Variables, prompt: bool) -> str:
        if self._compiled is not None:
            given = {
                **self._compiled.globals,
                **variables,
                "messages": messages,
                "add_generation_prompt": prompt,
            }
            return "".join(self._compiled.root_render_func(self._compiled.new_context(given, shared=True)))
        source = _CLOCK_MACRO * self._reads_clock + self._source
        return str(
            self._tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, add_generation_prompt=prompt, **variables
            )
        )

    def fixed_time(self) -> Variables:
        """Variables that hold the template's clock at the present, so that midnight changes no text."""
        if not self._reads_clock:
            return {}
        reading = "{{ strftime_now('%Y-%m-%dT%H:%M:%S.%f') }}"  # the clock that transformers gives templates
        now = datetime.fromisoformat(self._helpers.render_jinja_template([[]], chat_template=reading)[0][0])
        if self._compiled is not None:
            return {"strftime_now": now.strftime}
        return {"time_codes": {code: now.strftime(code) for code in re.findall("%-?[A-Za-z]", self._source)}}


def _compile(sandbox: Any, source: str) -> Any:
    """The template in a copy of transformers' sandbox, which has its filters and globals."""
    is_safe: dict[tuple[type, str], bool] = {}
    loop = require("jinja2.runtime", "transformers").LoopContext

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        key = type(owner), name
        if key not in is_safe:
            is_safe[key] = sandbox.is_safe_attribute(owner, name, value)
        return is_safe[key]

    def attribute(owner: Any, name: str) -> Any:
        # For `message.role`, Jinja tries the attribute first and pays for an exception.
        if type(owner) is dict and name not in _DICT_ATTRIBUTES:
            return owner[name] if name in owner else copied.undefined(obj=owner, name=name)
        if name in _LOOP_ATTRIBUTES and type(owner) is loop:
            return getattr(owner, name)
        return type(sandbox).getattr(copied, owner, name)

    copied = sandbox.overlay()
    copied.is_safe_attribute, copied.getattr = is_safe_attribute, attribute
    template = copied.from_string(source)
    template.globals = dict(template.globals)  # a ChainMap, which every render would flatten
    return template
