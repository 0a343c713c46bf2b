"""The manifest: the one file that says what a store holds. Nothing counts until it is written.

It is a commit record of fixed size, then a JSON body. An ordinary write overwrites the commit record, within
one sector. A change to the body replaces the whole file by a rename.
"""

import json
import os
import re
import struct
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh64_intdigest

from llm_data.durable import sync_path
from llm_replay.disk import files
from llm_replay.errors import damaged

FORMAT_VERSION = 1
MANIFEST = "manifest"
OWN_FILE = re.compile(r"\d{16}-[0-9a-f]{16}\.(data|index|state)|manifest\.new")

_MAGIC = b"LLMSTORE"
_COMMIT = struct.Struct("<8sQqqqQQQQ")
_CHECKSUM = struct.Struct("<Q")
_BODY_AT = _COMMIT.size + _CHECKSUM.size
_READ_TRIES = 5


class Extent(NamedTuple):
    """How much of a segment is committed."""

    rows: int = 0
    size: int = 0
    """Bytes of the data file."""
    digest: int = 0
    """Of the index file's entries."""


class SegmentSpec(NamedTuple):
    name: str
    first_key: int
    limit: int
    """The size that the data file will never pass."""
    extent: Extent


class Commit(NamedTuple):
    head: int = 0
    version: int = -1
    last: Extent = Extent()
    """The extent of the last segment."""


@dataclass(frozen=True)
class Body:
    max_size: int | None
    max_tokens: int | None
    history: str = field(default_factory=lambda: os.urandom(8).hex())
    """Changes when the store goes back to a checkpoint, so that its readers start afresh."""
    schema: dict[str, Any] | None = None
    segments: tuple[SegmentSpec, ...] = ()
    appendable: bool = False
    """Whether this store made the last segment. One that came from a checkpoint is never written to."""
    state: dict[str, Any] | None = None
    """In a checkpoint only: the sampler's state."""

    @cached_property
    def encoded(self) -> tuple[bytes, int]:
        """The JSON and its checksum."""
        saved = {name: getattr(self, name) for name in self.__dataclass_fields__}
        saved["segments"] = [
            {
                "name": name,
                "first_key": first_key,
                "limit": limit,
                **extent._asdict(),
                "digest": f"{extent.digest:016x}",
            }
            for name, first_key, limit, extent in self.segments
        ]
        text = json.dumps(saved, separators=(",", ":")).encode()
        return text, xxh64_intdigest(text)


class Manifest(NamedTuple):
    body: Body
    commit: Commit = Commit()

    @property
    def tail(self) -> int:
        return self.body.segments[-1].first_key + self.commit.last.rows if self.body.segments else 0

    def live_segments(self) -> list[SegmentSpec]:
        """The segments that hold a live row, with their committed extents."""
        specs = [
            *self.body.segments[:-1],
            *(s._replace(extent=self.commit.last) for s in self.body.segments[-1:]),
        ]
        return [spec for spec in specs if spec.first_key + spec.extent.rows > self.commit.head]

    def commit_record(self) -> bytes:
        text, digest = self.body.encoded
        head, version, last = self.commit
        record = _COMMIT.pack(_MAGIC, FORMAT_VERSION, head, version, *last, len(text), digest)
        return record + _CHECKSUM.pack(xxh64_intdigest(record))


def new_name(first_key: int) -> str:
    """A name that sorts by age, and that no other history of the store has used."""
    return f"{first_key:016d}-{os.urandom(8).hex()}"


def check_format(version: int, file: Path) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{file} has format version {version}, and this llm-data reads up to version {FORMAT_VERSION}. "
            "Upgrade llm-data; if no newer release wrote it, the file is damaged."
        )


def read_manifest(folder: Path, known: Manifest | None = None) -> Manifest:
    """The newest commit. If it is ``known``, that very object."""
    file = folder / MANIFEST
    for attempt in range(_READ_TRIES):  # A read can overlap the writer's commit, and see a part of it.
        try:
            content = file.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(_why_no_store(folder)) from None
        if known is not None and content[:_BODY_AT] == known.commit_record():
            return known
        if manifest := _parse(content, file):
            return manifest
        time.sleep(0.001 * attempt)
    raise damaged(file, "it does not match its checksum")


def _why_no_store(path: Path) -> str:
    commands = "`llm-replay show`, `view`, `audit` and `export` take"
    if path.is_file():
        return f"{path} is a file, not a store. {commands} files, and `import` makes a store of one."
    if (path / "meta.json").is_file():
        return f"{path} is a saved batch, not a store. Trajectories.load reads it, and {commands} it."
    return f"{path} holds no store or checkpoint: there is no {path / MANIFEST}"


def _parse(content: bytes, file: Path) -> Manifest | None:
    if len(content) < _BODY_AT or not content.startswith(_MAGIC):
        return None
    _, format_version, head, version, *last, length, digest = _COMMIT.unpack_from(content)
    check_format(format_version, file)
    text = content[_BODY_AT:]
    expected = (length, digest, *_CHECKSUM.unpack_from(content, _COMMIT.size))
    if (len(text), xxh64_intdigest(text), xxh64_intdigest(content[: _COMMIT.size])) != expected:
        return None
    saved = json.loads(text)
    saved["segments"] = tuple(
        SegmentSpec(s["name"], s["first_key"], s["limit"], Extent(s["rows"], s["size"], int(s["digest"], 16)))
        for s in saved["segments"]
    )
    if not all(OWN_FILE.fullmatch(f"{spec.name}.data") for spec in saved["segments"]):
        raise damaged(file, "it names a segment outside the store")
    body = Body(**{name: saved[name] for name in Body.__dataclass_fields__})
    vars(body)["encoded"] = text, digest  # The next commit must describe these very bytes.
    return Manifest(body, Commit(head, version, Extent(*last)))


def write_commit(folder: Path, manifest: Manifest, durable: bool) -> None:
    """Commit, where the body on disk is already this manifest's."""
    files.write_at(folder / MANIFEST, manifest.commit_record(), 0, durable)


def replace_manifest(folder: Path, manifest: Manifest, durable: bool) -> None:
    """Commit with a new body. The files that it names must be complete."""
    staged = folder / f"{MANIFEST}.new"
    staged.write_bytes(manifest.commit_record() + manifest.body.encoded[0])
    if durable:
        sync_path(staged)
        sync_path(folder)
    staged.replace(folder / MANIFEST)
    if durable:
        sync_path(folder)


def remove_unlisted(folder: Path, manifest: Manifest | None) -> None:
    """Delete evicted segments, and what a failed or killed write left. Other people's files stay."""
    listed = {spec.name for spec in manifest.live_segments()} if manifest else set()
    if manifest and manifest.body.state:
        listed.add(manifest.body.state["name"])
    for file in folder.iterdir():
        if OWN_FILE.fullmatch(file.name) and file.stem not in listed:
            file.unlink()
