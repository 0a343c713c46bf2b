"""``view --follow``: a store while it is written, in a real browser."""

import http.client
import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import closing

import pytest
import torch

from llm_data import Trajectories, Transcript
from llm_replay import LazyMemmapStorage, ReplayBuffer
from llm_replay.cli.inputs import Following, Paths
from llm_replay.cli.main import main
from llm_replay.viewer import live
from tests.llm_replay.viewer.test_page import MARKUP, listed


@pytest.fixture
def groups(tokenizer):
    def make(*numbers, size=2, reward=lambda n: float(n)):
        batches = []
        for number in numbers:
            for n in range(size):
                transcript = Transcript(tokenizer, [{"role": "user", "content": f"Question {number}?"}])
                transcript.group_id = number
                ids = tokenizer.encode(f"Reply {number}.{n} {MARKUP}" + "\nmore" * 60 * (number == 5))
                transcript.add_reply([*ids, tokenizer.eos_token_id], [-1.0] * (len(ids) + 1), version=number)
                batches.append(transcript.finish(reward(n), info={"note": MARKUP}))
        return Trajectories.cat(batches)

    return make


@pytest.fixture
def store(tmp_path):
    with ReplayBuffer(LazyMemmapStorage(80, path=tmp_path / "run")) as buffer:
        yield buffer


@pytest.fixture
def serve(tmp_path, store, tokenizer, monkeypatch):
    monkeypatch.setattr(live, "_REST", 0)
    servers = []

    def start(*paths, max_episodes=1000):
        latest = Following(Paths(paths or [tmp_path / "run"]), tokenizer)
        servers.append(
            (live.LiveServer(live.LiveData(latest, tokenizer, max_episodes, 10**6), MARKUP, 0), latest)
        )
        threading.Thread(target=servers[-1][0].serve_forever, args=[0.01]).start()
        return servers[-1][0]

    yield start
    for server, latest in servers:
        server.shutdown()
        server.server_close()
        latest.close()


def get(port, path="/data", **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(
            "GET", path, headers={key.replace("_", "-"): value for key, value in headers.items()}
        )
        response = connection.getresponse()
        return response.status, response.getheader("ETag"), response.read()


def test_new_rows_appear_and_the_reader_keeps_place_and_filters(browser, serve, store, groups):
    server, trouble = serve(), []
    with browser.new_context(viewport={"width": 1400, "height": 700}) as context:
        tab = context.new_page()
        tab.on("pageerror", lambda error: trouble.append(error))
        tab.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        tab.on("request", lambda request: request.url.startswith(server.url) or trouble.append(request.url))
        tab.goto(server.url)
        tab.wait_for_selector("#status:has-text('Waiting for the first rows')")
        keys = store.extend(groups(*range(35)))
        tab.wait_for_selector("#scope:has-text('70 episodes')")
        assert listed(tab)[:2] == [69, 68]

        tab.fill("#min-reward", "1")
        tab.fill("#search", "reply")
        tab.select_option("#colour", "logProb")
        tab.click("#list button:has-text('Reply 5.1')")
        tab.click(".chosen >> text=info")
        tab.evaluate(
            "scrollTo(0, 500);"
            "getSelection().selectAllChildren(document.querySelector('.chosen .assistant .text'))"
        )

        def place():
            boxes = [
                tab.locator(it).bounding_box()["y"]
                for it in ("#list [aria-current=true]", ".chosen .assistant")
            ]
            values = [tab.input_value(it) for it in ("#min-reward", "#search", "#colour")]
            return (
                [round(y) for y in boxes],
                values,
                tab.inner_text(".chosen .aside .text"),
                tab.inner_text("#shared"),
            )

        before, selected = place(), tab.evaluate("String(getSelection())")
        assert (
            tab.evaluate("scrollY > 0 && document.getElementById('list').scrollTop > 0")
            and "Reply 5.1" in selected
        )
        store.extend(groups(*range(35, 42)))  # which evicts the first two groups
        tab.wait_for_selector("#list button:has-text('Reply 41.1')", state="attached")
        assert (place(), tab.evaluate("String(getSelection())")) == (before, selected)
        assert (len(listed(tab)), tab.inner_text(".chosen h3")) == (40, "Row 7 · reward 1")

        store.update(keys[11:12], reward=torch.tensor([3.0]))
        tab.wait_for_selector(".chosen h3:has-text('reward 3')", state="attached")
        assert place() == before
        store.extend(groups(*range(42, 50)))
        tab.wait_for_selector("#group-title:has-text('no longer')", state="attached")
        assert "Reply 5.1 </script><img src=x onerror=alert(1)>" in tab.inner_text(".chosen .assistant")
        assert (tab.locator("img").count(), tab.inner_text("h1")[:13], trouble) == (0, "</script><img", [])

        server.shutdown()
        server.server_close()
        tab.wait_for_selector("#status:has-text('does not answer')", state="attached")
        assert len(listed(tab)) == 40


def test_the_newest_episodes_come_first_whichever_store_has_them(tmp_path, browser, serve, store, groups):
    store.extend(groups(0, 2, size=1))
    with ReplayBuffer(LazyMemmapStorage(80, path=tmp_path / "other")) as other, browser.new_page() as tab:
        other.extend(groups(1, 3, size=1))
        tab.goto(serve(tmp_path / "run", tmp_path / "other").url)
        tab.wait_for_selector("#scope:has-text('4 episodes')")
        store.extend(groups(4, 6, size=1))
        tab.wait_for_selector("#scope:has-text('6 episodes')")
        assert re.findall(r"Reply (\d)", tab.inner_text("#list")) == list("642301")


def test_only_loopback_names_are_answered(serve, store, groups):
    store.extend(groups(0))
    host, port = serve().server_address
    assert host == "127.0.0.1"
    for name in "localhost:9000", "127.0.0.1", f"[::1]:{port}":
        assert get(port, Host=name)[0] == 200
    for name in "rebound.invalid", f"localhost.rebound.invalid:{port}", "":
        assert [get(port, path, Host=name)[0] for path in ("/", "/data")] == [403, 403]
    assert get(port, "/manifest")[0] == 404


def test_unchanged_data_is_not_sent_again_and_the_newest_of_each_store_is_shown(
    tmp_path, serve, store, groups
):
    store.extend(groups(0, 1, 2))
    with ReplayBuffer(LazyMemmapStorage(80, path=tmp_path / "other")) as other:
        port = serve(tmp_path / "run", tmp_path / "other", max_episodes=4).server_address[1]
        tag = get(port)[1]
        assert get(port, If_None_Match=tag)[::2] == (304, b"")
        other.extend(groups(3, 4))
        data = json.loads(get(port, If_None_Match=tag)[2])
    assert ([episode["version"] for episode in data["episodes"]], data["trends"]["episodes"]) == (
        [2, 2, 4, 4],
        10,
    )


def test_a_source_that_cannot_be_read_is_tried_again(tmp_path, serve, groups):
    port = serve(tmp_path / "later").server_address[1]
    assert get(port)[0] == 503
    groups(0).save(tmp_path / "later")
    assert get(port)[0] == 200


def test_what_cannot_be_followed_is_refused(tmp_path, serve, store, capsys):
    path, taken = str(tmp_path / "run"), str(serve().server_address[1])
    for arguments, problem in [
        ([path, "--follow", "--port", taken], "Choose another --port"),
        ([path, "--follow", "-o", "a.html"], "leave out --output"),
        ([path, "--port", "1"], "--port needs --follow"),
        ([f"{path}-typo", "--follow"], "run-typo"),
    ]:
        assert main(["view", *arguments]) == 2
        assert problem in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_prints_its_address_and_stops_on_ctrl_c(tmp_path, store, groups):
    command = [sys.executable, "-m", "llm_replay.cli.main", "view", str(tmp_path / "run"), "--follow"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/", process.stdout.readline())[1])
            store.extend(groups(0))
            assert len(json.loads(get(port)[2])["episodes"]) == 2
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
