"""Noticing an agent that sends another episode's key, as it does through a client that episodes share.

The key decides which episode a reply is recorded under, and nothing else in a request names its sender. Only
the sending code's context does. So ``socket.socket``'s methods for sending are wrapped, which covers any HTTP
library written in Python. They change nothing, and read only the headers of requests that an agent sends.

Where key and sender disagree, the run stops. The sender is no proof of the right episode, since a worker task
that serves all episodes keeps the context of the one that started it.
"""

import contextvars
import functools
import os
import re
import socket
from collections.abc import Callable, Sized
from typing import Any

_HEADERS = re.compile(rb"POST \S*/v1/.*?\r\n\r\n", re.DOTALL)
_KEY = re.compile(r"sk-[0-9a-f]{48}")

_own_key: contextvars.ContextVar[str | None] = contextvars.ContextVar("own_key", default=None)
_sent_by_others: set[str] = set()


def watch_requests(key: str) -> None:
    """From now on, the current context is to send ``key`` and no other episode's."""
    _wrap_sockets()
    _own_key.set(key)


def check_key(key: str, live_keys: Sized) -> None:
    """Raise if a request that came with ``key`` may be from another episode's agent."""
    if len(live_keys) > 1 and key in map(os.environ.get, ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")):
        cause = "An agent has put its key in os.environ, which episodes share"
    elif key in _sent_by_others:
        cause = "An agent sent another episode's key, probably through a global client or setting"
    else:
        return
    raise RuntimeError(
        f"{cause}, so one episode's replies could be scored as another's. Make a client in each call of the "
        "agent and give it endpoint.api_key, run the agent as a command, or pass max_agents=1."
    )


@functools.cache
def _wrap_sockets() -> None:
    """An audit hook would see only new connections, and would slow every ``id`` call in the process."""
    for name in ("send", "sendall", "sendmsg"):
        if hasattr(socket.socket, name):
            setattr(socket.socket, name, _watched(getattr(socket.socket, name), name == "sendmsg"))


def _watched(send: Callable[..., Any], takes_buffers: bool) -> Callable[..., Any]:
    @functools.wraps(send)
    def watched(connection: socket.socket, data: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (own := _own_key.get()) is not None:
            data = list(data) if takes_buffers else data
            if headers := _HEADERS.match(next(iter(data), b"") if takes_buffers else data):
                _sent_by_others.update(set(_KEY.findall(str(headers[0], "latin-1"))) - {own})
        return send(connection, data, *args, **kwargs)

    return watched
