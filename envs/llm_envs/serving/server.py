"""The HTTP server: keys, limits on size and concurrency, and whether a reply reached its client."""

import asyncio
import contextlib
import json
import socket
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeAlias

from llm_data.extras import require
from llm_envs.serving.apis import anthropic, openai
from llm_envs.serving.apis.chat_completions import ChatCompletions
from llm_envs.serving.apis.fields import Event, Json, invalid, typed
from llm_envs.serving.apis.responses import Responses
from llm_envs.serving.protocol import Account, Cause, Exchange, Refusal

MOST_BYTES = 32 * 2**20
MOST_REQUESTS = 256
"""Under way at once, for one key."""

_PING_SECONDS = 10.0
_RETRIES = "x-stainless-retry-count"  # OpenAI's and Anthropic's SDKs send it.

_Api: TypeAlias = ChatCompletions | Responses | anthropic.Messages
_Handler: TypeAlias = Callable[[Any, Account], Awaitable[Any]]


class Server:
    """Serves the accounts in ``accounts``, by their API keys, on the loop that starts it."""

    def __init__(self, host: str, port: int = 0) -> None:
        self._web = web = require("aiohttp.web", "agents")
        self.accounts: dict[str, Account] = {}
        self._under_way: Counter[str] = Counter()
        self._rate_limited: weakref.WeakKeyDictionary[Account, int] = weakref.WeakKeyDictionary()
        handlers: dict[tuple[str, str], _Handler] = {
            ("POST", "/v1/chat/completions"): partial(self._reply, ChatCompletions),
            ("POST", "/v1/responses"): partial(self._reply, Responses),
            ("POST", "/v1/messages"): partial(self._reply, anthropic.Messages),
            ("POST", "/v1/messages/count_tokens"): self._count_tokens,
            ("GET", "/v1/models"): self._models,
            ("GET", "/v1/models/{name:.+}"): self._models,
            ("*", "/{path:.*}"): self._unknown,
        }
        app = web.Application(client_max_size=MOST_BYTES)
        for (method, path), handler in handlers.items():
            app.router.add_route(method, path, partial(self._handle, handler))
        # When a client hangs up, its handler is cancelled, and with it the sampling.
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1.0)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"

    async def start(self) -> None:
        await self._runner.setup()
        await self._web.SockSite(self._runner, self._socket, backlog=socket.SOMAXCONN).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    async def _handle(self, handler: _Handler, request: Any) -> Any:
        try:
            with self._admitted(request) as account:
                return await handler(request, account)
        except Refusal as raised:
            refusal = raised
        except RecursionError:
            refusal = Refusal(Cause.INVALID, "The request is nested too deeply.")
        status = refusal.cause.value[0]
        headers = {"retry-after": "1"} if status == 429 else {"x-should-retry": "false"}
        return self._web.json_response(_vendor(request).error(refusal), status=status, headers=headers)

    @contextlib.contextmanager
    def _admitted(self, request: Any) -> Iterator[Account]:
        """The key is checked before any of the body is read."""
        bearer = request.headers.get("authorization", "").partition(" ")[2]
        key = bearer if bearer in self.accounts else request.headers.get("x-api-key")
        if key not in self.accounts:
            raise Refusal(Cause.KEY, "The API key is wrong, or its episode has ended. Each has its own key.")
        if self._under_way[key] >= MOST_REQUESTS:
            if request.headers.get(_RETRIES) == "0":
                self._rate_limited[self.accounts[key]] = self._rate_limited.get(self.accounts[key], 0) + 1
            raise Refusal(Cause.BUSY, f"A key may have at most {MOST_REQUESTS} requests under way.")
        self._under_way[key] += 1
        try:
            yield self.accounts[key]
        finally:
            self._under_way[key] -= 1
            if not self._under_way[key]:
                del self._under_way[key]

    async def _read(self, kind: type[_Api], request: Any, account: Account) -> _Api:
        too_large = Refusal(Cause.SIZE, f"A request may have at most {MOST_BYTES >> 20} MiB.")
        if (request.content_length or 0) > MOST_BYTES:
            raise too_large
        try:
            body = json.loads(await request.read())
        except self._web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except ValueError as error:
            raise Refusal(Cause.INVALID, f"The request's body is not valid JSON: {error}") from None
        api = kind(typed(body, "the request's body", dict), account)
        if not api.request.messages:
            invalid("input" if kind is Responses else "messages", "must hold at least one message")
        return api

    async def _reply(self, kind: type[_Api], request: Any, account: Account) -> Any:
        api = await self._read(kind, request, account)
        api.request.is_retry = request.headers.get(_RETRIES, "0") != "0"
        if api.request.is_retry and self._rate_limited.get(account):
            # Its first attempt got a 429, so no reply was lost and none is to be replaced.
            self._rate_limited[account] -= 1
            api.request.is_retry = False
        exchange = account.accept(api.request)
        try:
            return await (self._stream if api.request.stream else self._whole)(request, api, exchange)
        except BaseException as error:
            exchange.abandon()
            if isinstance(error, ConnectionError):
                return self._web.Response(status=499)  # Nobody is left to read it.
            raise

    async def _whole(self, request: Any, api: _Api, exchange: Exchange) -> Any:
        await exchange.sample()
        response = self._web.json_response(api.whole(exchange.reply))
        _deliver(request, exchange)
        await response.prepare(request)
        await response.write_eof()
        return response

    async def _stream(self, request: Any, api: _Api, exchange: Exchange) -> Any:
        """The stream opens at once, and then gives the reply whole, since calls are parsed from all of it."""
        headers = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        response = self._web.StreamResponse(headers=headers)
        await response.prepare(request)
        await response.write(_encoded(api.opening(exchange.reply)))
        pings = asyncio.create_task(_ping(response))
        try:
            await exchange.sample()
        except Refusal as refusal:
            exchange.abandon()
            events = _encoded([api.failure(exchange.reply, refusal)])
        else:
            events = _encoded(api.events(exchange.reply))
            _deliver(request, exchange)
        finally:
            pings.cancel()
        await response.write_eof(events)
        return response

    async def _count_tokens(self, request: Any, account: Account) -> Any:
        api = await self._read(anthropic.Messages, request, account)
        return self._web.json_response({"input_tokens": account.count_tokens(api.request)})

    async def _models(self, request: Any, account: Account) -> Any:
        vendor, name = _vendor(request), request.match_info.get("name")
        return self._web.json_response(vendor.model(account, name) if name else vendor.models(account))

    async def _unknown(self, request: Any, account: Account) -> Any:
        served = "/v1/chat/completions, /v1/responses, /v1/messages and /v1/models"
        raise Refusal(Cause.PATH, f"There is no {request.method} {request.path:.80}. There are {served}.")


def _vendor(request: Any) -> Any:
    is_anthropic = "anthropic-version" in request.headers or request.path.startswith("/v1/messages")
    return anthropic if is_anthropic else openai


def _deliver(request: Any, exchange: Exchange) -> None:
    """Record the reply before writing it, so that the client's next request is sure to find it."""
    if request.transport is None or request.transport.is_closing():
        raise ConnectionResetError
    exchange.deliver()


async def _ping(response: Any) -> None:
    """Keep a client's read timeout from passing while a long reply is sampled."""
    with contextlib.suppress(ConnectionError):
        while True:
            await asyncio.sleep(_PING_SECONDS)
            await response.write(b": ping\n\n")


def _encoded(events: Iterable[Event]) -> bytes:
    return "".join(f"data: {e}\n\n" if isinstance(e, str) else _named(e) for e in events).encode()


def _named(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
