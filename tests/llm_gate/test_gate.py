"""Whole runs of the gate. Each costs several processes, so one run shows many cases."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.llm_gate.outside import BENCHMARK, FAST, QUICK, SLOW, Outside

KIT = """
    import mmap, time

    def steady(n=2_000): return sum(range(n))
    def spin(): return sum(range({up} * 2_000))
    def wait(): time.sleep({up} * 0.004)
    def quicken(): return sum(range({down} * 2_000))
    def deliberate(): return sum(range({up} * 2_000))

    def allocate():
        time.sleep(0.005)
        return len(bytes({up} * 10_000_000))

    def touch(megabytes):
        block = mmap.mmap(-1, megabytes * 2**20)
        block.write(b"x" * len(block))
        return block

    def build_table(): return touch({up} * 8)
"""
SUITE = """
    import pathlib, pytest, kit

    @pytest.mark.parametrize("n", [1_000, 3_000], ids=["a|b", "<i>"])
    def test_steady(benchmark, n):
        pathlib.Path("output.txt").write_text("a benchmark may write files")
        assert benchmark(kit.steady, n=n) == sum(range(n))
        assert benchmark.stats["mean"] > 0

    class TestClass:
        @pytest.mark.benchmark(group="gpu")
        def test_grouped(self, benchmark): benchmark(kit.steady)

    def test_spin(benchmark): benchmark(kit.spin)
    def test_wait(benchmark): benchmark(kit.wait)
    def test_quicken(benchmark): benchmark(kit.quicken)
    def test_deliberate(benchmark): benchmark(kit.deliberate)
    def test_allocate(benchmark): benchmark(kit.allocate)
    def test_set_up(benchmark): benchmark(lambda table: kit.steady(), kit.build_table())

    @pytest.fixture
    def stack(): return [1, 2, 3]

    def test_pedantic(benchmark, stack):
        benchmark.pedantic(lambda: (stack.pop(), kit.steady(200_000)), rounds=2, warmup_rounds=1)
        assert stack == []

    def test_skips(benchmark): pytest.skip("no device")
    def test_never_calls(benchmark): pass
    def test_not_a_benchmark(): raise AssertionError
"""


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    files = {
        "kit/__init__.py": KIT.format(up=1, down=5),
        "benchmarks/test_kit.py": SUITE,
        "benchmarks/test_old.py": "def test_old(benchmark): benchmark(int)",
        "pytest.ini": "[pytest]\nfilterwarnings = error::pytest.PytestAssertRewriteWarning\n"
        "addopts = --benchmark-disable",
    }
    repo = Outside(tmp_path_factory.mktemp("mixed") / "repo", files)
    repo.write(
        {
            "kit/__init__.py": KIT.format(up=5, down=1),
            "benchmarks/test_old.py": None,
            "benchmarks/test_new.py": "def test_new(benchmark): benchmark(int)",
            "benchmark-accept.toml": '[[accept]]\nbenchmark = "test_deliberate"\nslowdown = 900\n'
            'reason = "Checks its input."',
        }
    )
    before, markdown = repo.snapshot(), repo.root.with_name("report.md")
    run = repo.gate("benchmarks", f"--benchmark-gate-markdown={markdown}", f"--rootdir={repo.root}")
    run.untouched, run.markdown = repo.snapshot() == before, markdown.read_text()
    return run


def test_each_benchmark_gets_its_verdict(mixed):
    assert mixed.statuses == {
        "test_steady[a|b]": "unchanged",
        "test_steady[<i>]": "unchanged",
        "test_grouped": "unchanged",
        "test_pedantic": "unchanged",
        "test_spin": "slower",
        "test_wait": "slower",
        "test_quicken": "improved",
        "test_deliberate": "accepted",
        "test_allocate": "more memory",
        "test_set_up": "more memory" if sys.platform == "linux" else "unchanged",
        "test_skips": "skipped",
        "test_never_calls": "skipped",
        "test_new": "new",
        "test_old": "removed",
    }
    assert mixed.returncode == 1 and not mixed.report["passed"]


def test_a_failure_rests_on_three_measurements(mixed):
    spin = mixed.results["test_spin"]
    assert len(spin["measurements"]) >= 3
    assert spin["interval"][0] <= spin["change"] <= spin["interval"][1]
    assert spin["ops"] < spin["ops_on_head"] and spin["max"] >= spin["mean"]


def test_peak_memory_is_in_bytes(mixed):
    allocate = mixed.results["test_allocate"]
    assert allocate["peak_bytes"]["call"] == pytest.approx(50e6, rel=0.05)
    assert allocate["peak_bytes_on_head"]["call"] == pytest.approx(10e6, rel=0.05)


def test_the_working_tree_and_git_folder_are_untouched(mixed):
    assert mixed.untouched


def test_each_side_proves_what_it_imported(mixed):
    assert mixed.report["imported"] == {"change": ["kit/__init__.py"], "base": ["kit/__init__.py"]}


def test_the_reports_agree(mixed):
    totals = mixed.report["totals"]
    for text in (mixed.stdout, mixed.markdown):
        assert f"Total benchmarks: 14. Improved: 1. Worsened: {totals['worsened']}." in text
        assert text.count("Ops on Repo HEAD") == 2, "the gpu group has a table of its own"
        assert "Checks its input." in text and "FAILED" in text


def test_names_stay_text_in_markdown(mixed):
    assert r"test_steady[a\|b]" in mixed.markdown and r"test_steady[\<i\>]" in mixed.markdown


def test_a_benchmark_that_fails_dies_or_hangs_is_named_and_the_rest_still_run(outside):
    names = ["raises", "dies", "hangs", "was_broken", "fine"]
    suite = "import kit\n" + "".join(f"def test_{name}(benchmark): benchmark(kit.{name})\n" for name in names)
    base = "raises = dies = hangs = fine = lambda: sum(range(999))\ndef was_broken(): raise KeyError('old')"
    repo = outside({"kit.py": base, "test_kit.py": suite, "test_other.py": "def test_a(benchmark): pass"})
    change = """
        import os, time
        def raises(): raise ValueError("bad input")
        def dies(): os._exit(7)
        def hangs(): time.sleep(600)
        was_broken = fine = lambda: sum(range(999))
    """
    repo.write({"kit.py": change, "test_other.py": "import absent"})
    run = repo.gate("--benchmark-gate-timeout=6")
    assert run.returncode == 1
    assert run.statuses == {
        **dict.fromkeys(["test_other.py", "test_raises", "test_dies", "test_hangs"], "crashed"),
        "test_was_broken": "not compared",
        "test_fine": "unchanged",
    }
    details = {name: result["detail"] for name, result in run.results.items()}
    assert "bad input" in details["test_raises"] and "absent" in details["test_other.py"]
    assert "llm_gate" not in details["test_raises"]
    assert "code 7" in details["test_dies"] and "session starts" not in details["test_dies"]
    assert "hung" in details["test_hangs"] and "in hangs" in details["test_hangs"]


def test_both_sides_run_the_working_trees_benchmarks_or_else_the_revision_runs_its_own(outside):
    sized = "import kit, sizes\ndef test_sized(benchmark): benchmark(lambda: sum(range(sizes.N)))"
    renamed = "from kit import {0}\ndef test_renamed(benchmark): benchmark({0})"
    repo = outside(
        {
            "kit.py": FAST,
            "benchmarks/sizes.py": "N = 1_000",
            "benchmarks/test_sized.py": sized,
            "benchmarks/test_renamed.py": renamed.format("work"),
        }
    )
    repo.write(
        {
            "kit.py": SLOW.replace("work", "labour"),
            "benchmarks/sizes.py": "N = 9_000",
            "benchmarks/test_renamed.py": renamed.format("labour"),
        }
    )
    run = repo.gate(cwd="benchmarks")
    assert run.statuses == {"test_sized": "unchanged", "test_renamed": "slower"}
    assert "ran its own" in run.results["test_renamed"]["detail"]


def test_a_revision_without_the_code_or_the_benchmarks_passes(outside):
    repo = outside({"README.md": "Soon."})
    repo.write({"kit.py": FAST, "benchmarks/test_kit.py": BENCHMARK + "def test_b(benchmark): 1 / 0"})
    run = repo.gate("benchmarks/test_kit.py::test_work")
    assert (run.returncode, run.statuses) == (0, {"test_work": "new"})
    assert run.results["test_work"]["ops"] > 0
    assert run.report["warnings"] == ["No benchmark ran on both sides, so nothing was compared."]


def test_a_file_that_skips_itself_is_not_called_removed(outside):
    repo = outside({"kit.py": FAST, "test_kit.py": BENCHMARK})
    repo.write({"test_kit.py": "import pytest\npytest.importorskip('absent')\n" + BENCHMARK})
    run = repo.gate()
    assert run.statuses == {"test_work": "skipped"} and "absent" in run.results["test_work"]["detail"]


def test_a_slow_spell_in_one_process_does_not_fail(outside, tmp_path):
    repo = outside({"kit.py": FAST, "test_kit.py": BENCHMARK})
    unlucky_once = f"""
        import pathlib
        mark = pathlib.Path({str(tmp_path / "mark")!r})
        N = 2_000 if mark.exists() else 10_000
        mark.touch()
        def work(): return sum(range(N))
    """
    repo.write({"kit.py": unlucky_once})
    run = repo.gate()
    first, *later = run.results["test_work"]["measurements"]
    assert first > 1 and len(later) >= 2
    assert (run.returncode, run.statuses) == (0, {"test_work": "unchanged"})


def test_cancelling_ends_the_workers_and_removes_the_copies(outside, tmp_path):
    mark, scratch = tmp_path / "mark", tmp_path / "scratch"
    stuck = f"import pathlib, time\ndef work(): pathlib.Path({str(mark)!r}).touch(); time.sleep(600)"
    repo = outside({"kit.py": stuck, "test_kit.py": BENCHMARK})
    scratch.mkdir()
    command = [sys.executable, "-m", "pytest", "--benchmark-against=HEAD", *QUICK]
    with subprocess.Popen(command, cwd=repo.root, env=repo.env | {"TMPDIR": str(scratch)}) as gate:
        while not mark.exists() and gate.poll() is None:
            time.sleep(0.05)
        workers = psutil.Process(gate.pid).children()
        gate.send_signal(signal.SIGTERM)
    assert gate.returncode == pytest.ExitCode.INTERRUPTED
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)
    assert not list(scratch.iterdir())
