"""What a comparison with peers is made of: a result row, timing in turns, and peak memory.

A topic is a module ``benchmarks/peers/<topic>.py``. The first line of its docstring is its title, the
rest describes the workload, and ``run()`` yields its rows::

    def run():
        yield race("sample 256 rows", ours, {"TorchRL ListStorage": theirs}, limit=("plain copy", copy))
        yield Row("bytes a token", "B", ours=2.4, peer="TorchRL", theirs=13.0)
"""

import contextlib
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]

# TorchRL's C++ extension loads only on the torch that it was built for, which has its own environment.
TORCHRL_PYTHON = os.environ.get("TORCHRL_PYTHON", str(ROOT / ".venv-torchrl/bin/python"))

ROUND_SECONDS = 0.02

Work = Callable[[], object]


@dataclass(frozen=True)
class Row:
    """One figure of ours beside the best peer's, and the physical limit where there is one.

    ``unit`` is "s", "B" or any other label. Less is better, except for rates, whose unit ends in "/s".
    """

    case: str
    unit: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    limit_name: str = ""
    limit: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """How many times better than the peer we are; under 1 where the peer wins."""
        if not self.theirs or not self.ours:
            return None
        return self.ours / self.theirs if self.unit.endswith("/s") else self.theirs / self.ours


class Remote:
    """Work that lives in a process of its own, and is timed there.

    The process runs ``work = make(*args)`` once and stays warm. ``make`` is a module-level function and
    ``args`` are JSON. Use it as a context manager, and pass it wherever a callable is timed.
    """

    def __init__(self, make: Callable[..., Work], *args: Any, python: str = sys.executable) -> None:
        self._name = f"{make.__module__}.{make.__name__}"
        self._process = subprocess.Popen(
            [python, "-m", __name__, make.__module__, make.__name__, json.dumps(args)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
        )
        self._receive()

    def time(self, calls: int) -> float:
        """Seconds that ``calls`` calls take. Also refreshes ``peak_bytes``."""
        print(calls, file=self._process.stdin, flush=True)
        return self._receive()

    def _receive(self) -> float:
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"{self._name} exited with code {self._process.wait()}")
        seconds, self.peak_bytes = json.loads(line)
        return seconds

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.wait()


def _time(work: Work | Remote, calls: int) -> float:
    if isinstance(work, Remote):
        return work.time(calls)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return time.perf_counter() - start


def interleave(works: Mapping[str, Work | Remote], seconds: float = 2.0, rounds: int = 3) -> dict[str, float]:
    """Median seconds a call of each work, timed in turns so that a slow spell hits them all.

    Each is called once to warm up; then they take at least ``rounds`` turns, for about ``seconds`` in all.
    """
    calls = {name: max(1, int(ROUND_SECONDS / _time(work, 1))) for name, work in works.items()}
    samples: dict[str, list[float]] = {name: [] for name in works}
    order = list(works)
    deadline = time.perf_counter() + seconds
    while len(samples[order[0]]) < rounds or time.perf_counter() < deadline:
        for name in order:
            samples[name].append(_time(works[name], calls[name]) / calls[name])
            # The first call may have compiled or loaded something, so keep correcting the count.
            calls[name] = max(1, int(ROUND_SECONDS / samples[name][-1]))
        order.reverse()
    return {name: statistics.median(values) for name, values in samples.items()}


def race(
    case: str,
    ours: Work | Remote,
    peers: Mapping[str, Work | Remote],
    limit: tuple[str, Work] | None = None,
    **budget: float,
) -> Row:
    """Time ours, the peers and the limit in turns, and report ours beside the fastest peer.

    ``budget`` takes the ``seconds`` and ``rounds`` of ``interleave``.
    """
    limits = dict([limit]) if limit else {}
    times = interleave({"ours": ours, **peers, **limits}, **budget)
    best = min(peers, key=times.__getitem__, default="")
    limit_name = next(iter(limits), "")
    return Row(case, "s", times["ours"], best, times.get(best), limit_name, times.get(limit_name))


def peak_memory(make: Callable[..., Work], *args: Any) -> int:
    """Peak resident bytes of a new process that runs ``make(*args)()``, its imports and set-up included."""
    with Remote(make, *args) as remote:
        remote.time(1)
        return remote.peak_bytes


def peak_bytes() -> int:
    """The peak resident bytes of this process so far."""
    # On Linux, ru_maxrss starts from the peak of the parent process, which would hide a small child's.
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _serve(module: str, function: str, args: str) -> None:
    """The other end of ``Remote``."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the work prints must not be taken for a reply.
    work = getattr(importlib.import_module(module), function)(*json.loads(args))
    print(json.dumps([0.0, peak_bytes()]), file=replies, flush=True)
    for line in sys.stdin:
        print(json.dumps([_time(work, int(line)), peak_bytes()]), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
