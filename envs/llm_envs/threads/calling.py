"""Calling users' functions, sync or async, without ever blocking the event loop."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 30.0


class _Threads:
    """As many threads as there are calls under way.

    A call that hangs cannot be stopped. In ``ThreadPoolExecutor`` it would hold one of a few workers for
    good, and keep the program from exiting. Here it holds a daemon thread of its own.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, job: Callable[[], None]) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="llm-envs-call", daemon=True).start()
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return
            else:
                self._idle.release()


_threads = _Threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.reset)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a sync one in a thread."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        return await function(*args, **kwargs)
    result = await _in_thread(functools.partial(contextvars.copy_context().run, function, *args, **kwargs))
    return await result if inspect.isawaitable(result) else result


def _in_thread(function: Callable[[], Any]) -> asyncio.Future[Any]:
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def settle(setter: Callable[[Any], None], outcome: Any) -> None:
        if not future.done():
            setter(outcome)

    def job() -> None:
        outcome: tuple[Callable[[Any], None], Any]
        try:
            outcome = future.set_result, function()
        except BaseException as error:
            # A future refuses StopIteration, and SystemExit or CancelledError would end more than this call.
            is_safe = isinstance(error, Exception) and not isinstance(error, StopIteration)
            outcome = future.set_exception, error if is_safe else RuntimeError(f"raised {error!r}")
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            loop.call_soon_threadsafe(settle, *outcome)

    _threads.submit(job)
    return future


async def together(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Run all, and leave none running. Unlike a TaskGroup, this raises the error itself."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        raise


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
