"""``check_env``: what an environment gets wrong, found before a model is loaded."""

import asyncio
import copy
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

from llm_data.chat.messages import Message, Schema, tool_call, tool_schemas
from llm_data.chat.template import template_for
from llm_data.chat.transcript import Transcript
from llm_envs.environments.env import Env
from llm_envs.environments.prompts import copy_prompt
from llm_envs.environments.protocol import opening_messages, unpack_step
from llm_envs.rewards.rubric import STEP, Outcome
from llm_envs.threads.calling import call, describe
from llm_envs.threads.loop import run

# An untrained model writes all of these.
_AWKWARD_REPLIES = (
    "I think the answer is 42.",
    "",
    '<think>\nHm, 1/0 or -3.5e99 \N{EM DASH} {"n":',
    "word " * 400,
)
_EXAMPLES = {"string": "text", "integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}
_MOST_TURNS = 64


@dataclass
class _Trial:
    """One episode, played with scripted replies."""

    outcome: Outcome
    opening: list[Message] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def check_env(
    env: Env,
    tokenizer: Any = None,
    *,
    replies: Sequence[str] = (),
    max_prompts: int = 3,
    timeout: float = 30.0,
) -> list[str]:
    """Play a few episodes with scripted replies, and give one sentence for each problem. Empty is good.

    It runs the real episodes, tools and rewards, with whatever effects they have.

    Args:
        env: the environment.
        tokenizer: also check that its chat template can express the conversations.
        replies: replies to try beside the awkward ones. Include a right answer to the first prompt, to
            check that it is rewarded differently from a wrong one.
        max_prompts: how many prompts to try, from the first.
        timeout: after this many seconds, an episode counts as hung.
    """
    return run(_check(env, tokenizer, replies, min(max_prompts, len(env)), timeout))


async def _check(env: Env, tokenizer: Any, replies: Sequence[str], prompts: int, timeout: float) -> list[str]:
    first = env._episode()
    if missing := [name for name in ("reset", "step") if not callable(getattr(first, name, None))]:
        return [f"The episode has no method {name!r}." for name in missing]
    if env._episode() is first:
        return ["The episode factory gives the same object each time, so a group's episodes would share it."]
    problems: dict[str, int] = {}
    trials: list[_Trial] = []
    for position in range(prompts):
        scripts = [*replies, *_AWKWARD_REPLIES, _AWKWARD_REPLIES[0]]
        group = await asyncio.gather(*(_play(env, tokenizer, position, text, timeout) for text in scripts))
        await env._rubric.score_group([trial.outcome for trial in group])
        for problem in _group_problems(group, group[len(replies)]):
            problems.setdefault(problem, position)
        trials += group
    found = [f"Prompt {position}: {problem}" for problem, position in problems.items()]
    totals = {trial.outcome.total for trial in trials}
    if not found and totals == {None}:
        found.append("No episode got a reward, from a step or from a reward function.")
    elif not found and replies and len(totals) == 1:
        found.append(f"Every reply got the reward {totals.pop()}, so there is nothing to learn from.")
    return found


def _group_problems(group: list[_Trial], twin_of_last: _Trial) -> Iterator[str]:
    for trial in group:
        yield from trial.problems
        for name, error in trial.outcome.errors.items():
            yield f"the reward {name!r} failed, which leaves episodes unscored ({describe(error)})."
    if any(trial.opening != group[0].opening for trial in group if trial.opening):
        yield "reset gives different openings, so a group's rewards do not compare. Draw from prompt.seed."
    elif not any(trial.problems for trial in group) and group[-1].outcome.total != twin_of_last.outcome.total:
        yield "the same replies got different rewards. Look for chance, or for state that episodes share."


async def _play(env: Env, tokenizer: Any, position: int, text: str, timeout: float) -> _Trial:
    prompt, episode = copy_prompt(env.prompts[position], 0), env._episode()
    trial, doing = _Trial(Outcome(prompt.info)), "reset"
    deadline = asyncio.timeout(timeout)
    try:
        async with deadline:
            messages = opening_messages(await call(episode.reset, prompt))
            trial.opening = copy.deepcopy(messages)
            tools = tool_schemas(getattr(episode, "tools", None)) or prompt.tools
            for written in islice(_script(text, tools), env.limits.turns or _MOST_TURNS):
                if tokenizer is not None:
                    doing = "rendering"
                    _render(env, tokenizer, messages, tools)
                messages, reply = _with_prefill(messages, written)
                doing = f"step, given the reply {reply['content'][:20]!r},"
                trial.outcome.messages = messages = [*messages, reply]
                trial.outcome.add_turn(len(messages) - 1)
                added, reward, done = unpack_step(await call(episode.step, copy.deepcopy(reply)))
                trial.outcome.add(STEP, reward, turn=-1)
                trial.problems += _step_problems(messages, [] if done else added)
                if done:
                    break
                messages = [*messages, *added]
            else:
                if env.limits.turns is None:
                    trial.problems.append(
                        f"an episode went on for {_MOST_TURNS} turns, and has no turn limit."
                    )
            doing = "a reward"
            await env._rubric.score_episode(trial.outcome)
            trial.problems += _info_problems(prompt.info)
    except Exception as error:
        cause = f"did not return in {timeout} s" if deadline.expired() else f"failed ({describe(error)})"
        trial.problems.append(f"{doing} {cause}.")
    if hasattr(episode, "close"):
        try:
            await asyncio.wait_for(call(episode.close), timeout)
        except Exception as error:
            trial.problems.append(f"close failed ({describe(error)}).")
    return trial


def _with_prefill(messages: list[Message], reply: Message) -> tuple[list[Message], Message]:
    """As in a rollout, a last message from the assistant becomes the start of the reply."""
    if messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
        return messages, reply
    return messages[:-1], reply | {"content": messages[-1]["content"] + reply["content"]}


def _render(env: Env, tokenizer: Any, messages: list[Message], tools: list[Schema] | None) -> None:
    """Raise what a rollout would. There a call is the model's own text, which any template can write."""
    template = template_for(tokenizer, tools, env._transcript_options.get("template_options"))
    if tools and not template.shows_tools:
        described = " ".join(message["content"] for message in messages if message["role"] != "tool")
        if any(tool.get("function", tool)["name"] not in described for tool in tools):
            raise template.error("never shows the model its tools, and no message describes them")
    if not template.most_calls:
        messages = [{"role": "assistant", "content": "a call"} if "tool_calls" in m else m for m in messages]
    Transcript(tokenizer, messages, tools if template.shows_tools else None, **env._transcript_options)


def _script(text: str, tools: list[Schema] | None) -> Iterator[Message]:
    """The same text at every turn. The awkward script that is empty first calls each tool."""
    for number, tool in enumerate(tools if tools and not text else ()):
        function = tool.get("function", tool)
        arguments = {
            name: kind.get("enum", [_EXAMPLES.get(str(kind.get("type")), "text")])[0]
            for name, kind in function.get("parameters", {}).get("properties", {}).items()
        }
        calls = [tool_call(function["name"], arguments) | {"id": f"check{number:04}"}]
        yield {"role": "assistant", "content": "", "tool_calls": calls}
    yield from cycle([{"role": "assistant", "content": text}])


def _step_problems(history: list[Message], added: list[Message]) -> Iterator[str]:
    if len(added) > len(history) and added[0] == history[0]:
        yield "step returns the whole conversation. Return only the new messages."
    elif added and added[0]["role"] == "assistant":
        yield "step returns an assistant message straight after the reply. The reply is added for you."
    elif added and added[0]["role"] == "tool" and not history[-1].get("tool_calls"):
        yield "step returns a tool result for a reply that called no tool."


def _info_problems(info: dict[str, Any]) -> Iterator[str]:
    for name, value in info.items():
        try:
            json.dumps(value, default=lambda array: array.tolist())
        except (TypeError, ValueError, AttributeError):
            yield f"info[{name!r}] is not JSON, so batch.info would keep only its text."
