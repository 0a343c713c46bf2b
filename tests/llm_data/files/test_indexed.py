import pickle
import struct
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_data import Trajectories
from llm_data.files import IndexedDataset, write_indexed

ROWS = [[5, 65_535, 0], [], [7]]


@pytest.fixture(scope="module")
def megatron():
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        # Megatron names it on import, its data sets never use it, and torch 2.16 has dropped it.
        patch.setattr(torch.jit, "script", lambda function: function, raising=False)
        return pytest.importorskip("megatron.core.datasets.indexed_dataset")


@given(st.data(), st.sampled_from([2, 65_536, 65_537, 2**24 + 1]), st.sampled_from(["megatron", "fairseq"]))
def test_round_trips_are_exact(tmp_path_factory, data, vocab, layout):
    rows = data.draw(
        st.lists(st.lists(st.integers(0, vocab - 1) | st.just(vocab - 1), max_size=5), max_size=5)
    )
    prefix = tmp_path_factory.mktemp("indexed") / "train.en-de.en"
    batch = Trajectories.from_lists(rows[1:], [[True] * len(row) for row in rows[1:]])
    assert write_indexed([*rows[:1], batch], prefix, vocab, layout=layout) == len(rows)
    dataset = pickle.loads(pickle.dumps(IndexedDataset(prefix)))
    assert [ids.tolist() for ids in dataset] == rows
    assert all(ids.dtype == torch.int64 for ids in dataset)
    lists = dataset.trajectories(range(len(rows))).to_lists()
    assert (lists["ids"], lists["mask"]) == (rows, [[i > 0 for i in range(len(row))] for row in rows])
    size = prefix.with_name("train.en-de.en.bin").stat().st_size
    assert size == sum(map(len, rows)) * (2 if vocab <= 65_536 else 4)


@pytest.mark.parametrize(("vocab", "dtype"), [(65_536, np.uint16), (150_000, np.int32)])
def test_megatron_reads_ours_and_writes_the_same_bytes(megatron, tmp_path, vocab, dtype):
    write_indexed(ROWS, tmp_path / "ours", vocab)
    reader = megatron.IndexedDataset(str(tmp_path / "ours"))  # its arrays are valid only while it lives
    assert [ids.tolist() for ids in reader[0:3]] == ROWS
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    for row in ROWS:
        builder.add_document(torch.tensor(row), [len(row)])
    builder.finalize(str(tmp_path / "theirs.idx"))
    for suffix in "idx", "bin":
        assert (tmp_path / f"ours.{suffix}").read_bytes() == (tmp_path / f"theirs.{suffix}").read_bytes()


@pytest.mark.parametrize("multimodal", [False, True])
def test_we_read_megatrons_documents(megatron, tmp_path, multimodal):
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "a.bin"), np.int64, multimodal)
    builder.add_document(torch.tensor([1, 2, 2**40]), [2, 1], [0, 0])
    builder.add_item(torch.tensor([4]))
    builder.end_document()
    builder.finalize(str(tmp_path / "a.idx"))
    dataset = IndexedDataset(tmp_path / "a.idx")
    assert ([ids.tolist() for ids in dataset], dataset.documents.tolist()) == (
        [[1, 2], [2**40], [4]],
        [0, 2, 3],
    )


def test_fairseqs_layout_byte_for_byte(tmp_path):
    write_indexed(ROWS, tmp_path / "a", 65_536, layout="fairseq")
    expected = b"MMIDIDX\0\0" + struct.pack("<QBQ3i3q", 1, 8, 3, 3, 0, 1, 0, 6, 6)
    assert (tmp_path / "a.idx").read_bytes() == expected


def test_an_id_outside_the_vocabulary_is_refused_and_nothing_changes(tmp_path):
    write_indexed(ROWS, tmp_path / "a", 65_536)
    with pytest.raises(ValueError, match="sequence 1 has id 70000"):
        write_indexed([[1], [2, 70_000]], tmp_path / "a", 65_536)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.bin", "a.idx"]
    assert [ids.tolist() for ids in IndexedDataset(tmp_path / "a")] == ROWS


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("a.bin", lambda data: data[:-2], "has 6 bytes"),
        ("a.idx", lambda data: data[:-1], "is cut short"),
        ("a.idx", lambda data: b"", "is not a fairseq or Megatron index"),
        ("a.idx", lambda data: b"TNTIDX" + data, "has the old"),
        ("a.idx", lambda data: data[:34] + b"\x7f" + data[35:], "is damaged: sequence 0"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, change, cause):
    write_indexed(ROWS, tmp_path / "a", 65_536)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(ValueError, match=f"{name} {cause}"):
        IndexedDataset(tmp_path / "a")[0]
