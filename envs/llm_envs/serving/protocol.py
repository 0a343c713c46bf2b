"""The one request and the one reply that every API is translated to and from."""

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from llm_data.chat.messages import Message, Schema
from llm_data.record.fields import Finish


class Cause(enum.Enum):
    """Why a request gets no reply. Each value is an HTTP status and OpenAI's code."""

    INVALID = 400, "invalid_value"
    UNSUPPORTED = 400, "unsupported_parameter"
    CONTEXT = 400, "context_length_exceeded"
    LIMIT = 400, "episode_limit_reached"
    NO_PREVIOUS = 400, "previous_response_not_found"
    KEY = 401, "invalid_api_key"
    PATH = 404, "unknown_url"
    SIZE = 413, "request_too_large"
    BUSY = 429, "rate_limit_exceeded"
    SERVER = 500, "server_error"


class Refusal(Exception):
    """An error for the client. ``field`` is the place in the request that caused it."""

    def __init__(self, cause: Cause, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.cause, self.field = cause, field


class ContextFull(Refusal):
    def __init__(self, tokens: int, context_length: int) -> None:
        # Agents and gateways recognise a full context by these words, and read the numbers out of them.
        text = f"This model's maximum context length is {context_length} tokens. However, your messages "
        super().__init__(Cause.CONTEXT, f"{text}resulted in {tokens} tokens.", "messages")
        self.tokens, self.context_length = tokens, context_length


@dataclass(slots=True, kw_only=True)
class ChatRequest:
    """What a client asks for.

    Attributes:
        messages: in OpenAI's form, with only the keys that a template may see.
        model: the client's name for the model, which is only echoed.
        sampling: the client's own temperature, top_p, top_k and seed, where it gave them.
        template_options: the variables by which the client asks for more reasoning or less.
        one_call: whether the client takes only one tool call in a reply.
        prefill: whether a last assistant message is continued even if it is an earlier reply.
        history: the messages to keep, with the reply, for a later ``previous_response_id``.
        is_retry: whether the client says that it has sent this request before.
    """

    messages: list[Message]
    tools: list[Schema] | None = None
    model: str = ""
    stream: bool = False
    n: int = 1
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    sampling: dict[str, Any] = field(default_factory=dict)
    template_options: dict[str, Any] = field(default_factory=dict)
    one_call: bool = False
    prefill: bool = False
    history: list[Message] | None = None
    is_retry: bool = False


class Call(NamedTuple):
    id: str
    name: str
    arguments: Any
    """An object, or the model's text if that was malformed."""


@dataclass(slots=True, kw_only=True)
class Choice:
    """One sampled reply, as the client gets it."""

    text: str
    reasoning: str
    calls: list[Call]
    finish: Finish
    stop: str | None
    """The client's stop string that ended it."""
    ids: Sequence[int]
    log_probs: Sequence[float]


@dataclass(slots=True)
class ChatReply:
    """The answer to a request. A stream starts before it has any choices."""

    id: str
    created: int
    model: str
    prompt_tokens: int
    tokenizer: Any
    choices: list[Choice] = field(default_factory=list)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(choice.ids) for choice in self.choices)


class Exchange(Protocol):
    """An accepted request, on its way to a reply."""

    reply: ChatReply

    async def sample(self) -> None:
        """Fill in the reply's choices."""

    def deliver(self) -> None:
        """Record the reply, which is about to be written to the client."""

    def abandon(self) -> None:
        """The client did not get the reply, so it is not to be trained."""


class Account(Protocol):
    """What an API key gives access to."""

    model: str
    context_length: int
    ignore_fields: Collection[str]

    def accept(self, request: ChatRequest) -> Exchange:
        """Raise ``Refusal`` for whatever is known to be wrong before sampling."""

    def count_tokens(self, request: ChatRequest) -> int:
        """The length of the request's prompt."""

    def recall(self, reply_id: str) -> list[Message] | None:
        """The conversation that ends with an earlier reply."""
