"""The clocks and memory gauges that a worker reads around a benchmark's calls."""

import ctypes
import os
import resource
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

PEAK_RESET = Path("/proc/self/clear_refs")  # Only Linux has it, and not every sandbox.
LIBC = ctypes.CDLL(None)


def move_to_core(turn: int) -> None:
    """Go to the core on which the other side takes this turn, since cores differ from moment to moment.

    The thread is released again at once, so that the threads and processes it starts may use every core.
    """
    if sys.platform == "linux":
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [sorted(cores)[turn % len(cores)]])
        os.sched_setaffinity(0, cores)


def own_time(work: Callable[[], Any]) -> tuple[Any, float | None]:
    """The result of ``work``, and the CPU time it took if that is the whole of its cost.

    That holds when it never waited and no other thread worked. CPU time is then the time that the work
    would take on an idle machine, whatever else this one is doing.
    """
    waits, wall, process = _waits(), time.perf_counter(), time.process_time()
    start = time.thread_time()
    result = work()
    thread = time.thread_time() - start
    alone = time.process_time() - process < 1.01 * thread + 20e-6
    # Some sandboxes count CPU time in coarse ticks, which shows as none at all or as more than has passed.
    credible = 0 < thread < 1.01 * (time.perf_counter() - wall)
    return result, thread if alone and credible and _waits() == waits else None


def _waits() -> int:
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw


class ResidentPeak:
    """How far the resident set rises from now on. It sees every allocator, but only on Linux."""

    def __init__(self) -> None:
        if PEAK_RESET.exists():
            # Freed memory that stayed resident could be used again unseen.
            if hasattr(LIBC, "malloc_trim"):
                LIBC.malloc_trim(0)
            PEAK_RESET.write_text("5")
        self._start = self._high_water()

    def read(self) -> dict[str, int]:
        return {"call": max(0, self._high_water() - self._start)}

    @staticmethod
    def _high_water() -> int:
        if not PEAK_RESET.exists():
            return 0
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024


class TracedPeak:
    """The exact peak of what Python, NumPy and torch's CUDA allocator hand out from now on."""

    def __init__(self) -> None:
        cuda: Any = sys.modules.get("torch.cuda")
        self._cuda = cuda if cuda and cuda.is_initialized() else None
        if self._cuda:
            self._cuda.reset_peak_memory_stats()
            self._cuda_start = self._cuda.memory_allocated()
        tracemalloc.start()

    def read(self) -> dict[str, int]:
        peaks = {"call": tracemalloc.get_traced_memory()[1]}
        tracemalloc.stop()
        if self._cuda:
            peaks["cuda"] = self._cuda.max_memory_allocated() - self._cuda_start
        return peaks
