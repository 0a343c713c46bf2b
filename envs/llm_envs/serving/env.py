"""``AgentEnv``: episodes that an agent drives, by calling the endpoint."""

import asyncio
import functools
import os
import shutil
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

from llm_data.arguments import list_of, require_call
from llm_data.chat.images import Fetch, image_urls, inlined
from llm_data.chat.messages import plain
from llm_data.chat.parsing import Parser
from llm_data.extras import require
from llm_data.record.fields import Finish
from llm_data.timing import stage
from llm_envs.environments.dialogue import BranchingDialogue
from llm_envs.environments.env import Env, Limits
from llm_envs.environments.episode_run import EpisodeErrors, EpisodeRun
from llm_envs.environments.prompts import Source
from llm_envs.rewards.rubric import Rewards, TurnReward
from llm_envs.serving.agents import Agent, Endpoint, RunningAgent
from llm_envs.serving.processes import arguments
from llm_envs.serving.rules import Rules
from llm_envs.serving.server import Server
from llm_envs.serving.session import Session
from llm_envs.serving.shared_keys import check_key
from llm_envs.threads.calling import call

RESULT = "agent_result"

_WRAP_UP_SECONDS = 5.0
_servers: dict[tuple[asyncio.AbstractEventLoop, str], tuple[Server, asyncio.Task[None]]] = {}
_agent_limits: "weakref.WeakKeyDictionary[Env, asyncio.Semaphore]" = weakref.WeakKeyDictionary()
"""Each environment's ``max_agents``. It cannot hold the semaphore itself, since it must pickle."""


class _AgentRun(EpisodeRun):
    """The episode loop with the roles reversed: the agent asks for each reply."""

    _env: "AgentEnv"
    _dialogue: BranchingDialogue

    async def run(self) -> None:
        env, self.branches = self._env, []
        self._server = await _server(env._host)
        if env not in _agent_limits:
            _agent_limits[env] = asyncio.Semaphore(env._max_agents)
        async with _agent_limits[env]:
            await super().run()

    async def _converse(self, episode: RunningAgent) -> Finish:
        env, outcome, self.phase = self._env, self.outcome, "agent"
        if not callable(env._agent) and not shutil.which(env._agent[0], path=env._environ.get("PATH")):
            raise FileNotFoundError(f"The agent's command {env._agent[0]!r} is not a program on this machine")
        if image_urls(messages := self._prompt.messages):  # The endpoint would refuse a path or a URL.
            with EpisodeErrors():
                messages[:] = await call(inlined, messages, env._transcript_options["fetch"])
        session = Session(self._dialogue, self._limits, env._rules)
        endpoint = Endpoint(self._server.url, session.model)
        session.check = functools.partial(check_key, endpoint.api_key, self._server.accounts)
        self._server.accounts[endpoint.api_key] = session
        outcome.info[RESULT] = None
        agent = asyncio.ensure_future(episode.play(self._prompt, endpoint))
        try:
            with stage("env"):
                await self._watch(agent, session)
        finally:
            agent.cancel()
            del self._server.accounts[endpoint.api_key]
            self.branches = session.close()
            for branch in self.branches:
                outcome.add_turn(branch.index)
        return self._ending(agent, session)

    async def _watch(self, agent: asyncio.Future[Any], session: Session) -> None:
        """Wait until the agent ends, or is to be ended."""
        while not agent.done() and not session.stopped.done():
            # An agent that hangs up on every reply is never idle and uses no turns, so that is timed too.
            left = self._env._idle_seconds - session.idle_seconds
            if left <= 0 or session.undelivered_seconds >= self._env._idle_seconds:
                return
            await asyncio.wait([agent, session.stopped], timeout=left, return_when=asyncio.FIRST_COMPLETED)
        if not agent.done() and isinstance(session.stopped.result(), Finish):
            await asyncio.wait([agent], timeout=_WRAP_UP_SECONDS)  # It got an error, and may yet return.

    def _ending(self, agent: asyncio.Future[Any], session: Session) -> Finish:
        error = None
        if agent.done():
            error = RuntimeError("The agent was cancelled") if agent.cancelled() else agent.exception()
        stopped = session.stopped.result() if session.stopped.done() else None
        if isinstance(stopped, Exception):
            raise stopped
        limit = stopped or (Finish.CONTEXT if session.is_full else None if agent.done() else Finish.TIME)
        with EpisodeErrors():
            if agent.done() and error is None:
                plain(agent.result())  # It has to go into batch.info.
                self.outcome.info[RESULT] = agent.result()
            if limit is not None:  # An agent usually raises at a limit, and is scored all the same.
                return limit
            if error is not None:
                raise error
            if not self.branches:
                raise RuntimeError(
                    "The agent ended without a reply from the endpoint. Does it use its URL and key?"
                )
        return self.branches[-1].finish

    def _show_conversation(self) -> None:
        branches = self.branches or []
        self.outcome.messages = branches[-1].dialogue.messages
        if any(isinstance(reward, TurnReward) for reward in self._env._rubric._per_episode.values()):
            self.outcome.turn_messages = [branch.dialogue.messages for branch in branches]


async def _server(host: str) -> Server:
    """One server serves all the episodes of a process. It starts with the first, and is never stopped."""
    key = asyncio.get_running_loop(), host
    if key not in _servers:
        server = Server(host)
        _servers[key] = server, asyncio.create_task(server.start())
    server, starting = _servers[key]
    await asyncio.shield(starting)
    return server


class AgentEnv(Env):
    """An existing agent plays each episode, against an endpoint that samples from the policy and records.

    Args:
        prompts: a list, a file, a data set, or whatever else ``read_chats`` takes or gives. A prompt is a
            string, a list of messages, or a record, whose columns become its info.
        agent: ``agent(prompt, endpoint)``, sync or async, or a command as a list of arguments. An argument
            that is ``{prompt}``, ``{messages}``, ``{seed}`` or ``{info.NAME}`` is filled in for each episode.
        reward: a function ``reward(messages, info)``, a ``Reward``, a list of them, or a dict by name.
            ``info["agent_result"]`` is what the agent returned, or what the command printed.
        limits: on each episode's turns, tokens and time. By default, 32 turns.
        idle_seconds: an agent that gets no reply for this long is ended, with ``Finish.TIME``.
        max_agents: how many run at once in a process. By default 1024 functions, or 64 commands.
        agent_sampling: let a request's temperature, top-p, top-k and seed replace the run's.
        ignore_fields: request fields to drop, such as ``"response_format"``, which would be refused.
        environ: more variables for a command. It inherits this process's, less those that hold secrets.
        host: the address to listen on. Change it only for a sandbox that cannot reach the loopback one.
        append_only: never rewrite earlier turns, so that an episode stays one row. See ``Transcript``.
        template_options: variables for the chat template, such as ``enable_thinking``.
        fetch: gives the bytes at the URL of a prompt's image. The agent gets each image as a ``data:`` URL.
        parser: turns the text of a reply into a message. By default the tokenizer's, or ``parse_reply``.
    """

    _run_type = _AgentRun

    def __init__(
        self,
        prompts: Source,
        agent: Agent,
        reward: Rewards | None = None,
        *,
        limits: Limits | None = None,
        idle_seconds: float = 600.0,
        max_agents: int | None = None,
        agent_sampling: bool = False,
        ignore_fields: Collection[str] = (),
        environ: Mapping[str, str] | None = None,
        host: str = "127.0.0.1",
        append_only: bool = False,
        template_options: Mapping[str, Any] | None = None,
        parser: Parser | None = None,
        fetch: Fetch | None = None,
    ) -> None:
        for module in ("aiohttp", "psutil"):
            require(module, "agents")
        self._agent, self._environ = _checked(agent), dict(environ or {})
        if environ and callable(agent):
            raise ValueError("environ= is for a command. A function runs in this process, with its variables")
        if not idle_seconds > 0 or not (max_agents is None or max_agents > 0):
            raise ValueError(f"Expected {idle_seconds=} and {max_agents=} to be above 0")
        if isinstance(ignore_fields, str):
            raise TypeError(f"ignore_fields must be a list of names, such as [{ignore_fields!r}]")
        self._idle_seconds, self._host = idle_seconds, host
        self._max_agents = max_agents or (1024 if callable(agent) else 64)
        self._rules = Rules(agent_sampling, frozenset(ignore_fields))
        super().__init__(
            prompts,
            cast(Any, functools.partial(RunningAgent, self._agent, self._environ, self._max_agents == 1)),
            reward,
            limits=limits,
            append_only=append_only,
            template_options=template_options,
            parser=parser,
            fetch=fetch,
        )
        for number, prompt in enumerate(self.prompts):
            if RESULT in prompt.info:
                raise ValueError(
                    f"Prompt {number} has a column {RESULT!r}, which the agent's result would replace"
                )
            if not callable(self._agent):
                arguments(self._agent, prompt)


def _checked(agent: Any) -> Agent:
    if callable(agent):
        require_call("agent", agent, "prompt", "endpoint")
        return cast(Agent, agent)
    if isinstance(agent, str | bytes) or not isinstance(agent, Sequence) or not agent:
        raise TypeError(
            "agent must be a function of (prompt, endpoint), or a command as a list of arguments such as "
            f"['python', 'agent.py'], never a shell line; got {agent!r:.80}"
        )
    return list_of(
        "agent", [os.fspath(part) if isinstance(part, os.PathLike) else part for part in agent], str
    )
