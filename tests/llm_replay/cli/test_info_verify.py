import json

import pytest

from llm_replay import GroupSampler, LazyMemmapStorage, ReplayBuffer
from llm_replay.cli.main import main
from tests.llm_replay.rows import flip, numbered, numbers_of

ORDER = [0, 4, 1, 5, 2, 3, 8]


@pytest.fixture
def store(tmp_path):
    with ReplayBuffer(LazyMemmapStorage(100, path=tmp_path / "store")) as buffer:
        buffer.extend(numbered(ORDER, version=2))
        buffer.extend(numbered([12], version=5))
    return tmp_path / "store"


def test_info(store, capsys):
    assert main(["info", str(store), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert [facts[name] for name in ("rows", "groups", "oldest_version", "newest_version")] == [8, 4, 2, 5]
    assert facts["tokens"] == len(numbered([*ORDER, 12]).tokens.ids)
    assert main(["info", str(store)]) == 0
    assert "tokens.log_probs" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["info", "verify"])
def test_an_empty_store_is_fine_and_a_wrong_path_is_one_line(command, tmp_path, capsys):
    assert main([command, str(tmp_path)]) == 2
    assert capsys.readouterr().err.count("\n") == 1
    ReplayBuffer(LazyMemmapStorage(1, path=tmp_path)).close()
    assert main([command, str(tmp_path)]) == 0


def test_verify_passes_an_intact_store(store, capsys):
    assert main(["verify", str(store)]) == 0
    assert capsys.readouterr().out == "8 of 8 rows are intact\n"


def test_salvage_keeps_order_groups_and_versions(store, tmp_path, capsys):
    (file,) = store.glob("*.index")
    flip(file, 4 * 41 + 20)  # the first row of the second group
    before = {file: file.read_bytes() for file in store.iterdir()}
    assert main(["verify", str(store), "--salvage", str(tmp_path / "new")]) == 1
    assert file.name in capsys.readouterr().out
    assert before == {file: file.read_bytes() for file in store.iterdir()}
    buffer = ReplayBuffer.open(tmp_path / "new", sampler=GroupSampler(max_uses=1))
    assert (numbers_of(buffer[:]), buffer.version) == ([0, 1, 5, 2, 3, 8, 12], 5)
    assert sorted(map(numbers_of, buffer.batches(1))) == [[0, 1, 2, 3], [5], [8], [12]]


def test_salvage_needs_no_manifest_and_overwrites_no_store(store, tmp_path):
    (store / "manifest").unlink()
    assert main(["verify", str(store), "--salvage", str(store)]) == 2
    assert main(["verify", str(store), "--salvage", str(tmp_path / "new")]) == 1
    assert numbers_of(ReplayBuffer.open(tmp_path / "new")[:]) == [*ORDER, 12]


@pytest.mark.parametrize(("name", "kind"), [("kept.parquet", "a file"), ("saved", "a saved batch")])
def test_rollouts_that_are_no_store_are_named_with_what_takes_them(name, kind, tmp_path, capsys):
    (tmp_path / "kept.parquet").touch()
    numbered([0]).save(tmp_path / "saved")
    expected = f"{name} is {kind}, not a store"
    for command in "info", "verify":
        assert main([command, str(tmp_path / name)]) == 2
        error = capsys.readouterr().err
        assert expected in error and "`llm-replay show`" in error
    for readonly in True, False:
        with pytest.raises(FileNotFoundError, match=expected):
            ReplayBuffer.open(tmp_path / name, readonly)
