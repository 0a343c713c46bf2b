"""The system calls that a store rests on."""

import contextlib
import ctypes
import functools
import mmap
import os
import time
import weakref
from pathlib import Path
from typing import Any

import filelock

from llm_replay.errors import StoreLocked

_TICK_NS = 20_000_000
"""Many systems stamp files from a coarse clock, so two writes this close can leave the same time."""


def write_at(file: Path, data: Any, offset: int, durable: bool) -> None:
    """Write all of ``data`` into a file that exists, and wait for the disk if ``durable``."""
    descriptor, view = os.open(file, os.O_WRONLY), memoryview(data)
    try:
        while view:  # The system may take a part at a time, and does as a disk fills.
            written = os.pwrite(descriptor, view, offset)
            view, offset = view[written:], offset + written
        if durable:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock(folder: Path) -> filelock.BaseFileLock:
    """Become the folder's only writer. The system lets go of the lock when the process dies."""
    held = filelock.FileLock(folder / "lock", thread_local=False)
    try:
        held.acquire(blocking=False)
    except filelock.Timeout:
        raise StoreLocked(
            f"{folder} already has a writer. Close it, or read with ReplayBuffer.open(path, readonly=True)."
        ) from None
    return held


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class Mapping:
    """A read-only map of ``size`` bytes of a file that may not have grown that far yet.

    Python's mmap stops at the file's end, so it would need mapping anew, cold, after each write.
    """

    def __init__(self, path: Path, size: int) -> None:
        with contextlib.ExitStack() as cleanup:
            self._descriptor = os.open(path, os.O_RDONLY)
            cleanup.callback(os.close, self._descriptor)
            self.address: int = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, self._descriptor, 0)
            if self.address == -1:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
            cleanup.callback(_libc().munmap, self.address, size)
            self.close = weakref.finalize(self, cleanup.pop_all().close)
            self.close.atexit = False  # A daemon thread may still be reading.
        self._modified: int | None = None

    def look(self) -> tuple[int, bool]:
        """The file's size, and whether anyone may have written to it since the last look."""
        now, status = time.time_ns(), os.fstat(self._descriptor)
        last, modified = self._modified, status.st_mtime_ns
        self._modified = modified if abs(now - modified) > _TICK_NS else None
        return status.st_size, last != modified
