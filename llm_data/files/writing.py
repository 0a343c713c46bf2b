"""What every writer shares: it takes one batch or a stream of them, and leaves no partial file."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from llm_data.record.trajectories import Trajectories

Batches = Trajectories | Iterable[Trajectories]
PathLike = str | os.PathLike[str]


def each_batch(batches: Batches) -> Iterator[Trajectories]:
    """The batches, on the CPU. A lone batch is not taken apart into its rows."""
    for batch in [batches] if isinstance(batches, Trajectories) else batches:
        if not isinstance(batch, Trajectories):
            raise TypeError(f"expected Trajectories or an iterable of them, found a {type(batch).__name__}")
        yield batch.detach().cpu()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft beside ``path``, which takes its place only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync_path(path: Path) -> None:
    """Make a file, or a folder's list of names, survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
