import time
from xml.etree import ElementTree

import pytest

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
