"""A reader written from docs/format.md with nothing of the library, so that the page and the files agree."""

import json
import math
import struct
from pathlib import Path

import pytest
import torch
from xxhash import xxh64_intdigest as xxh64

from llm_replay import LazyMemmapStorage, ReplayBuffer
from tests.llm_replay.rows import numbered, rich, steps


def read_record(data, at, counts, columns, checksum):
    """The row's columns as bytes, and its checksum."""
    omitted, pieces, runs, width = struct.unpack_from("<IIIB", data, at)
    row = dict.fromkeys((column["name"] for column in columns), b"")
    for back, count in struct.iter_unpack("<II", data[at + 13 : at + 13 + 8 * pieces]):
        piece = data[at - back : at - back + count * width]
        checksum = xxh64(piece, checksum)
        row["tokens.ids"] += b"".join(
            piece[i : i + width].ljust(8, b"\0") for i in range(0, len(piece), width)
        )
    table = at + 13 + 8 * pieces
    at = table + 8 * runs
    for word, version in struct.iter_unpack("<Ii", data[table:at]):
        length, mask = word >> 2, word & 1
        row["tokens.mask"] += bytes([mask]) * length
        row["tokens.version"] += struct.pack("<i", version) * length
        if word & 2:
            row["tokens.log_probs"] += data[at : at + 4 * length]
            at += 4 * length
        else:
            row["tokens.log_probs"] += struct.pack("<I", 0x7FC00000 * mask) * length
    return row | read_columns(data, at, counts, columns[:-4], omitted), checksum


def read_columns(data, at, counts, columns, omitted=0):
    row = {}
    for column in columns:
        count, default = counts[column["axis"]], bytes.fromhex(column["default"])
        if default:
            omitted, is_omitted = divmod(omitted, 2)
            if is_omitted:
                row[column["name"]] = default * count
                continue
        size = count * getattr(torch, column["dtype"]).itemsize * math.prod(column["shape"])
        row[column["name"]], at = data[at : at + size], at + size
    return row


def read_store(folder):
    """The live rows, in the order that they were given."""
    manifest = (folder / "manifest").read_bytes()
    magic, version, head, _, rows, _, digest, *body_check, checksum = struct.unpack_from(
        "<8sQqqqQQQQQ", manifest
    )
    assert (magic, version, checksum) == (b"LLMSTORE", 1, xxh64(manifest[:72]))
    assert body_check == [len(manifest[80:]), xxh64(manifest[80:])]
    body, found = json.loads(manifest[80:]), {}
    body["segments"][-1] |= {"rows": rows, "digest": f"{digest:016x}"}
    for segment in (s for s in body["segments"] if s["first_key"] + s["rows"] > head):
        data, index = ((folder / f"{segment['name']}.{kind}").read_bytes() for kind in ("data", "index"))
        magic, version, length, checksum = struct.unpack_from("<8sQQQ", data)
        assert (magic, version, checksum) == (b"LLMROWS\0", 1, xxh64(data[32 : 32 + length]))
        assert json.loads(data[32 : 32 + length]) == body["schema"]
        assert xxh64(index[: 41 * segment["rows"]]) == int(segment["digest"], 16)
        for key in range(max(head, segment["first_key"]), segment["first_key"] + segment["rows"]):
            entry = index[41 * (key - segment["first_key"]) :][:41]
            at, expected, size, tokens, turns, info, _, shift, _ = struct.unpack("<qQIIIIiiB", entry)
            counts = {"rows": 1, "tokens": tokens, "turns": turns, "info": info}
            checksum = xxh64(data[at : at + size], xxh64(entry[16:], key))
            if body["schema"]["kind"] == "trajectories":
                found[key + shift], checksum = read_record(
                    data, at, counts, body["schema"]["columns"], checksum
                )
            else:
                found[key + shift] = read_columns(data, at, counts, body["schema"]["columns"])
            assert checksum == expected
    return [found[place] for place in sorted(found)]


def assert_same(rows, columns):
    for name in rows[0]:
        assert b"".join(row[name] for row in rows) == columns[name].view(torch.uint8).numpy().tobytes(), name
    assert {name for name in columns if "offsets" not in name} == rows[0].keys()


@pytest.mark.parametrize("top_id", [3, 2**20, 2**30, 2**40])
def test_trajectories_are_as_specified(tmp_path, top_id):
    with ReplayBuffer(LazyMemmapStorage(100, path=tmp_path)) as buffer:
        for seed in range(20):
            buffer.extend(rich(seed, top_id=top_id))
        assert_same(read_store(tmp_path), buffer[:].columns())


def test_tensordicts_are_as_specified(tmp_path):
    with ReplayBuffer(LazyMemmapStorage(5, path=tmp_path)) as buffer:
        buffer.extend(steps(range(7)))
    assert_same(read_store(tmp_path), dict(steps(range(2, 7))))


def test_a_store_written_in_version_1_still_opens():
    """The folder was written once, and must never be regenerated."""
    with ReplayBuffer.open(Path(__file__).parent / "version_1", readonly=True) as buffer:
        assert buffer[:] == numbered([4, 8, 5, 70_000], version=3)
