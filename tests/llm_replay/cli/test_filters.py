"""``show`` and ``export`` by reward, version and best of the group, and data sets of messages."""

import json
import re

import pytest

from llm_data import Trajectories, Transcript, read_chats
from llm_data.chat.images import image_part
from llm_data.files import read_trajectories
from llm_replay import LazyMemmapStorage, ReplayBuffer
from llm_replay.cli import filters
from llm_replay.cli.main import main
from tests.llm_data.chat.dialogues import FORGETFUL, encode, make_tokenizer, user
from tests.vision import file_of, picture, tiny_processor, tiny_vision_model

# Each episode's question, version, reward and replies. The second has two rows, and the last repeats it.
EPISODES = [
    ("a", 0, 0.2, ["A1"]),
    ("a", 0, 0.7, ["<think>hm</think>A2", "A3"]),
    ("b", 1, 0.3, ["B1"]),
    ("b", 1, None, ["B2"]),
    ("b", 1, 0.1, ["B3"]),
    ("a", 2, 0.7, ["<think>hm</think>A2", "A3"]),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("filters"), make_tokenizer(FORGETFUL)
    tokenizer.save_pretrained(folder / "tokenizer")
    episodes = []
    for question, version, reward, replies in EPISODES:
        transcript = Transcript(tokenizer, [user(question)])
        transcript.group_id = version
        for reply in replies:
            transcript.add_reply(encode(tokenizer, f"{reply}<|im_end|>"), version=version)
            transcript.add_messages([user("More?")])
        episodes.append(transcript.finish(reward))
    with ReplayBuffer(LazyMemmapStorage(100, path=folder / "store")) as buffer:
        buffer.extend(Trajectories.cat(episodes))
    Trajectories.cat(episodes)[2:].save(folder / "cut")
    return folder


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(filters, "PAGE_ROWS", 2)
    named = ["--tokenizer", str(folder / "tokenizer")]
    return lambda command, line, source="store": main([command, str(folder / source), *line.split(), *named])


@pytest.mark.parametrize(
    ("options", "firsts", "rewards"),
    [
        ("--min-reward 0.7", [1, 6], [0.7] * 4),
        ("--max-reward 0.2", [0, 5], [0.2, 0.1]),
        ("--min-version 1 --max-version 1 --min-reward 0", [3, 5], [0.3, 0.1]),
        ("--best", [1, 3], [0.7, 0.7, 0.3]),
        ("--best --min-version 1", [3, 6], [0.3, 0.7, 0.7]),
        ("--best --per-group 2 --min-reward 0.2", [0, 1, 3], [0.7, 0.7, 0.2, 0.3]),
    ],
)
def test_show_and_export_take_the_same_whole_episodes(run, capsys, options, firsts, rewards):
    assert run("show", options) == 0
    assert list(map(int, re.findall(r"== Row (\d+)", capsys.readouterr().out))) == firsts
    assert run("export", f"a.parquet {options}") == 0
    assert read_trajectories("a.parquet").rows.reward.tolist() == pytest.approx(rewards)


def test_messages_are_one_record_an_episode_or_a_pair(run, tmp_path, capsys):
    assert run("export", "all.jsonl --messages") == run("export", "best.jsonl --messages --best") == 0
    assert len(list(read_chats("all.jsonl"))) == 6
    replies = [
        {"role": "assistant", "content": "A2", "reasoning_content": "hm"},
        {"role": "assistant", "content": "A3"},
    ]
    best = [user("a"), replies[0], user("More?"), replies[1]]
    assert json.loads((tmp_path / "best.jsonl").read_text().splitlines()[0]) == {
        "messages": best,
        "reward": 0.7,
    }
    assert run("export", "pairs.jsonl --messages --pairs --margin 0.5") == 0
    assert capsys.readouterr().out.endswith("Wrote 1 pairs to pairs.jsonl\n")
    (pair,) = read_chats("pairs.jsonl")
    assert (pair.messages, pair.rejected[-1]["content"]) == (best, "A1")
    assert run("export", "pairs.parquet --pairs --min-reward 0.3") == 0
    assert len(read_trajectories("pairs.parquet").groups()) == 2


def test_an_episode_that_lacks_a_row_is_left_out_with_a_word(run, capsys):
    assert run("export", "a.jsonl --messages", "cut") == 0
    assert "Left out 1 rows" in capsys.readouterr().err
    assert len(list(read_chats("a.jsonl"))) == 4


def test_mistakes_are_named_and_write_nothing(run, tmp_path, capsys):
    for command, line, problem in [
        ("export", "a.jsonl --min-reward 5", "no episode of"),
        ("show", "--best --min-version 9", "no episode of"),
        ("export", "a.jsonl --margin 1", "--margin needs --pairs"),
        ("export", "a.jsonl --pairs --best", "leave out --best"),
        ("export", "a.jsonl --per-group 2", "need --best or --pairs"),
        ("show", "--cut-off", "need --best"),
        ("export", "a.idx --pairs", "would train the rejected side"),
        ("export", "a.parquet --messages", "must end in .jsonl"),
        ("export", "a.jsonl --messages --tools absent.json", "absent.json"),
    ]:
        assert run(command, line) == 2
        assert problem in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("ignore::llm_data.SlowScoringWarning")
def test_a_vision_models_name_gives_every_command_its_processor(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for saved in tiny_processor("gemma3"), tiny_vision_model("gemma3"):
        saved.save_pretrained("model")
    asked = user([image_part(file_of(picture())), {"type": "text", "text": "What is it?"}])
    record = {"messages": [asked, {"role": "assistant", "content": "Noise."}]}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert main(["import", "a.jsonl", "store", "--tokenizer", "model"]) == 0
    assert main(["export", "store", "b.jsonl", "--messages", "--tokenizer", "model"]) == 0
    assert json.loads((tmp_path / "b.jsonl").read_text()) == record
    assert main(["audit", "store", "--model", "model"]) == main(["view", "store", "--model", "model"]) == 0
    assert "no processor" not in capsys.readouterr().out
    assert "data:image/png" in (tmp_path / "store.html").read_text()
