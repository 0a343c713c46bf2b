"""The storage on disk."""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from llm_data.durable import replacing
from llm_data.kernels.arrays import Ints
from llm_replay.disk import checkpoint
from llm_replay.disk.manifest import sync_store
from llm_replay.disk.reader import StoreReader
from llm_replay.disk.volume import CHANGE, STATE, Note
from llm_replay.disk.writer import StoreWriter
from llm_replay.encoding.state import State, state_bytes, state_from
from llm_replay.storages.base import Storage, checked_capacity


class LazyMemmapStorage(Storage):
    """A store of append-only files, read through memory maps. A write that returned survives a kill.

    Args:
        max_size: the capacity in rows. Nothing is allocated ahead.
        path: a folder that holds no store yet; ``ReplayBuffer.open`` continues one that does. The store of a
            run that died is moved to a folder within it. Without a path, a temporary folder is used until the
            buffer closes.
        max_tokens: the capacity in tokens, counting a shared prefix in every row that has it.
        durable: wait for the disk in each write, so that it survives a loss of power too.
    """

    chunks: StoreReader
    _delete: Callable[[], object] | None = None

    def __init__(
        self,
        max_size: int | None = None,
        path: str | os.PathLike[str] | None = None,
        *,
        max_tokens: int | None = None,
        durable: bool = False,
    ) -> None:
        capacity = checked_capacity(max_size, max_tokens)
        folder = Path(tempfile.mkdtemp(prefix="llm-replay-") if path is None else path).absolute()
        if path is None:
            self._delete = weakref.finalize(self, _delete_temporary, folder, os.getpid())
        super().__init__(StoreWriter.create(folder, capacity, durable, is_kept=path is not None), capacity)

    @property
    def path(self) -> Path:
        """The store's folder."""
        return self.chunks.folder

    @property
    def keeps_state(self) -> bool:
        """Whether this is the writer of a store that outlives it."""
        return isinstance(self.chunks, StoreWriter) and self.chunks.is_kept and self.chunks.is_own_process

    def keep_state(self, state: State) -> None:
        if isinstance(self.chunks, StoreWriter) and self.keeps_state:
            self.chunks.append_note(Note(STATE, state_bytes(state)))

    def log_change(self, change: Ints) -> None:
        if isinstance(self.chunks, StoreWriter) and self.keeps_state:
            self.chunks.append_note(Note(CHANGE, change.astype("<i8").tobytes()))

    def kept_state(self) -> tuple[State, list[Ints]] | None:
        if saved := self.chunks.manifest.body.state:
            return checkpoint.read_state(self.path, saved), []
        notes = self.chunks.state_notes()
        if not notes or notes[0].kind != STATE:
            return None
        return state_from(notes[0].content), [np.frombuffer(note.content, "<i8").copy() for note in notes[1:]]

    def refresh(self) -> None:
        self.chunks.refresh()

    def _release(self) -> None:
        self.chunks.close()
        if self._delete is not None:
            self._delete()

    def _restore(self, source: StoreReader) -> None:
        if not isinstance(self.chunks, StoreWriter):
            raise PermissionError(f"{self.chunks.folder} was opened with readonly=True")
        checkpoint.restore(source, self.chunks)


def open_storage(path: str | os.PathLike[str], readonly: bool, durable: bool) -> LazyMemmapStorage:
    """The newest commit of an existing store, with the capacity that it was made with."""
    folder = Path(path).absolute()
    return _storage_of(StoreReader(folder) if readonly else StoreWriter.open(folder, durable))


@contextlib.contextmanager
def drafted_storage(path: Path, max_size: int) -> Iterator[LazyMemmapStorage]:
    """A new store that appears at ``path`` only if the block succeeds. So it waits for the disk only then."""
    with replacing(path.absolute()) as draft:
        store = StoreWriter.create(draft, checked_capacity(max_size, None), durable=False, is_kept=False)
        with contextlib.closing(_storage_of(store)) as storage:
            yield storage
        sync_store(draft)


def _storage_of(store: StoreReader) -> LazyMemmapStorage:
    storage = LazyMemmapStorage.__new__(LazyMemmapStorage)
    Storage.__init__(storage, store, store.manifest.body.capacity)
    return storage


def _delete_temporary(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child that closes or exits must leave its parent's rows.
        shutil.rmtree(folder, ignore_errors=True)
