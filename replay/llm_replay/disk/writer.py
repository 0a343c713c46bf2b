"""Writing a store: the data, then the entries, then the commit, and only then the deletions."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Self

from filelock import BaseFileLock

from llm_data.durable import sync_path
from llm_replay.disk import files
from llm_replay.disk.files import Mapping
from llm_replay.disk.manifest import (
    MANIFEST,
    Body,
    Commit,
    Manifest,
    read_manifest,
    remove_unlisted,
    replace_manifest,
    write_commit,
)
from llm_replay.disk.reader import StoreReader
from llm_replay.disk.segment import Segment
from llm_replay.encoding.encode import Chunk
from llm_replay.encoding.schema import Schema

_SEGMENTS_WHEN_FULL = 4
_MIN_SEGMENT, _MAX_SEGMENT = 32 << 10, 1 << 30


class StoreWriter(StoreReader):
    """The one process that may change a store."""

    def __init__(self, folder: Path, lock: BaseFileLock, durable: bool) -> None:
        self._lock, self._pid, self.durable = lock, os.getpid(), durable
        self._is_behind = False
        try:
            super().__init__(folder)
            self._tidy()
            if durable:  # An earlier writer may not have been.
                for path in (*folder.iterdir(), folder):
                    sync_path(path)
        except BaseException:
            lock.release()
            raise

    @classmethod
    def create(cls, folder: Path, body: Body, durable: bool) -> Self:
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_existing(folder)
        lock = files.lock(folder)
        _refuse_existing(folder)
        replace_manifest(folder, Manifest(body), durable)
        if durable:
            sync_path(folder.parent)
        return cls(folder, lock, durable)

    @classmethod
    def open(cls, folder: Path, durable: bool) -> Self:
        if read_manifest(folder).body.state is not None:
            raise ValueError(
                f"{folder} is a checkpoint. Pass it to a buffer's load, or open it with readonly=True."
            )
        return cls(folder, files.lock(folder), durable)

    def refresh(self) -> None:
        """The writer is always at the newest commit."""

    def append(self, schema: Schema, chunk: Chunk, first_key: int, head: int) -> None:
        self.check_writable()
        try:
            self._commit(schema, chunk, first_key, head)
        except BaseException:  # A full disk, or Ctrl-C at any line: the manifest on disk says what happened.
            self.reload()
            raise

    def check_writable(self) -> None:
        if self._is_behind:
            raise OSError(
                f"{self.folder} could not be read back after a failed write. Close it and open it again."
            )
        if os.getpid() != self._pid:
            raise PermissionError(
                f"Process {self._pid} writes to {self.folder}; a forked child may only read it"
            )

    def reload(self) -> None:
        """Take the state on disk for ours. If that fails, this writer may only read."""
        self._is_behind = True
        vars(self).update(vars(StoreReader(self.folder)))
        self._tidy()
        self._is_behind = False

    def close(self) -> None:
        super().close()
        if os.getpid() == self._pid:
            self._lock.release()

    def _commit(self, schema: Schema, chunk: Chunk, first_key: int, head: int) -> None:
        body = self.manifest.body
        segment, mapping = self._segment_for(schema, chunk, first_key)
        self.check_files()
        segment.append(chunk, schema.has_tokens, self.durable)
        commit = Commit(head, max(self.index.version, chunk.newest), segment.spec.extent)
        if segment.spec.name in self.segments:
            self.manifest = Manifest(body, commit)
            write_commit(self.folder, self.manifest, self.durable)
        else:
            specs = (*(old.spec for old, _ in self.segments.values() if old.stop_key > head), segment.spec)
            self.manifest = Manifest(
                replace(body, schema=schema.to_json(), segments=specs, appendable=True), commit
            )
            replace_manifest(self.folder, self.manifest, self.durable)
            self.segments[segment.spec.name], self.schema = (segment, mapping), schema
        self.index.add(
            first_key, chunk.entries, chunk.entries["offset"] + mapping.address, head, commit.version
        )
        self._delete_evicted(head)

    def _delete_evicted(self, head: int) -> None:
        for name in [name for name, (old, _) in self.segments.items() if old.stop_key <= head]:
            evicted, mapping = self.segments.pop(name)
            mapping.close()
            with contextlib.suppress(OSError):  # The write stands, and the next open deletes what is left.
                evicted.data_file.unlink()
                evicted.index_file.unlink()

    def _segment_for(self, schema: Schema, chunk: Chunk, first_key: int) -> tuple[Segment, Mapping]:
        if self.manifest.body.appendable:
            segment, mapping = self.segments[self.manifest.body.segments[-1].name]
            if segment.spec.extent.size + len(chunk.data) <= segment.spec.limit:
                return segment, mapping
        segment = Segment.create(
            self.folder, schema, first_key, max(self._segment_size(chunk), len(chunk.data))
        )
        return segment, Mapping(segment.data_file, segment.spec.limit)

    def _segment_size(self, chunk: Chunk) -> int:
        """A share of what the store will take when full, since disk comes back a segment at a time."""
        extents = [segment.spec.extent for segment, _ in self.segments.values()]
        row_size = (sum(e.size for e in extents) + len(chunk.data)) / (
            sum(e.rows for e in extents) + len(chunk.entries)
        )
        row_tokens = (self.index.tokens + int(chunk.entries["tokens"].sum())) / (
            len(self.index) + len(chunk.entries)
        )
        body = self.manifest.body
        rows = min(body.max_size or float("inf"), (body.max_tokens or float("inf")) / max(row_tokens, 1))
        return int(min(max(rows * max(row_size, 1) / _SEGMENTS_WHEN_FULL, _MIN_SEGMENT), _MAX_SEGMENT))

    def _tidy(self) -> None:
        remove_unlisted(self.folder, self.manifest)
        if self.manifest.body.appendable:
            self.segments[self.manifest.body.segments[-1].name][0].drop_uncommitted()


def _refuse_existing(folder: Path) -> None:
    if (folder / MANIFEST).exists() or any(folder.glob("[0-9]*-*.index")):
        raise FileExistsError(
            f"{folder} already holds a store. Continue it with ReplayBuffer.open(path), or choose a new path."
        )
