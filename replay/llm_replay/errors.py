"""The errors that callers may want to tell apart."""

from pathlib import Path

NO_COPIES = (
    "A buffer and its rows cannot be pickled or copied. Use save and load, "
    "or read a store from another process with ReplayBuffer.open(path, readonly=True)."
)
EVICTED = "Rows were evicted before they could be read. Pause the buffer's writers."


class NotEnoughRows(ValueError):
    """The buffer holds too few eligible rows or groups for the batch that was asked for."""


class Closed(ValueError):
    """The buffer was closed."""


class StoreLocked(OSError):
    """Another buffer is writing to the store."""


class DamagedStore(OSError):
    """A file of a store or checkpoint is not what was committed. The message names it."""


def damaged(file: Path, fault: str) -> DamagedStore:
    return DamagedStore(f"{file} is damaged: {fault}. `llm-replay verify` can salvage the intact rows.")
