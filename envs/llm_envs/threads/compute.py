"""Which thread runs the model.

The model never runs on the event loop's thread, where a forward pass would hold up every tool. By default it
runs on a worker thread. While the trainer waits for a batch, it runs on the trainer's own thread: another
thread would start a second OpenMP team, and with more OpenMP threads than cores everything slows down.
"""

import asyncio
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_Work = tuple[Callable[[], Any], Future[Any]]


class _Inbox:
    """The work for a lent thread. It stays here until it has run, so that Ctrl-C at any line loses none."""

    def __init__(self) -> None:
        self.work: deque[_Work] = deque()
        self.has_more: queue.SimpleQueue[bool] = queue.SimpleQueue()


class _Threads:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.workers = ThreadPoolExecutor(thread_name_prefix="llm-envs-model")
        self.lent: list[_Inbox] = []


_threads = _Threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Threads.__init__(_threads))


async def compute(function: Callable[[], T]) -> T:
    """Call ``function`` off the event loop."""
    future: Future[T] = Future()
    with _threads.lock:
        if _threads.lent:
            _threads.lent[0].work.append((function, future))
            _threads.lent[0].has_more.put(True)
        else:
            _threads.workers.submit(_run, function, future)
    return await asyncio.wrap_future(future)


def compute_until(awaited: Future[Any]) -> None:
    """Block until ``awaited`` is done, and meanwhile run on this thread what ``compute`` is given."""
    inbox = _Inbox()
    awaited.add_done_callback(lambda _: inbox.has_more.put(False))
    try:
        with _threads.lock:
            _threads.lent.append(inbox)
        while inbox.has_more.get():
            _run(*inbox.work[0])
            inbox.work.popleft()
    finally:
        with _threads.lock:
            _threads.lent = [other for other in _threads.lent if other is not inbox]
        for function, future in inbox.work:
            if not future.done():
                _threads.workers.submit(_run, function, future)


def _run(function: Callable[[], T], future: Future[T]) -> None:
    try:
        if future.set_running_or_notify_cancel():
            future.set_result(function())
    except Exception as error:
        future.set_exception(error)
    finally:
        if not future.done():  # Ctrl-C is raised in this thread, and the awaiting task must not hang.
            future.set_exception(InterruptedError("The model was interrupted"))
