"""What the author of an environment writes: one episode, in messages. No tokens and no batches."""

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol, TypeAlias

from llm_data.chat.messages import Message, Schema, copy_messages
from llm_envs.rewards.rubric import as_reward

Messages: TypeAlias = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""Messages in OpenAI form. A string is one message from the user."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """One entry of an environment's data. Each episode gets a copy of its own.

    Attributes:
        messages: the entry's conversation, which is empty if it has only columns.
        info: the other columns. Rewards receive it and ``batch.info`` keeps it, with what the episode adds.
        tools: schemas that came with the entry.
        seed: for an episode's own random choices. A group shares it, so that its episodes start alike.
    """

    messages: list[Message]
    info: dict[str, Any]
    _: KW_ONLY
    tools: list[Schema] | None = None
    seed: int = 0


@dataclass(frozen=True, slots=True)
class Step:
    """An episode's answer to a reply.

    Attributes:
        messages: what the model sees next: a message, a list of them, or a string from the user. Only a
            step that is done may have none.
        reward: the reward for this turn.
        done: whether the episode ends here.
    """

    messages: Messages = ()
    _: KW_ONLY
    reward: float | None = None
    done: bool = False


class Episode(Protocol):
    """One conversation. A class needs these two methods, and need not inherit from this one.

    Either may be async; a sync one runs in a thread. An episode may also have ``tools``, a list of schemas
    or typed functions to show the model, and a ``close()``, which is called however the episode ends.
    """

    def reset(self, prompt: Prompt) -> Messages | Awaitable[Messages]:
        """The opening messages for ``prompt``: a message, a list of them, or a string from the user."""

    def step(self, reply: Message) -> Step | Awaitable[Step]:
        """React to the model's ``reply``, which has ``content`` and, if it called tools, ``tool_calls``."""


def as_messages(messages: Messages) -> list[Message]:
    """Checked copies."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    return copy_messages([messages] if isinstance(messages, Mapping) else messages)


def opening_messages(returned: Any) -> list[Message]:
    """What ``reset`` returned, checked."""
    if returned is None or not (messages := as_messages(returned)):
        raise ValueError(f"reset must return the opening messages, not {returned!r}")
    return messages


def unpack_step(step: Any) -> tuple[list[Message], float | None, bool]:
    """What ``step`` returned, checked."""
    if not isinstance(step, Step):
        raise TypeError(f"step must return a Step(messages, reward=..., done=...), not {step!r:.80}")
    messages = as_messages(() if step.messages is None else step.messages)
    if not messages and not step.done:
        raise ValueError("step returned no messages and is not done, so the model has nothing to reply to")
    return messages, as_reward(step.reward), bool(step.done)
