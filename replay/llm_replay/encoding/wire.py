"""A batch as it travels between processes: encoded as a storage keeps it.

A storage appends a write's bytes as they come, and sends a read's bytes as they are stored.
"""

import zlib
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from llm_data.kernels.arrays import Ints
from llm_data.record.checks import check_layout
from llm_data.record.trajectories import Trajectories
from llm_replay.encoding.batches import build, flatten
from llm_replay.encoding.chunk_store import ChunkStore
from llm_replay.encoding.decode import Source, decode
from llm_replay.encoding.encode import Chunk, bounds_of, encode
from llm_replay.encoding.files import encode_files
from llm_replay.encoding.groups import encode_groups
from llm_replay.encoding.schema import Batch, Schema, Tensors
from llm_replay.encoding.writes import Attachment


class Layer(NamedTuple):
    """A ``Source`` on the wire. Its records lie in the data of the batch's chunk."""

    description: bytes
    rows: Ints
    entries: NDArray[Any]


@dataclass(frozen=True)
class Encoded:
    """A whole batch in a few NumPy arrays, which pickle's protocol 5 and Ray send without a copy."""

    description: bytes
    """The schema, as compressed JSON."""
    rows: Chunk
    files: dict[str, tuple[Ints, Chunk]]
    """For each axis by digest, its digests and its items."""
    layers: tuple[Layer, ...] = ()
    """They stand in for ``rows`` where some have an older schema, or late fields."""
    checksum: int | None = None
    """Only a write has one. Its values have been checked, and its groups are marked."""

    @property
    def schema(self) -> Schema:
        return _schema(self.description)

    def __len__(self) -> int:
        return len(self.rows.entries)


def to_wire(batch: Batch) -> Encoded:
    """Encode a batch, with its rows in their order. Its layout is checked, and its values are not."""
    schema, tensors = _columns(batch)
    rows = encode(schema, tensors, bounds_of(schema, tensors, len(batch)))
    return Encoded(_compress(schema.text), rows, _files(schema, tensors))


def write_to_wire(batch: Batch) -> Encoded:
    """Encode a batch for a storage to append. What ``validate`` would refuse gets its error."""
    schema, tensors = _columns(batch)
    if not len(batch):
        return to_wire(batch)
    encoded = Encoded(
        _compress(schema.text), encode_groups(schema, tensors, len(batch))[0], _files(schema, tensors)
    )
    return replace(encoded, checksum=_checksum(encoded))


def stored_to_wire(chunks: ChunkStore, keys: Ints) -> Encoded:
    """The live rows ``keys`` of a storage that has a schema."""
    from llm_replay.encoding.gather import gather

    schema, (records, sources) = chunks.schema, chunks.locate(keys)
    assert schema is not None
    data, entries = gather(sources or [Source(schema, np.arange(len(keys)), records)])
    layers = tuple(Layer(_compress(s.schema.text), s.rows, entries[at]) for at, s in enumerate(sources or ()))
    own = records.entries[records.places] if layers else entries[0]
    names = {name for axis in schema.by_digest for name in schema.part("files", axis.name).names}
    files = _files(schema, chunks.read(keys, names)) if names else {}
    return Encoded(_compress(schema.text), Chunk(data, own), files, layers)


def from_wire(encoded: Encoded) -> Batch:
    """The batch, in new tensors on the CPU."""
    schema, rows, records = encoded.schema, encoded.rows, _own(encoded.rows).records
    if encoded.checksum is not None:
        records = records.take(places_of(rows))
    sources = [
        Source(_schema(description), chosen.copy(), _own(Chunk(rows.data, entries)).records)
        for description, chosen, entries in encoded.layers
    ]
    tensors = decode(schema, records, None, sources)
    for axis in schema.by_digest:
        items = (
            encoded.files[axis.name][1] if axis.name in encoded.files else Chunk(rows.data, rows.entries[:0])
        )
        tensors |= decode(schema.part("files", axis.name), _own(items).records)
    return build(schema, tensors, (len(encoded),))


def check_intact(encoded: Encoded) -> None:
    """Raise if a write has changed since it was encoded. The kernels would trust its offsets."""
    if encoded.checksum is not None and encoded.checksum != _checksum(encoded):
        raise OSError(
            "These rows were damaged on their way to the buffer, and none is stored. Send them again."
        )


def write_from_wire(encoded: Encoded, first_key: int) -> tuple[Chunk, list[Attachment]]:
    """The rows and the files of a write that is intact, with entries that the storage may change."""
    schema, stop = encoded.schema, first_key + len(encoded)
    return _own(encoded.rows), [
        Attachment(
            schema.part("files", axis), np.stack([digests, np.full(len(digests), stop)], 1), _own(items)
        )
        for axis, (digests, items) in encoded.files.items()
    ]


def places_of(written: Chunk) -> Ints:
    """Where each row of the batch that was given lies in its chunk."""
    return np.argsort(np.arange(len(written.entries)) + written.entries["shift"])


_compress = lru_cache(64)(zlib.compress)


@lru_cache(64)
def _schema(description: bytes) -> Schema:
    return Schema.from_text(zlib.decompress(description))


def _columns(batch: Batch) -> tuple[Schema, Tensors]:
    tensors = flatten(batch)
    if isinstance(batch, Trajectories):
        check_layout(tensors)
    return Schema.of(batch, tensors), tensors


def _files(schema: Schema, tensors: Tensors) -> dict[str, tuple[Ints, Chunk]]:
    return {
        part.root: (labels[:, 0].copy(), chunk) for part, labels, chunk in encode_files(schema, tensors, 0)
    }


def _checksum(encoded: Encoded) -> int:
    digest = xxh3_64(b"%b %d" % (encoded.description, encoded.rows.newest))
    for digests, chunk in [(np.arange(0), encoded.rows), *encoded.files.values()]:
        for array in (digests, chunk.entries, chunk.data):
            digest.update(array.view(np.uint8).data)
    return digest.intdigest()


def _own(chunk: Chunk) -> Chunk:
    """Ray's arrays are read-only, and numba would compile its kernels again for those."""
    return chunk._replace(entries=chunk.entries.copy())
