"""The storage on disk."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from llm_replay.disk import checkpoint
from llm_replay.disk.manifest import Body
from llm_replay.disk.reader import StoreReader
from llm_replay.disk.writer import StoreWriter
from llm_replay.storages.base import Storage
from llm_replay.storages.table import Capacity, Table


class LazyMemmapStorage(Storage):
    """A store of append-only files, read through memory maps. A write that returned survives a kill.

    Args:
        max_size: the capacity in rows. Nothing is allocated ahead.
        path: a folder that holds no store yet; ``ReplayBuffer.open`` continues one that does. Without a
            path, a temporary folder is used until the buffer closes.
        max_tokens: the capacity in tokens, counting a shared prefix in every row that has it.
        durable: wait for the disk in each write, so that it survives a loss of power too.
    """

    _table: "_DiskTable"

    def __init__(
        self,
        max_size: int | None = None,
        path: str | os.PathLike[str] | None = None,
        *,
        max_tokens: int | None = None,
        durable: bool = False,
    ) -> None:
        body = Body(*Capacity.checked(max_size, max_tokens))
        folder = Path(tempfile.mkdtemp(prefix="llm-replay-") if path is None else path).absolute()
        super().__init__(_DiskTable(StoreWriter.create(folder, body, durable)))
        if path is None:
            self._table.delete = weakref.finalize(self._table, _delete_temporary, folder, os.getpid())

    @property
    def path(self) -> Path:
        """The store's folder."""
        return self._table.shelf.folder


def open_storage(path: str | os.PathLike[str], readonly: bool, durable: bool) -> LazyMemmapStorage:
    """The newest commit of an existing store, with the capacity that it was made with."""
    folder = Path(path).absolute()
    storage = LazyMemmapStorage.__new__(LazyMemmapStorage)
    storage._table = _DiskTable(StoreReader(folder) if readonly else StoreWriter.open(folder, durable))
    return storage


class _DiskTable(Table):
    shelf: StoreReader
    delete: Callable[[], object] | None = None

    def __init__(self, store: StoreReader) -> None:
        super().__init__(store, Capacity(store.manifest.body.max_size, store.manifest.body.max_tokens))

    def refresh(self) -> None:
        self.shelf.refresh()

    def _release(self) -> None:
        self.shelf.close()
        if self.delete is not None:
            self.delete()

    def _restore(self, source: StoreReader) -> None:
        if not isinstance(self.shelf, StoreWriter):
            raise PermissionError(f"{self.shelf.folder} was opened with readonly=True")
        checkpoint.restore(source, self.shelf)


def _delete_temporary(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child that closes or exits must leave its parent's rows.
        shutil.rmtree(folder, ignore_errors=True)
