"""A tokenizer's chat template, and what it does with messages.

No model is named here. Each trait of a template is found once, by rendering a small test conversation.

Every string that a user or a tool supplies reaches the template through ``prepare`` or ``variables``, which
escape the text of special tokens. Only the template's own markup becomes those tokens.
"""

import functools
import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from llm_data.chat.calls import decode_arguments, is_call_marker
from llm_data.chat.codec import Codec, Escaper
from llm_data.chat.images import Fetch
from llm_data.chat.markers import (
    AGAIN,
    ASK,
    MARK,
    REASONED,
    REPLY,
    RESULT,
    TOOL,
    ReplyMarkers,
    calling,
    find_markers,
    last_tag,
    shared_length,
)
from llm_data.chat.messages import ROLES, Message, Schema, plain
from llm_data.chat.placing import shown_images, with_images
from llm_data.chat.processor import Processor, is_processor, processor_for
from llm_data.chat.reasoning import REASONING_TAG, before_tags, split_reasoning
from llm_data.chat.renderer import Renderer, Variables
from llm_data.extras import require
from llm_data.record.fields import Role
from llm_data.unicode import valid_text

_REPLY_FIELDS = ("content", "tool_calls")


class ChatTemplateError(ValueError):
    """The chat template cannot express a conversation."""


class NoToolsError(ChatTemplateError):
    """The template has no way to write any tool result."""


class Template:
    """One template with one set of options. Get it from ``template_for``, which caches it with its traits."""

    def __init__(
        self,
        tokenizer: Any,
        source: str,
        options: Mapping[str, Any],
        codec: Codec,
        processor: Processor | None,
    ) -> None:
        self.codec, self.processor = codec, processor
        self._image_tokens = processor.tokens if processor else ()
        self.escape_images = Escaper(self._image_tokens)
        """For what a model sampled, in which a placeholder must not be taken for an image."""
        self.leads: dict[str, list[str]] = {}
        """For each role, the text that has been seen just before a message's content."""
        self.pad_id: int | None = tokenizer.pad_token_id
        self._eos, self._source, self._options = tokenizer.eos_token, source, options
        self._name = f"The chat template of {tokenizer.name_or_path or type(tokenizer).__name__}"
        try:
            self._render = Renderer(tokenizer, source)
        except require("jinja2", "transformers").TemplateSyntaxError as error:
            raise self.error(f"has a syntax error on line {error.lineno}: {error}") from None
        # Some templates render nothing without tools, and some read content only as a list of parts.
        fixed = {**self._render.fixed_time(), **options}
        for tools, takes_parts in ((None, False), ([TOOL], False), (None, True)):
            self._probe_variables, self._takes_parts = fixed | {"tools": tools}, takes_parts
            if ASK["content"] in self._probe(ASK):
                return
        self._probe_variables, self._takes_parts = fixed | {"tools": None}, False

    def variables(self, tools: list[Schema] | None) -> Variables:
        """What to render every turn of a new conversation with. Its time is the present."""
        escaped = self._escape_tool_text(tools) if tools else None
        return {**self._render.fixed_time(), **self._escaped_options, "tools": escaped}

    def render(self, messages: Sequence[Message], variables: Variables, *, prompt: bool) -> str:
        """The template's own text. With ``prompt``, it ends by asking for a reply."""
        given = list(map(_in_parts, messages) if self._takes_parts else messages)
        if self.processor and (shown := shown_images(messages)):
            given = [
                m if isinstance(m["content"], str) else m | {"content": list(m["content"])} for m in given
            ]
            first, *rest = self._text(given, variables, prompt).split(self.processor.marker)
            if len(rest) != len(shown):
                raise self.error(
                    f"writes {len(rest)} of the conversation's {len(shown)} images. "
                    "It may show them only in a user's message."
                )
            return first + "".join(i.placeholders.text + text for i, text in zip(shown, rest, strict=True))
        return self._text(given, variables, prompt)

    def _text(self, messages: list[Message], variables: Variables, prompt: bool) -> str:
        try:
            return valid_text(self._render(messages, variables, prompt))
        except Exception as error:  # a template is a program, and may raise anything
            roles = ", ".join(message["role"] for message in messages[-6:])
            lacks_tools = self._probe_variables["tools"] and not variables["tools"]
            hint = " It renders only when it is given tools." if lacks_tools else ""
            raise self.error(f"refuses a conversation that ends with [{roles}]: {error}.{hint}") from error

    def error(self, problem: str) -> ChatTemplateError:
        return ChatTemplateError(f"{self._name} {problem}")

    def prepare(self, message: Message, index: int = 0, fetch: Fetch | None = None) -> Message:
        """A message as this template reads it, with the text of special tokens kept plain.

        Its images are read, and an error names it by its ``index``.
        """
        role = ROLES.get(message["role"])
        if role is not Role.ASSISTANT:
            escape = self._escape_tool_text if role is Role.TOOL else self._escape_text
            if type(message["content"]) is not list:
                escaped: Message = escape(message)
                return escaped
            if self.processor is None:
                raise self.error(
                    f"is a tokenizer's, which reads only text, but the message at index {index} has an "
                    "image. Use a vision model's processor, from AutoProcessor.from_pretrained."
                )
            parts = [part if "image_url" in part else escape(part) for part in message["content"]]
            content = with_images(parts, self.processor, fetch, f"the message at index {index}")
            return {**escape(message | {"content": ""}), "content": content}
        message = self.with_reasoning_field(message)
        reply: Message = self._escape_text({k: v for k, v in message.items() if k not in _REPLY_FIELDS})
        reply["content"] = self._escape_reply(message["content"])
        if calls := message.get("tool_calls"):
            if len(calls) > self.most_calls:
                lost = "all but the first tool call of a message" if self.most_calls else "tool calls"
                raise self.error(f"drops {lost}, so the model would never see them. Use one that has them.")
            # Arguments are decoded first, since JSON can spell a token with escapes.
            calls = [call | {"function": self._function(call["function"])} for call in calls]
            reply["tool_calls"] = self._escape_tool_text(calls)
        return reply

    def with_reasoning_field(self, message: Message) -> Message:
        """Move a leading reasoning block to its field, if the template recognises it only there."""
        if "reasoning_content" not in message and self.needs_reasoning_field:
            reasoning, answer = split_reasoning(message["content"])
            if reasoning is not None:
                message = message | {"content": answer, "reasoning_content": reasoning}
        if "reasoning_content" in message:  # some templates know the field by another name
            return message | {"thinking": message["reasoning_content"]}
        return message

    def split_reply(self, messages: Sequence[Message], variables: Variables, text: str) -> tuple[str, str]:
        """The context in which a model would write the last message of ``text``, and what it would write."""
        prompt = self.render(messages[:-1], variables, prompt=True) if len(messages) > 1 else None
        if prompt is not None and text.startswith(prompt):
            context, start = prompt, len(prompt)
        elif prompt is not None and text.startswith(context := before_tags(prompt)):
            start = len(context)
        else:  # the reply changes how the history is written
            start = _first_difference(text, self.render([*messages[:-1], REPLY], variables, prompt=False))
            context = text[:start] if prompt is None else prompt
        closers = [closer for closer in self.markers.last_closers if closer in text[start:]]
        stop = max((text.rindex(closer) + len(closer) for closer in closers), default=len(text))
        return context, text[start:stop]

    @functools.cached_property
    def markers(self) -> ReplyMarkers:
        prompt = self._probe(ASK, prompt=True)
        return find_markers(self._probe, prompt, self._sample_call, self.codec.added.values())

    @functools.cached_property
    def reply_gap(self) -> str:
        """The space in "Assistant: Yes" if the prompt ends before it. It is sampled, but is no content."""
        prompt = self._probe(ASK, prompt=True)
        return " " if prompt and self._probe(ASK, REPLY).startswith(f"{prompt} {REPLY['content']}") else ""

    @functools.cached_property
    def stops(self) -> tuple[str, ...]:
        """The markers at which a model stops, EOS included."""
        return tuple(filter(None, dict.fromkeys([*map(last_tag, self.markers.closers), self._eos])))

    @functools.cached_property
    def closers(self) -> tuple[str, ...]:
        """All that may end the text of a reply."""
        return (*self.markers.closers, *self.stops)

    @functools.cached_property
    def end_ids(self) -> frozenset[int]:
        """The ids of ``stops``."""
        return frozenset(index for index, token in self.codec.added.items() if token in self.stops)

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        """``end_ids``, and the special tokens that have no place in a conversation's markup.

        A model's generation config may name one of those as its end of turn.
        """
        used = self.reply_tags | self._turn_tags | set(self._image_tokens)
        return self.end_ids | {index for index, token in self.codec.special.items() if token not in used}

    @functools.cached_property
    def reply_tags(self) -> frozenset[str]:
        """The added tokens that a model writes inside a reply, around its reasoning and its calls."""
        texts = [self._probe(ASK, reply) for reply in (self._sample_call, REASONED)]
        written = "".join(text.partition(ASK["content"])[2] for text in texts)
        tokens = set(self.codec.added.values()) - self._turn_tags - set(self.stops)
        return frozenset(t for t in tokens if t in written or is_call_marker(t) or REASONING_TAG.fullmatch(t))

    @functools.cached_property
    def _turn_tags(self) -> frozenset[str]:
        """The added tokens that open and close turns. Some vocabularies do not mark them as special."""
        text = self._probe(ASK, REPLY, AGAIN).partition(ASK["content"])[2].partition(AGAIN["content"])[0]
        tags = (t for t in self.codec.added.values() if t.startswith(("<", "[")) and t in text)
        return frozenset(tag for tag in tags if not REASONING_TAG.fullmatch(tag))

    @functools.cached_property
    def needs_reasoning_field(self) -> bool:
        """Whether the template recognises reasoning in its field, but not as a block in the content."""
        inline = {"role": "assistant", "content": f"<think>\n{MARK}\n</think>\n\nan answer"}
        return MARK in self._probe(ASK, REASONED) and MARK in self._probe(ASK, inline, AGAIN)

    @functools.cached_property
    def needs_call_field(self) -> bool:
        """Whether a call must be in ``tool_calls``, as its text in the content renders differently."""
        if not self.most_calls:
            return False
        call, rest = self._sample_call, [RESULT, REPLY, AGAIN]
        text = self.split_reply([ASK, call], self._probe_variables, self._probe(ASK, call))[1]
        raw = {"role": "assistant", "content": text.removesuffix(self.markers.call_closer)}
        return any(self._probe(ASK, call, *rest[:n]) != self._probe(ASK, raw, *rest[:n]) for n in (1, 3))

    @functools.cached_property
    def shows_tools(self) -> bool:
        """Whether the tools' schemas reach the prompt."""
        return "probe" in self.render([ASK], self._probe_variables | {"tools": [TOOL]}, prompt=True)

    @functools.cached_property
    def shows_results(self) -> bool:
        return any(
            RESULT["content"] in self._probe(ASK, reply, RESULT) for reply in (self._sample_call, REPLY)
        )

    @functools.cached_property
    def _takes_dicts(self) -> bool:
        return MARK in self._probe(ASK, calling({"key": MARK}))

    @functools.cached_property
    def _takes_json(self) -> bool:
        """Whether arguments that are already JSON are written as they are, and not encoded again."""
        arguments = f'{{"key":"{MARK}"}}'
        return arguments in self._probe(ASK, calling(arguments))

    @functools.cached_property
    def _sample_call(self) -> Message:
        return calling(self._function({"arguments": {"key": MARK}})["arguments"])

    @functools.cached_property
    def most_calls(self) -> int:
        """How many calls of a message are written, if the template does not refuse the message itself."""
        if not (self._takes_dicts or self._takes_json):
            return 0
        arguments = self._sample_call["tool_calls"][0]["function"]["arguments"]
        return 1 if self._probe(ASK, calling(arguments, arguments)).count(MARK) == 1 else sys.maxsize

    @functools.cached_property
    def _escape_text(self) -> Escaper:
        """For prompts and reasoning, where a tag that is not special, such as <think>, may be meant."""
        return Escaper([*self.codec.special.values(), *self._turn_tags, *self._image_tokens])

    @functools.cached_property
    def _escape_tool_text(self) -> Escaper:
        """For schemas, calls and results, which must not close the tags around them, special or not."""
        tags = {t for t in self.codec.added.values() if t.startswith(("<", "[")) and t in self._source}
        return Escaper(self._escape_text.tokens | tags)

    @functools.cached_property
    def _escape_reply(self) -> Escaper:
        """For an assistant's content, which may hold its reasoning and calls as the model writes them."""
        return Escaper(self._escape_text.tokens - self.reply_tags)

    @functools.cached_property
    def _escaped_options(self) -> dict[str, Any]:
        """An option such as ``bos_token`` is markup. Any other, such as ``documents``, is text."""
        options = self._options.items()
        return {key: value if key.endswith("_token") else self._escape_text(value) for key, value in options}

    def _function(self, function: dict[str, Any]) -> dict[str, Any]:
        arguments = function["arguments"]
        if isinstance(arguments, str) and not self._takes_json:
            arguments = decode_arguments(arguments)
        elif not isinstance(arguments, str) and not self._takes_dicts:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return function | {"arguments": arguments}

    def _probe(self, *messages: Message, prompt: bool = False) -> str:
        try:
            return self.render(messages, self._probe_variables, prompt=prompt)
        except ChatTemplateError:
            return ""


def _first_difference(text: str, other: str) -> int:
    """Where two texts first differ, moved back to the start of a tag that this would cut in two."""
    length = shared_length(text, other)
    cut_tag = re.search(r"[<\[][^<>\[\]\s]*\Z", text[max(length - 40, 0) : length])
    return length - (len(cut_tag[0]) if cut_tag else 0)


def _in_parts(message: Message) -> Message:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def template_for(tokenizer: Any, tools: list[Schema] | None, options: Mapping[str, Any] | None) -> Template:
    """A tokenizer's or a processor's template as it is now. ``options["chat_template"]`` replaces it."""
    options, processor = dict(options or {}), None
    if is_processor(tokenizer):
        own = tokenizer.chat_template  # often another than its tokenizer's, or the only one
        if isinstance(own, dict):
            own = own.get(options.get("chat_template") or "default")
            options["chat_template"] = own or options.get("chat_template")
        options["chat_template"] = options.get("chat_template") or own
        processor, tokenizer = processor_for(tokenizer), tokenizer.tokenizer
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(f"Chats need a tokenizer backed by `tokenizers`, not a {type(tokenizer).__name__}")
    if not (tokenizer.chat_template or options.get("chat_template")):
        raise ChatTemplateError(
            f"The tokenizer of {tokenizer.name_or_path} has no chat template. Set tokenizer.chat_template."
        )
    source = tokenizer.get_chat_template(options.pop("chat_template", None), tools)
    # Users add tokens to a tokenizer in place, so its identity alone is no key.
    added = len(tokenizer.backend_tokenizer.get_added_tokens_decoder())
    state = (added, tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)
    return _template(tokenizer, state, source, json.dumps(plain(options)), processor)


@functools.lru_cache(maxsize=64)
def _template(
    tokenizer: Any, state: tuple[Any, ...], source: str, options: str, processor: Processor | None
) -> Template:
    settings = json.loads(options), _codec(tokenizer, state), processor
    template = Template(tokenizer, source, *settings)
    # Unlike a tokenizer, a processor adds the BOS token where its template writes none.
    adds_bos = processor is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    if adds_bos and not template._probe(ASK).startswith(tokenizer.bos_token):
        return Template(tokenizer, "{{ bos_token }}" + source, *settings)
    return template


@functools.lru_cache(maxsize=8)
def _codec(tokenizer: Any, state: tuple[Any, ...]) -> Codec:
    return Codec(tokenizer.backend_tokenizer)
