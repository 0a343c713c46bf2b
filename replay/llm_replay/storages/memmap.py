"""The storage on disk."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Self

from llm_replay.disk import checkpoint
from llm_replay.disk.manifest import Body
from llm_replay.disk.reader import StoreReader
from llm_replay.disk.writer import StoreWriter
from llm_replay.storages.base import Storage


class LazyMemmapStorage(Storage):
    """A store of append-only files, read through memory maps. A write that returned survives a kill.

    Args:
        max_size: the capacity in rows. Nothing is allocated ahead.
        path: a folder that holds no store yet. Without one, a temporary folder is used until ``close``.
        max_tokens: the capacity in tokens, counting a shared prefix in every row that has it.
        durable: wait for the disk in each write, so that it survives a loss of power too.
    """

    shelf: StoreReader
    _delete: Callable[[], object] | None = None

    def __init__(
        self,
        max_size: int | None = None,
        path: str | os.PathLike[str] | None = None,
        *,
        max_tokens: int | None = None,
        durable: bool = False,
    ) -> None:
        super().__init__(max_size, max_tokens)
        if path is None:
            path = tempfile.mkdtemp(prefix="llm-replay-")
            self._delete = weakref.finalize(self, _delete_temporary, path, os.getpid())
        self.shelf = StoreWriter.create(Path(path).absolute(), Body(self.max_size, self.max_tokens), durable)

    @classmethod
    def open(cls, path: str | os.PathLike[str], readonly: bool = False, *, durable: bool = False) -> Self:
        """The newest commit of an existing store, with the capacity that it was made with."""
        folder = Path(path).absolute()
        storage = cls.__new__(cls)
        storage.shelf = StoreReader(folder) if readonly else StoreWriter.open(folder, durable)
        body = storage.shelf.manifest.body
        Storage.__init__(storage, body.max_size, body.max_tokens)
        return storage

    @property
    def path(self) -> Path:
        return self.shelf.folder

    def refresh(self) -> None:
        self.shelf.refresh()

    def close(self) -> None:
        self.is_closed = True
        self.shelf.close()
        if self._delete is not None:
            self._delete()

    def _restore(self, source: StoreReader) -> None:
        if not isinstance(self.shelf, StoreWriter):
            raise PermissionError(f"{self.path} was opened with readonly=True")
        checkpoint.restore(source, self.shelf)


def _delete_temporary(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child that closes or exits must leave its parent's rows.
        shutil.rmtree(folder, ignore_errors=True)
