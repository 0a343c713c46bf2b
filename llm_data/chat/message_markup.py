"""What a template writes around each role's content and around tools, found by test conversations."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from llm_data.chat.codec import unescape
from llm_data.chat.images import image_part
from llm_data.chat.markers import ASK, MARK, TOOL, calling, shared_length
from llm_data.chat.messages import Message, Schema
from llm_data.chat.reasoning import REASONING_TAG
from llm_data.chat.template import ChatTemplateError, Template
from llm_data.record.images import PromptImage, decode

_CONTEXT = 32  # characters of markup that are compared on each side of a content
_TAG_START = re.compile(r"<[^<>\s]|\[[^\[\]\s]")
_OBJECT_START = re.compile(r'\{\s*"')
_TOOL_TEXT = re.compile(r"probe|Do\.")  # the name and the description of TOOL
_DECODER = json.JSONDecoder()
_FULL_TOOL = {
    "type": "function",
    "function": {
        "name": "second",
        "description": 'Say "é" & <go>.\nTwo lines.',
        "parameters": {"type": "object", "properties": {"n": {"type": "integer", "description": "N."}}},
        "return": {"type": "string"},
    },
}  # fmt: skip


class MessageMarkup:
    """Get it from ``markup_of``, which caches it."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._before: dict[str, set[str]] = defaultdict(set)
        self._after: dict[str, set[str]] = defaultdict(set)
        self._headers: dict[str, str] = {}
        for roles in ("u", "su", "suau", "uau", "uct", "uctau", "uCtt", "uctct", "uat"):
            for tools in (None, [TOOL]):
                self._learn(_conversation(roles), tools)
        closers = "|".join(map(re.escape, sorted(template.closers, key=len, reverse=True))) or "(?!)"
        self._closer = re.compile(closers)
        self.reply_header = self._closer.split(self._headers.get("user", ""))[-1].strip()
        """What opens a reply, without what closes the message before."""
        quoted = [
            {**message, "content": 'a"b'} if message["role"] == "tool" else message
            for message in _conversation("uct")
        ]
        self.quotes_results = r"a\"b" in self._render(quoted, [TOOL])
        """Whether a tool's result is written as a JSON string."""
        text = self._render(_conversation("suau"), None)
        self.moves_system = text.find(f"{MARK}0") > text.find(f"{MARK}1")
        """Whether the system message is written with the last user message."""

    def content(self, role: str, before: str, text: str, after: str) -> tuple[int, int]:
        """Where a message's content lies in ``text``. A token at either edge may hold markup as well."""
        edge = range(min(len(text), _CONTEXT) + 1)
        start = _best_cut([(before[-_CONTEXT:] + text[:n])[::-1] for n in edge], self._before[role])
        ends = [text[len(text) - n :] + after[:_CONTEXT] for n in edge if n <= len(text) - start]
        return start, len(text) - _best_cut(ends, self._after[role])

    def reply_start(self, after_role: str, text: str) -> int | None:
        """Where a reply begins in the ``text`` that follows a message, or None if nothing there opens one."""
        header = self._headers.get(after_role, self._headers.get("user", ""))
        # Options may add to the header's start, as some add a switch to the user's message.
        starts = [0, *(tag.start() for tag in _TAG_START.finditer(header))]
        for ending in (header[start:] for start in starts):
            for form in (ending, ending.rstrip()):
                if (at := text.find(form)) >= 0:
                    return at + len(form)
        return None

    def split_turns(self, text: str) -> list[str]:
        """The text, cut before each marker that ends a turn."""
        cuts = [0, *(closer.start() for closer in self._closer.finditer(text)), len(text)]
        return [text[start:stop] for start, stop in pairwise(cuts)]

    def is_left_open(self, role: str) -> bool:
        """Whether the template closes replies, but not this role's messages."""
        header = self._headers.get(role)
        return bool(self._template.markers.closer) and header is not None and not self._closer.search(header)

    def without_headers(self, reply: str, *, leading: bool) -> str:
        """A reply without the header that its prompt lacked, or one that reopens its turn after its calls."""
        header = re.escape(self.reply_header) or "(?!)"
        return re.sub(rf"(?:{self._closer.pattern}{'|^' * leading})\s*{header}\n*", "", reply)

    def parts(self, text: str, images: list[PromptImage]) -> str | list[dict[str, Any]]:
        """A message's content, with a part for each image at the front of ``images`` that its text shows.

        Those are taken off the list.
        """
        parts: list[dict[str, Any]] = []
        while images and (processor := self._template.processor):
            shown = processor.placeholders(decode(images[0].data).size).text
            before, found, after = text.partition(shown)
            if not found:
                break
            opener, closer = self._around_image
            parts += [{"type": "text", "text": before.removesuffix(opener)}, image_part(images.pop(0).data)]
            text = after.removeprefix(closer)
        if not parts:
            return text
        return [part for part in [*parts, {"type": "text", "text": text}] if part.get("text") != ""]

    @functools.cached_property
    def _around_image(self) -> tuple[str, str]:
        """The template's own markup on each side of an image."""
        template, text = self._template, {"type": "text", "text": MARK}
        assert template.processor is not None
        message = {"role": "user", "content": [text, {"type": "image"}, text]}
        between = template._text([message], template.variables(None), False).split(MARK)[1]
        opener, _, closer = between.partition(template.processor.marker)
        return opener, closer

    def offers_tools(self, markup: str) -> bool:
        """Whether a prompt's ``markup`` has what the template writes before its first tool."""
        return self._tools_lead != "" and self._tools_lead in markup

    @functools.cached_property
    def _tools_lead(self) -> str:
        texts = [self._render(_conversation(roles), [TOOL]) for roles in ("u", "su")]
        leads = [_TOOL_TEXT.split(text)[0][-_CONTEXT:][::-1] for text in texts if text] or [""]
        lead = leads[0][: shared_length(leads[0], leads[-1])][::-1]
        return "" if lead in self._render([ASK], None) else lead

    def has_tools(self, markup: str, tools: list[Schema]) -> bool:
        """Whether ``markup`` has these tools as the template writes them."""
        text, other = self._render([ASK], tools), self._render([ASK], [TOOL])
        start = shared_length(text, other)
        stop = len(text) - shared_length(text[start:][::-1], other[start:][::-1])
        return (
            bool(text)
            and text[max(start - 4, 0) : stop + 4 * (stop > start)].partition(ASK["content"])[0].strip()
            in markup
        )

    def _learn(self, messages: list[Message], tools: list[Schema] | None) -> None:
        text = self._render(messages, tools)
        for message in messages:
            before, found, after = text.partition(message["content"] or MARK * 2)
            if found:
                self._before[message["role"]].add(before[-_CONTEXT:][::-1])
                self._after[message["role"]].add(after[:_CONTEXT])
            if found and message is messages[-1]:
                tag = REASONING_TAG.search(after)
                self._headers.setdefault(message["role"], after[: tag.start()] if tag else after)

    def _render(self, messages: list[Message], tools: list[Schema] | None) -> str:
        """The prompt as its ids decode, which for SentencePiece may have more spaces. "" if it is refused."""
        template = self._template
        try:
            text = template.render(
                list(map(template.prepare, messages)), template.variables(tools), prompt=True
            )
        except ChatTemplateError:
            return ""
        return unescape(template.codec.decode(template.codec.encode(text, None).ids))


@functools.lru_cache(maxsize=64)
def markup_of(template: Template) -> MessageMarkup:
    return MessageMarkup(template)


@functools.lru_cache(maxsize=64)
def writes_schemas(template: Template) -> bool:
    """Whether the template writes tools as their own JSON, so that a prompt's ids hold them whole."""
    tools: list[Schema] = [TOOL, _FULL_TOOL]
    try:
        return (
            written_schemas(unescape(template.render([ASK], template.variables(tools), prompt=True))) == tools
        )
    except ChatTemplateError:
        return False


def written_schemas(markup: str) -> list[Schema]:
    """The tool schemas that ``markup`` holds as JSON."""
    functions = [(value, value.get("function", value)) for value in _json_objects(markup)]
    schemas = {  # by name, since a row that only appends may list them again at each turn
        function["name"]: value if "function" in value else {"type": "function", "function": value}
        for value, function in functions
        if is_function(function)
    }
    return list(schemas.values())


def is_function(value: Any) -> bool:
    """Whether this describes a function. A call has a name too, and some templates give it parameters."""
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        return False
    parameters = value.get("parameters")
    return "description" in value or (isinstance(parameters, dict) and "properties" in parameters)


def _json_objects(text: str) -> Iterator[dict[str, Any]]:
    at = 0
    while start := _OBJECT_START.search(text, at):
        try:
            value, at = _DECODER.raw_decode(text, start.start())
        except ValueError:
            at = start.end()
        else:
            yield value


def _best_cut(options: list[str], known: set[str]) -> int:
    """Which option starts most like some ``known`` markup. Option n moves the edge by n characters."""
    lengths = [max((shared_length(option, markup) for markup in known), default=0) for option in options]
    lengths = [length if length > n else 0 for n, length in enumerate(lengths)]
    return lengths.index(max(lengths))


def _conversation(roles: str) -> list[Message]:
    """A message for each letter: system, user, assistant, one call, two Calls, or a tool's result."""
    messages: list[Message] = []
    for at, letter in enumerate(roles):
        if letter in "cC":
            messages.append(calling(*[{"key": "value"}] * (1 + (letter == "C"))))
        elif letter == "t":
            call = f"probe000{1 + (roles[at - 1] == 't')}"
            messages.append({"role": "tool", "name": "probe", "tool_call_id": call, "content": f"{MARK}{at}"})
        else:
            messages.append(
                {"role": {"s": "system", "u": "user", "a": "assistant"}[letter], "content": f"{MARK}{at}"}
            )
    return messages
