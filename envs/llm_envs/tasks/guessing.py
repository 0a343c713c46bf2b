"""A guessing game of several turns: find a number from hints of higher and lower."""

import random
import re
from typing import Any

from llm_data.chat.messages import Message
from llm_envs.environments.env import Env, Limits
from llm_envs.environments.protocol import Prompt, Step
from llm_envs.rewards.text import final_answer


class GuessingGame:
    """One game. The prompt's columns are "secret" and "highest"."""

    async def reset(self, prompt: Prompt) -> str:
        self._secret = prompt.info["secret"]
        return f"I am thinking of a whole number from 1 to {prompt.info['highest']}. Reply with your guess."

    async def step(self, reply: Message) -> Step:
        numbers = re.findall(r"(?<!\d)\d{1,18}(?!\d)", final_answer([reply]))
        if not numbers:
            return Step("That is not a number. Reply with your guess.", reward=0.0)
        guess = int(numbers[-1])
        if guess == self._secret:
            return Step(reward=1.0, done=True)
        return Step(f"{'Higher' if guess < self._secret else 'Lower'} than {guess}. Guess again.", reward=0.0)


def guessing_game(size: int = 1000, *, highest: int = 20, seed: int = 0, **options: Any) -> Env:
    """Find a number from hints, in just enough turns to bisect. The reward is 1 for the right guess.

    Args:
        size: how many games.
        highest: the secret is from 1 to this.
        seed: decides the secrets.
        **options: keywords of ``Env``, which replace the task's own.
    """
    if highest < 1:
        raise ValueError(f"highest must be at least 1, not {highest}")
    rng = random.Random(seed)
    prompts = [{"secret": rng.randint(1, highest), "highest": highest} for _ in range(size)]
    defaults: dict[str, Any] = {"limits": Limits(turns=highest.bit_length())}
    return Env(prompts, GuessingGame, **defaults | options)
