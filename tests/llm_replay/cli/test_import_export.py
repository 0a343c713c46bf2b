import json
import os

import pytest

from llm_data import Trajectories, read_chats, tokenize_chats
from llm_data.files import IndexedDataset, TrajectoryDataset, read_trajectories, write_trajectories
from llm_replay.buffer import ReplayBuffer
from llm_replay.cli import importing
from llm_replay.cli.main import main
from tests.llm_data.files.batches import MASKS, make_batch

CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
GOOD = [{"task": f"{n} + 1?", "gold": n + 1, "ok": n % 2 == 0} for n in range(5)]
COLUMNS = ["--column", "prompt=task", "--column", "completion=gold"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_small_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(importing, "_BATCH_RECORDS", 2)


@pytest.fixture(scope="module")
def named(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save_pretrained(folder)
    return ["--tokenizer", str(folder)]


def save(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def stored(path):
    with ReplayBuffer.open(path, readonly=True) as buffer:
        return buffer[:]


def test_chats_go_into_a_store_and_out_in_every_format(tmp_path, tokenizer, named, capsys):
    save(tmp_path / "a.jsonl", GOOD)
    assert main(["import", "a.jsonl", "store", *named, *COLUMNS, "--reward", "ok"]) == 0
    printed = capsys.readouterr()
    assert (printed.out, "5/5" in printed.err) == ("Wrote 5 rows to store\n", True)
    batch = stored("store")
    expected = tokenize_chats(
        read_chats("a.jsonl", columns={"prompt": "task", "completion": "gold"}), tokenizer
    )
    ids = expected.to_lists()["ids"]
    assert (batch.to_lists()["ids"], batch.rows.reward.tolist()) == (ids, [1, 0, 1, 0, 1])
    assert batch.tokens.mask.equal(expected.tokens.mask)

    for name in "b.parquet", "b.jsonl", "b.idx":
        assert main(["export", "store", name, *named]) == 0
    assert read_trajectories("b.parquet") == batch
    assert [row.tolist() for row in IndexedDataset("b")] == ids
    texts = [json.loads(line)["text"] for line in (tmp_path / "b.jsonl").read_text().splitlines()]
    assert texts == [tokenizer.decode(row) for row in ids]
    assert main(["import", "b.idx", "again"]) == 0
    assert stored("again").to_lists()["ids"] == ids


def test_a_store_survives_parquet_with_its_groups_whole(capsys):
    batch = make_batch(MASKS * 3, info=list(range(9)), vocab=2**24)
    write_trajectories(batch, "a.parquet")
    assert main(["import", "a.parquet", "store", "--quiet"]) == 0
    assert main(["export", "store", "b.arrow", "--quiet"]) == 0
    assert (read_trajectories("b.arrow"), capsys.readouterr().err) == (batch, "")
    with ReplayBuffer.open("store", readonly=True) as buffer:
        assert Trajectories.cat(TrajectoryDataset(buffer)) == batch


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"text": "q"}, "no conversation"),
        ({"prompt": "q", "ok": "high"}, "not a finite number"),
        ({"messages": [{"role": "user", "content": "q"}, CALL], "ok": 1}, "template"),
    ],
)
def test_a_bad_record_leaves_nothing_or_is_skipped_and_counted(tmp_path, named, capsys, bad, cause):
    good = {"prompt": "q", "completion": "a", "ok": 1}
    save(tmp_path / "a.jsonl", [good, good, bad, good])
    command = ["import", "a.jsonl", "store", *named, "--reward", "ok", "--quiet"]
    assert main(command) == 2
    message = capsys.readouterr().err
    assert message.startswith("llm-replay: a.jsonl, record 3 (line 3): ") and cause in message
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]
    assert main([*command, "--skip-bad"]) == 0
    assert "Skipped 1 of 4 records" in capsys.readouterr().err
    assert len(stored("store")) == 3


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("import a.parquet store", "not an empty folder"),
        ("import a.jsonl new", "needs --tokenizer"),
        ("import a.parquet b.csv", "must be a new store's folder"),
        ("import missing.csv new", "missing.csv is not a file"),
        ("export store a.parquet", "--force"),
        ("export store b.jsonl", "needs --tokenizer"),
        ("export store b.idx", "--vocab-size"),
        ("export store b.idx --vocab-size 2", "outside a vocabulary of 2"),
        ("export store b.txt", "must end in"),
        ("export store b.IDX --vocab-size 100", "must end in"),
        ("export store b.parquet --chat-template a.jsonl", "--chat-template needs --tokenizer"),
    ],
)
def test_a_command_that_cannot_be_carried_out_changes_nothing(tmp_path, capsys, command, cause):
    save(tmp_path / "a.jsonl", [{"prompt": "q"}])
    write_trajectories(make_batch(MASKS, vocab=100), "a.parquet")
    main(["import", "a.parquet", "store"])
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    assert main(command.split()) == 2
    assert cause in capsys.readouterr().err
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_the_jsonl_export_is_refused_as_input(named, capsys):
    write_trajectories(make_batch(MASKS, vocab=1000), "a.parquet")
    assert main(["export", "a.parquet", "a.jsonl", *named]) == 0
    into_store = ["import", "a.jsonl", "store"]
    for command in ["show", "a.jsonl"], into_store, [*into_store, "--column", "messages=turns", "--skip-bad"]:
        assert main([*command, *named]) == 2
        assert "is for reading" in capsys.readouterr().err


def test_an_imported_store_is_on_the_disk_before_its_name_is_and_can_be_continued(
    tmp_path, named, monkeypatch
):
    save(tmp_path / "a.jsonl", GOOD)
    store, synced = tmp_path / "store", set()
    monkeypatch.setattr(os, "fsync", lambda fd: synced.add((os.fstat(fd).st_ino, store.exists())))
    assert main(["import", "a.jsonl", "store", *named, *COLUMNS, "--quiet"]) == 0
    written = [store, *(file for file in store.iterdir() if file.stat().st_size)]
    assert synced >= {(path.stat().st_ino, False) for path in written} | {(tmp_path.stat().st_ino, True)}
    with ReplayBuffer.open(store) as buffer:
        buffer.extend(buffer.sample(2))
    assert len(stored(store)) == len(GOOD) + 2
