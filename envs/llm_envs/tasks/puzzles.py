"""Countdown: combine given numbers to reach a target."""

import ast
import random
import re
from typing import Any

from llm_data.chat.messages import Message
from llm_envs.environments.chat import ChatEnv
from llm_envs.rewards.rubric import Reward
from llm_envs.rewards.text import final_answer
from llm_envs.tools.arithmetic import evaluate, parse

_ANSWER = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_ALLOWED = (ast.BinOp, ast.Constant, ast.Add, ast.Sub, ast.Mult, ast.Div)
_QUESTION = (
    "Make {target} from the numbers {numbers}. Use each number exactly once, with + - * / and brackets. "
    "Give the expression in tags, such as <answer>(1 + 2) * 3</answer>."
)


def countdown(size: int = 1000, *, numbers: int = 4, seed: int = 0, **options: Any) -> ChatEnv:
    """Solvable puzzles. The reward is 0.1 for an answer in tags, and 0.9 more if it is right.

    Args:
        size: how many puzzles.
        numbers: how many numbers a puzzle gives.
        seed: decides the puzzles.
        **options: keywords of ``ChatEnv``, which replace the task's own.
    """
    if numbers < 2:
        raise ValueError(f"A puzzle needs at least 2 numbers, not {numbers}")
    rng = random.Random(seed)
    rewards = [Reward(reaches_target, weight=0.9), Reward(has_answer_tags, weight=0.1)]
    defaults: dict[str, Any] = {"reward": rewards}
    return ChatEnv([_puzzle(rng, numbers) for _ in range(size)], **defaults | options)


def _puzzle(rng: random.Random, count: int) -> dict[str, Any]:
    """Built from its solution, with a whole number from 1 to 999 at every step."""
    numbers = [rng.randint(1, 50) for _ in range(count)]
    solution, target = str(numbers[0]), numbers[0]
    for number in numbers[1:]:
        results = {"+": target + number, "-": target - number, "*": target * number}
        results["/"] = 0 if target % number else target // number
        sign = rng.choice([sign for sign, result in results.items() if 0 < result < 1000])
        solution, target = f"({solution} {sign} {number})", results[sign]
    rng.shuffle(numbers)
    question = _QUESTION.format(target=target, numbers=", ".join(map(str, numbers)))
    return {"messages": question, "numbers": numbers, "target": target, "solution": solution[1:-1]}


def has_answer_tags(messages: list[Message], info: dict[str, Any]) -> float:
    return float(_ANSWER.search(final_answer(messages)) is not None)


def reaches_target(messages: list[Message], info: dict[str, Any]) -> float:
    answers = _ANSWER.findall(final_answer(messages))
    try:
        tree = parse(answers[-1].partition("=")[0] if answers else "")
        value = evaluate(tree)
    except ValueError:
        return 0.0
    nodes = list(ast.walk(tree))
    used = sorted(evaluate(node) for node in nodes if isinstance(node, ast.Constant))
    is_legal = all(isinstance(node, _ALLOWED) for node in nodes) and used == sorted(info["numbers"])
    return float(is_legal and value == info["target"])
