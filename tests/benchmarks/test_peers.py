import contextlib
import shutil
import sys
import time
import types
from xml.etree import ElementTree

import pytest

from benchmarks.peers import __main__ as command
from benchmarks.peers import report
from benchmarks.peers.harness import ROOT, Remote, Row, interleave, peak_memory, race


def allocate(megabytes):
    print("noise on standard output")
    return lambda: len(b"x" * (megabytes * 2**20))


def test_works_take_turns_and_the_fastest_peer_is_reported():
    calls = []
    works = {name: lambda name=name: (calls.append(name), time.sleep(0.02)) for name in "ab"}
    interleave(works, seconds=0, rounds=2)
    assert "".join(calls) == "ab" + "ab" + "ba"
    row = race("case", int, {"slow": lambda: time.sleep(0.05), "quick": int}, limit=("floor", int), seconds=0)
    assert (row.peer, row.limit_name) == ("quick", "floor")


def test_peak_memory_is_the_childs_own():
    ballast = b"x" * 200 * 2**20
    small, large = peak_memory(allocate, 0), peak_memory(allocate, 100)
    assert small < len(ballast)
    assert large - small == pytest.approx(100 * 2**20, rel=0.1)


def test_a_remote_that_dies_says_so():
    with Remote(allocate, "many") as remote, pytest.raises(RuntimeError, match="allocate exited with code 1"):
        remote.time(1)


def test_a_ratio_above_one_is_always_a_win():
    assert Row("", "s", 1, "peer", 4).ratio == Row("", "tokens/s", 4, "peer", 1).ratio == 4
    assert Row("", "B", 1).ratio is None


def test_the_page_and_chart_are_redrawn_from_the_rows():
    topics = [report.Topic("demo", "R&D", "", "a CPU", [Row("a|b <c>", "s", 0.002, "peer", 0.005)])]
    page = report.rewrite((ROOT / "docs/performance.md").read_text(encoding="utf-8"), topics)
    assert r"| a\|b <c> | 2 ms | peer | 5 ms | 2.50x |" in page
    assert report.rewrite(page, topics) == page
    assert "a|b <c> (peer)" in ElementTree.fromstring(report.chart(topics)).itertext()


@pytest.mark.parametrize("fails", [False, True])
def test_the_rows_before_a_failure_are_published_and_marked(monkeypatch, tmp_path, fails):
    def run():
        yield Row("first", "s", 1, "peer", 3)
        if fails:
            raise MemoryError

    topic = types.ModuleType("benchmarks.peers.demo", "A demo.")
    topic.run = run
    shutil.copy(ROOT / "docs/performance.md", tmp_path)
    monkeypatch.setitem(sys.modules, topic.__name__, topic)
    monkeypatch.setattr(sys, "argv", ["peers", "demo"])
    monkeypatch.setattr(command, "topic_names", lambda: ["demo"])
    monkeypatch.setattr(command, "machine", lambda: "a CPU")
    monkeypatch.setattr(command, "DOCS", tmp_path)
    monkeypatch.setattr(command, "RECORD", tmp_path / "results.json")
    with pytest.raises(MemoryError) if fails else contextlib.nullcontext():
        command.main()
    page = (tmp_path / "performance.md").read_text(encoding="utf-8")
    assert "| first | 1 s | peer | 3 s | 3.00x |" in page
    assert (command.UNFINISHED in page) == fails


def test_a_peer_that_fails_its_grpo_step_costs_no_other_figure(monkeypatch):
    from benchmarks.peers import grpo_loops, grpo_step

    def measure(loop, steps):
        if loop is grpo_loops.trl:
            raise MemoryError
        return (1, 100, None) if loop is grpo_loops.ours else (2, 400, None)

    monkeypatch.setattr(grpo_step, "measure", measure)
    rows = []
    with pytest.raises(ExceptionGroup):
        rows.extend(grpo_step.run())
    assert [row.ratio for row in rows] == [None, 2, 4, 2, 4]
    assert "MemoryError" in rows[0].note
