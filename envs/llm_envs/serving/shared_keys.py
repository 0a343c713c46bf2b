"""Noticing an agent that sends another episode's key, as it does through a client that episodes share.

The key decides which episode a reply is recorded under, and nothing else in a request names its sender. So
an audit hook notes which agent's context opens each connection to the endpoint, whatever its HTTP library.
The server closes such a connection after one request, because episodes may rightly share a connection pool.

Where key and sender disagree, the run stops. The sender is no proof of the right episode, since a worker task
that serves all episodes keeps the context of the one that started it.
"""

import contextvars
import functools
import os
import socket
import sys
import weakref
from collections.abc import Sized
from typing import Any
from urllib.parse import urlsplit

from llm_envs.serving.protocol import ChatRequest

_agent: contextvars.ContextVar[tuple[int | None, str]] = contextvars.ContextVar("agent")
"""The endpoint's port and the episode's key, for the agent whose code is running."""
_connections: "dict[weakref.ref[socket.socket], str]" = {}
"""Those whose request has not yet arrived, oldest first, each with the key of the agent that opened it."""


def watch_connections(url: str, key: str) -> None:
    """Attribute to ``key`` the connections to ``url`` that the current context opens from now on."""
    _install_hook()
    _agent.set((urlsplit(url).port, key))


def sender_key(peer: tuple[Any, ...] | None) -> str | None:
    """The key of the agent that connected from the address ``peer``, or None if that is unknown."""
    for reference in list(_connections):  # Other threads add to it.
        connection = reference()
        try:
            address = connection and connection.getsockname()
        except OSError:  # It has been closed.
            address = None
        if address is None:
            del _connections[reference]
        elif address == peer:
            return _connections.pop(reference)
    return None


def check_key(key: str, live_keys: Sized, request: ChatRequest) -> None:
    """Raise if a request that came with ``key`` may be from another episode's agent."""
    if len(live_keys) > 1 and key in map(os.environ.get, ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")):
        cause = "An agent has put its key in os.environ, which episodes share"
    elif request.sender_key not in (None, key):
        cause = "An agent sent another episode's key, probably through a global client or setting"
    else:
        return
    raise RuntimeError(
        f"{cause}, so one episode's replies could be scored as another's. Make a client in each call of the "
        "agent and give it endpoint.api_key, run the agent as a command, or pass max_agents=1."
    )


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_note_connection)


def _note_connection(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.connect" and (agent := _agent.get(None)):
        (connection, address), (port, key) = arguments, agent
        if isinstance(connection, socket.socket) and address[1:2] == (port,):
            _connections[weakref.ref(connection)] = key
