"""What the Gymnasium and OpenEnv adapters share: observations as messages, and replies as actions."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from llm_data.chat.images import Fetch
from llm_data.chat.messages import Message, plain
from llm_data.chat.parsing import Parser
from llm_data.chat.reasoning import split_reasoning
from llm_envs.environments.env import Limits
from llm_envs.environments.prompts import Source
from llm_envs.environments.protocol import Messages, Prompt, Step, as_messages


class EnvOptions(TypedDict, total=False):
    """The keyword arguments of ``Env``.

    Attributes:
        limits: on each episode's turns, tokens and time. By default, 32 turns.
        append_only: never rewrite earlier turns, so that an episode stays one row.
        template_options: variables for the chat template, such as ``enable_thinking``.
        parser: turns the text of a reply into a message.
        fetch: takes an image's remote URL and gives its bytes.
    """

    limits: Limits | None
    append_only: bool
    template_options: Mapping[str, Any] | None
    parser: Parser | None
    fetch: Fetch | None


@dataclass(frozen=True)
class Translation:
    """Replies to actions, and observations to messages."""

    action: Callable[[str], Any] | None
    observation: Callable[[Any], Messages] | None

    def opening(self, prompt: Prompt, observation: Any) -> list[Message]:
        """Many templates need roles to alternate, so the observation joins a last message from the user."""
        before, shown = list(prompt.messages), self._messages(observation)
        pair = before[-1:] + shown[:1]
        if [message["role"] for message in pair] == ["user", "user"]:
            parts = [*_parts(before.pop()), "\n\n", *_parts(shown[0])]
            shown[:1] = as_messages({"role": "user", "content": parts})
        return before + shown

    def action_of(self, reply: Message) -> Any:
        answer = split_reasoning(reply["content"])[1].strip()
        return self.action(answer) if self.action else answer

    def step(self, observation: Any, reward: Any, done: bool) -> Step:
        return Step(() if done else self._messages(observation), reward=reward, done=done)

    def _messages(self, observation: Any) -> list[Message]:
        if self.observation is not None:
            return as_messages(self.observation(observation))
        if getattr(observation, "dtype", None) == "uint8" and observation.shape[2:] == (3,):
            return as_messages({"role": "user", "content": [{"type": "image", "image": observation}]})
        is_text = isinstance(observation, str)
        return as_messages(observation if is_text else json.dumps(plain(observation), ensure_ascii=False))


def _parts(message: Message) -> list[Any]:
    return [message["content"]] if isinstance(message["content"], str) else list(message["content"])


def seeded(prompts: Source | int) -> Source:
    """A number of tasks is that many seeds."""
    return [{"seed": seed} for seed in range(prompts)] if isinstance(prompts, int) else prompts


def seed_of(prompt: Prompt) -> int:
    """The prompt's own seed, or its group's. NumPy's older generators take only 32 bits."""
    return int(prompt.info["seed"]) if prompt.info.get("seed") is not None else prompt.seed % 2**32


def refused(error: ValueError) -> Step:
    """The step for a reply that is not an action. The model sees the error, and may try again."""
    return Step(f"Error: {error}")
