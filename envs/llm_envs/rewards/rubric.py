"""Several rewards at once.

An episode's reward is the weighted sum of its parts, its turns' rewards included. A part that gives None
does not apply, and adds nothing. A part that fails leaves the whole episode unscored.
"""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from llm_data.chat.messages import Message
from llm_envs.calling import call

_LARGEST = 1e30


@dataclass(frozen=True)
class Reward:
    """``function(messages, info) -> float | None``, sync or async, called once an episode.

    The messages end with the model's last reply. The name is by default the function's.
    """

    function: Callable[..., Any]
    weight: float = 1.0
    name: str = ""

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"A reward must be a function of (messages, info), not {self.function!r:.80}")
        if not math.isfinite(self.weight):
            raise ValueError(f"A reward's weight must be finite, not {self.weight}")


class TurnReward(Reward):
    """Called for each reply, with the messages up to it. The value also goes to ``batch.turns.reward``."""


class GroupReward(Reward):
    """``function(conversations, infos)`` gives one value for each episode of a group, as a judge does."""


Rewards: TypeAlias = (
    Callable[..., Any]
    | Reward
    | Sequence[Callable[..., Any] | Reward]
    | Mapping[str, Callable[..., Any] | Reward]
)


@dataclass(slots=True)
class Outcome:
    """One episode as rewards see it, and what they have made of it so far."""

    info: dict[str, Any]
    messages: list[Message] = field(default_factory=list)
    """Empty if the episode cannot be scored."""
    replies: list[int] = field(default_factory=list)
    """Which of the messages the policy wrote."""
    turn_rewards: list[float | None] = field(default_factory=list)
    parts: dict[str, float] = field(default_factory=dict)
    """Before weighting."""
    total: float | None = None
    errors: dict[str, Exception] = field(default_factory=dict)

    def add_turn(self, reply: int) -> None:
        self.replies.append(reply)
        self.turn_rewards.append(None)

    def add(self, name: str, value: float | None, weight: float = 1.0, turn: int | None = None) -> None:
        if value is not None:
            self.parts[name] = self.parts.get(name, 0.0) + value
            self.total = (self.total or 0.0) + weight * value
            if turn is not None:
                self.turn_rewards[turn] = (self.turn_rewards[turn] or 0.0) + weight * value


class Rubric:
    """An environment's rewards."""

    def __init__(self, rewards: Rewards | None) -> None:
        self._is_bare = callable(rewards)
        named = _named(() if rewards is None else rewards)
        self.per_group = [reward for reward in named if isinstance(reward, GroupReward)]
        self._per_episode = [reward for reward in named if not isinstance(reward, GroupReward)]

    def __len__(self) -> int:
        return len(self.per_group) + len(self._per_episode)

    def shows_parts(self, outcome: Outcome) -> bool:
        """Whether the parts say more than the total does."""
        return len(outcome.parts) > (1 if self._is_bare or list(outcome.parts) == ["step"] else 0)

    async def score_episode(self, outcome: Outcome) -> None:
        asks = [
            (reward, turn)
            for reward in self._per_episode
            for turn in (range(len(outcome.replies)) if isinstance(reward, TurnReward) else [None])
        ]
        jobs = [_ask(reward, outcome, turn) for reward, turn in asks]
        values = [await jobs[0]] if len(jobs) == 1 else await asyncio.gather(*jobs)
        # Added in a fixed order, so that the sum does not depend on which finished first.
        for (reward, turn), value in zip(asks, values, strict=True):
            outcome.add(reward.name, value, reward.weight, turn)

    async def score_group(self, outcomes: Sequence[Outcome]) -> None:
        outcomes = [outcome for outcome in outcomes if outcome.messages and not outcome.errors]
        for reward in self.per_group if outcomes else ():
            conversations = [[dict(message) for message in outcome.messages] for outcome in outcomes]
            try:
                given = await call(reward.function, conversations, [outcome.info for outcome in outcomes])
                values = [as_reward(value) for value in given]
                if len(values) != len(outcomes):
                    raise ValueError(f"gave {len(values)} values for {len(outcomes)} episodes")
            except Exception as error:
                for outcome in outcomes:
                    outcome.errors[reward.name] = error
            else:
                for outcome, value in zip(outcomes, values, strict=True):
                    outcome.add(reward.name, value, reward.weight)


async def _ask(reward: Reward, outcome: Outcome, turn: int | None) -> float | None:
    messages = outcome.messages if turn is None else outcome.messages[: outcome.replies[turn] + 1]
    try:
        return as_reward(await call(reward.function, [dict(message) for message in messages], outcome.info))
    except Exception as error:
        outcome.errors[reward.name] = error
        return None


def _named(rewards: Rewards) -> list[Reward]:
    entries: list[tuple[str, Any]]
    if isinstance(rewards, Mapping):
        entries = list(rewards.items())
    else:
        entries = [("", entry) for entry in (rewards if isinstance(rewards, list | tuple) else [rewards])]
    named: dict[str, Reward] = {}
    for key, entry in entries:
        reward = entry if isinstance(entry, Reward) else Reward(entry)
        name = key or reward.name or getattr(reward.function, "__name__", type(reward.function).__name__)
        if name in named and (key or reward.name):
            raise ValueError(f"Two rewards are named {name!r}")
        name = f"{name}_{len(named)}" if name in named else name
        kind = next(kind for kind in (TurnReward, GroupReward, Reward) if isinstance(reward, kind))
        named[name] = kind(reward.function, reward.weight, name)
    return list(named.values())


def as_reward(value: Any) -> float | None:
    """A finite number or None. A bool, a NumPy scalar and a tensor of one element are numbers."""
    if value is None:
        return None
    if not hasattr(value, "__float__"):
        raise TypeError(f"a reward must be a number or None, not {value!r:.80}")
    if not abs(number := float(value)) <= _LARGEST:
        raise ValueError(f"a reward must be finite and of a size that float32 can sum, not {number}")
    return number
