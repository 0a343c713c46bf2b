"""An environment: prompts, a kind of episode to play on them, rewards and limits."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from llm_data.chat.messages import clone, plain
from llm_data.chat.parsing import Parser
from llm_envs.calling import describe
from llm_envs.environments.prompts import Source, read_prompts
from llm_envs.environments.protocol import Episode, Prompt
from llm_envs.rewards.rubric import Rewards, Rubric

logger = logging.getLogger("llm_envs")


@dataclass(frozen=True)
class Limits:
    """When an episode is cut short, and the finish reason that it then gets. None is no limit.

    Args:
        turns: replies. ``Finish.TURNS``.
        tokens: sampled tokens, over all replies. ``Finish.LENGTH``.
        context: tokens in a row, if fewer than the policy allows. ``Finish.CONTEXT``.
        seconds: from reset to the last step, waiting for the policy included. ``Finish.TIME``.
    """

    turns: int | None = 32
    tokens: int | None = None
    context: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            kinds = (int, float) if name == "seconds" else (int,)
            if limit is not None and not (isinstance(limit, kinds) and limit > 0):
                raise ValueError(
                    f"Limits.{name} must be a positive {kinds[-1].__name__} or None, not {limit!r}"
                )


class TranscriptOptions(TypedDict, total=False):
    """Passed on to each episode's ``Transcript``."""

    append_only: bool
    template_options: Mapping[str, Any]
    parser: Parser


class Env:
    """What a collector plays.

    Args:
        prompts: a list, a file or a ``datasets`` data set. A prompt is a string, a list of messages, or a
            dict of "messages" and other columns, which become its info.
        episode: makes a new ``Episode`` when called with no arguments, as its class does.
        reward: a function ``reward(messages, info)``, a ``Reward``, a list of them, or a dict by name.
        limits: on each episode's turns, tokens and time.

    Attributes:
        failures: how often each reward, and "episode", has failed in this process. The episodes are unscored.
    """

    def __init__(
        self,
        prompts: Source,
        episode: Callable[[], Episode],
        reward: Rewards = (),
        *,
        limits: Limits | None = None,
        **transcript: Unpack[TranscriptOptions],
    ) -> None:
        if unknown := sorted(set(transcript) - set(TranscriptOptions.__annotations__)):
            hint = "Limits are given as limits=Limits(turns=..., tokens=..., context=..., seconds=...)."
            raise TypeError(f"{type(self).__name__} has no argument {unknown[0]!r}. {hint}")
        if not callable(episode):
            raise TypeError("episode must make a new Episode at each call: pass the class, not an instance")
        self.prompts = read_prompts(prompts)
        self.episode = episode
        self.rubric = Rubric(reward)
        self.limits = limits or Limits()
        self.transcript_options = transcript
        self.failures: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self.prompts)

    def prompt(self, position: int, seed: int = 0) -> Prompt:
        """A copy of one prompt, which its episode may change."""
        prompt = self.prompts[position]
        tools = prompt.tools and plain(prompt.tools)
        return Prompt(list(map(clone, prompt.messages)), copy.deepcopy(prompt.info), tools, seed)

    def count_failure(self, name: str, error: BaseException) -> None:
        """Count a failure, and log the 1st, 10th, 100th and so on, the first with its traceback."""
        self.failures[name] += 1
        count = self.failures[name]
        if str(count).rstrip("0") == "1":
            message = "%r failed, which leaves an episode unscored (%d so far). %s"
            logger.warning(message, name, count, describe(error), exc_info=error if count == 1 else None)
