import pytest
import torch
from tensordict import TensorDict

from llm_data import tokenize_chats
from llm_replay import LazyMemmapStorage, ReplayBuffer
from llm_replay.cli.main import main
from llm_replay.viewer.terminal import episode_texts

ESCAPES = "\x1b]0;title\x07\x1b[2J\r鬱蒼\n== Row 7: fake"


@pytest.fixture
def batch(tokenizer):
    replies = ["first", ESCAPES, "last"]
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}] for text in replies]
    batch = tokenize_chats(chats, tokenizer)
    batch.info = [None, {"note": ESCAPES + "\x9b"}, None]
    return batch


def store(path, data):
    with ReplayBuffer(LazyMemmapStorage(10, path=path)) as buffer:
        buffer.extend(data)
    return str(path)


def test_show_prints_text_and_never_an_escape(batch, tokenizer, tmp_path, capsys):
    path = store(tmp_path / "store", batch)
    assert main(["show", path, "--tokenizer", tokenizer.name_or_path, "--row", "-2", "-n", "1"]) == 0
    out = capsys.readouterr().out
    assert r"\x1b]0;title\x07\x1b[2J\r鬱蒼" in out
    assert not set(out) & set("\x1b\x07\r\x9b")
    assert [line[:10] for line in out.split("\n") if line.startswith("==")] == ["== Row 1: "]


def test_in_colour_only_the_policys_tokens_are_bright(batch, tokenizer):
    (text,) = episode_texts(batch[0], [0], tokenizer, colour=True)
    assert "\x1b[0mfirst<|im_end|>" in text
    assert text.count("\x1b[2m") == text.count("\x1b[0m") - 1


def test_view_reads_stores_saved_batches_and_chats(batch, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store("store", batch)
    batch.save("saved")
    (tmp_path / "chats.jsonl").write_text('{"question": "Hi", "answer": "first"}\n')
    for name in ("store", "saved", "chats.jsonl"):
        assert main(["view", name, "--tokenizer", tokenizer.name_or_path]) == 0
        assert '["first",' in (tmp_path / f"{name}.html").read_text()


def test_bad_input_gets_one_line(batch, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    store("store", batch)
    store("classic", TensorDict(x=torch.zeros(3), batch_size=[3]))
    (tmp_path / "chats.jsonl").write_text('{"question": "Hi", "answer": "first"}\n')
    for arguments, cause in [
        (["show", "store", "--row", "3"], "has 3 rows, and no row 3"),
        (["view", "classic"], "not Trajectories"),
        (["view", "absent"], "absent"),
        (["view", "chats.jsonl"], "--tokenizer"),
        (["view", "chats.jsonl", "-o", "chats.jsonl"], "is the input"),
    ]:
        assert main(arguments) == 2
        assert cause in capsys.readouterr().err
    assert not list(tmp_path.glob("*.html"))
