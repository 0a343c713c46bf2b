"""``check_env``: what an environment gets wrong, found before a model is loaded."""

import asyncio
import copy
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Self

from llm_data.chat.messages import Message, Schema, clone, copy_messages, text_of, tool_call, tool_schemas
from llm_data.chat.template import template_for
from llm_data.chat.transcript import Transcript, names_all
from llm_data.record.fields import Finish
from llm_envs.environments.dialogue import Draw
from llm_envs.environments.env import Env, Limits
from llm_envs.environments.episode_run import EpisodeRun, new_run
from llm_envs.environments.prompts import copy_prompt
from llm_envs.policies.protocol import Reply, Sampling
from llm_envs.rewards.rubric import EPISODE, Outcome
from llm_envs.threads.calling import describe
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
    opening: list[Message]
    problems: list[str]


class _ScriptedDialogue:
    """A ``Dialogue`` that gives one text as every reply, and notes what is wrong with the answers to it."""

    out_of_tokens, prompt_length, context_length, sampling = False, 0, sys.maxsize, Sampling()

    def __init__(self, env: Env, tokenizer: Any, text: str) -> None:
        self._env, self.tokenizer, self._text = env, tokenizer, text
        self.opening: list[Message] = []
        self.messages: list[Message] = []
        self.problems: list[str] = []
        self.replies: list[Reply] = []
        self.template_options = env._transcript_options["template_options"] or {}

    def branch(self, draw: Draw | None = None) -> Self:
        """An agent writes its own history, so what would be a problem in a step is not noted."""
        child = copy.copy(self)
        child.messages, child.problems = list(self.messages), []
        return child

    def open(self, messages: list[Message], tools: Any, options: Mapping[str, Any] | None = None) -> None:
        messages = copy_messages(messages)
        self.opening, self.messages = list(map(clone, messages)), list(messages)
        self._tools = tool_schemas(tools)
        self._script = _script(self._text, self._tools)

    async def sample(self) -> Finish:
        if self.tokenizer is not None:
            _render(self._env, self.tokenizer, self.messages, self._tools)
        return Finish.STOP

    def add_reply(self) -> tuple[Message, int]:
        reply, last = next(self._script), self.messages[-1]
        if last["role"] == "assistant" and "tool_calls" not in last:  # A prefill starts the reply.
            reply = reply | {"content": self.messages.pop()["content"] + reply["content"]}
        self.messages.append(clone(reply))
        return clone(reply), len(self.messages) - 1

    def add_messages(self, messages: list[Message]) -> None:
        self.problems += _step_problems(self.messages, messages)
        self.messages += copy_messages(messages)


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
    methods = () if env._run_type else ("reset", "step")
    if missing := [name for name in methods if not callable(getattr(first, name, None))]:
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
            if name != EPISODE:
                effect = "episodes unscored" if trial.outcome.failed else "that part out"
                yield f"the reward {name!r} failed, which leaves {effect} ({describe(error)})."
    if any(trial.opening != group[0].opening for trial in group if trial.opening):
        yield "reset gives different openings, so a group's rewards do not compare. Draw from prompt.seed."
    elif not any(trial.problems for trial in group) and group[-1].outcome.total != twin_of_last.outcome.total:
        yield "the same replies got different rewards. Look for chance, or for state that episodes share."


async def _play(env: Env, tokenizer: Any, position: int, text: str, timeout: float) -> _Trial:
    prompt, dialogue = copy_prompt(env.prompts[position], 0), _ScriptedDialogue(env, tokenizer, text)
    run = new_run(env, prompt, dialogue, Limits(turns=env.limits.turns or _MOST_TURNS, seconds=timeout))
    deadline = asyncio.timeout(2 * timeout)  # Limits.seconds does not cover close and the rewards.
    try:
        async with deadline:
            await run.run()
        error = run.outcome.errors.get(EPISODE)
    except Exception as raised:
        error = raised
    problems = dialogue.problems
    if run.finish == Finish.TIME or deadline.expired():
        problems.append(f"{_activity(run, dialogue)} did not return in {timeout} s.")
    elif error is not None:
        problems.append(f"{_activity(run, dialogue)} failed ({describe(error)}).")
    elif run.finish == Finish.TURNS and env.limits.turns is None:
        problems.append(f"an episode went on for {_MOST_TURNS} turns, and has no turn limit.")
    return _Trial(run.outcome, dialogue.opening, [*problems, *_info_problems(prompt.info)])


def _activity(run: EpisodeRun, dialogue: _ScriptedDialogue) -> str:
    """What the run was doing when it failed or hung."""
    if run.phase == "step":
        return f"step, given the reply {text_of(dialogue.messages[-1])[:20]!r},"
    return {"reply": "rendering", "agent": "the agent", "reward": "a reward"}.get(run.phase, run.phase)


def _render(env: Env, tokenizer: Any, messages: list[Message], tools: list[Schema] | None) -> None:
    """Raise what a rollout would. In a rollout a tool call is sampled text, which any template can show."""
    template = template_for(tokenizer, tools, env._transcript_options.get("template_options"))
    if tools and not template.shows_tools and not names_all(messages, tools):
        raise template.error("never shows the model its tools, and no message describes them")
    if not template.most_calls:
        messages = [{"role": "assistant", "content": "a call"} if "tool_calls" in m else m for m in messages]
    Transcript(tokenizer, messages, tools if template.shows_tools else None, **env._transcript_options)


def _script(text: str, tools: list[Schema] | None) -> Iterator[Message]:
    """The same text at every turn. If the text is empty, each tool is called once first."""
    for number, tool in enumerate(tools if tools and not text else ()):
        function = tool.get("function", tool)
        arguments = {
            name: kind.get("enum", [_EXAMPLES.get(str(kind.get("type")), "text")])[0]
            for name, kind in function.get("parameters", {}).get("properties", {}).items()
        }
        calls = [tool_call(function["name"], arguments) | {"id": f"check{number:04}"}]
        yield {"role": "assistant", "content": "", "tool_calls": calls}
    yield from repeat({"role": "assistant", "content": text})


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
