"""One run of an agent: what it is given, where its code runs, and how it is stopped."""

import asyncio
import functools
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from llm_envs.environments.protocol import Prompt
from llm_envs.serving.processes import MARK, Processes, command_environ
from llm_envs.serving.shared_keys import watch_requests
from llm_envs.threads.calling import call
from llm_envs.threads.loop import start_loop

_CLEANUP_SECONDS = 5.0


class Endpoint:
    """Where an agent reaches the policy, for one episode."""

    base_url: str
    """For OpenAI's SDK. It ends in ``/v1``."""
    anthropic_base_url: str
    """For Anthropic's SDK."""
    api_key: str
    """Random, and valid until the episode ends."""
    model: str
    """The name in the list of models. A request may give any name."""

    def __init__(self, url: str, model: str) -> None:
        self.base_url, self.anthropic_base_url, self.model = f"{url}/v1", url, model
        self.api_key = f"sk-{secrets.token_hex(24)}"
        self._mark: str | None = None

    @property
    def environ(self) -> dict[str, str]:
        """The variables in which SDKs look for these. A process that has them is ended with the episode."""
        self._mark = self._mark or secrets.token_hex(12)
        return {
            **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], self.base_url),
            **dict.fromkeys(["ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"], self.anthropic_base_url),
            **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], self.api_key),
            MARK: self._mark,
        }


Agent: TypeAlias = Callable[[Prompt, Endpoint], Any] | Sequence[str]


class RunningAgent:
    """An agent as an ``Episode``. The episode loop calls ``close``, however the episode ends."""

    def __init__(self, agent: Agent, environ: Mapping[str, str], runs_alone: bool) -> None:
        self._agent, self._environ, self._runs_alone = agent, environ, runs_alone
        self._endpoint: Endpoint | None = None
        self._processes: Processes | None = None
        self._ended: Future[None] | None = None

    async def play(self, prompt: Prompt, endpoint: Endpoint) -> Any:
        """What the agent returns, or prints."""
        self._endpoint = endpoint
        if callable(self._agent):
            job = self._call(self._agent, prompt, endpoint)
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(job, _agents_loop(os.getpid())))
        environ = command_environ(
            {**self._environ, **endpoint.environ}, str(urlsplit(endpoint.base_url).hostname)
        )
        self._processes = Processes(environ[MARK])
        return await self._processes.run(self._agent, prompt, environ)

    async def close(self) -> None:
        if self._endpoint is not None and self._endpoint._mark is not None:
            await call((self._processes or Processes(self._endpoint._mark)).end)
        if self._ended is not None and not self._ended.done():  # It was cancelled, and may be cleaning up.
            await asyncio.wait([asyncio.wrap_future(self._ended)], timeout=_CLEANUP_SECONDS)
            if not self._ended.done():
                await _replace_if_blocked()

    async def _call(self, agent: Callable[..., Any], prompt: Prompt, endpoint: Endpoint) -> Any:
        self._ended = Future()
        if not self._runs_alone:
            watch_requests(endpoint.api_key)
        try:
            return await call(agent, prompt, endpoint)
        except (SystemExit, KeyboardInterrupt) as error:
            raise RuntimeError(f"raised {error!r}") from error
        finally:
            self._ended.set_result(None)


@functools.cache
def _agents_loop(process: int) -> asyncio.AbstractEventLoop:
    """Async agents share one loop, since SDKs share connections between their clients.

    It is not the endpoint's, so an async agent that calls a sync SDK does not wait for itself.
    """
    return start_loop("llm-envs-agents")


async def _replace_if_blocked() -> None:
    """Give later episodes a new loop, if an agent has blocked this one."""
    probe = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _agents_loop(os.getpid()))
    try:
        await asyncio.wait_for(asyncio.wrap_future(probe), _CLEANUP_SECONDS)
    except TimeoutError:
        _agents_loop.cache_clear()
