import subprocess
import sys

import pytest

from tests.llm_gate.outside import BENCHMARK, FAST


def test_loading_the_plugin_imports_nothing_beyond_pytest():
    code = (
        "import sys, pytest; old = set(sys.modules); import llm_gate.plugin; print(*set(sys.modules) - old)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert sorted(loaded) == ["llm_gate", "llm_gate.plugin"]


def test_without_pytest_benchmark_it_is_idle_until_asked_and_then_says_so(outside):
    repo = outside({"test_plain.py": "def test_plain(): pass"})
    repo.env["PYTEST_PLUGINS"] = "llm_gate.plugin"
    assert "1 passed" in repo.pytest().stdout
    asked = repo.pytest("--benchmark-against=HEAD")
    assert asked.returncode == pytest.ExitCode.USAGE_ERROR and "needs pytest-benchmark" in asked.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--benchmark-against=mian"], 4, "cannot compare against 'mian'"),
        (["--benchmark-gate-threshold=-5"], 4, "not a positive number"),
        (["--benchmark-gate-json=kit.py/report.json"], 4, "cannot write the report"),
        (["--benchmark-gate-build=exit 3"], 4, "exited with 3 on the working tree"),
        (["absent"], 4, "not found: absent"),
        (["test_kit.py::test_typo"], 4, "no such test: test_kit.py::test_typo"),
        (["-k", "nothing"], 5, "nothing to compare"),
    ],
)
def test_bad_input_gets_one_clear_message(outside, arguments, code, message):
    repo = outside({"kit.py": FAST, "test_kit.py": BENCHMARK})
    run = repo.pytest("--benchmark-against=HEAD", *arguments)
    assert run.returncode == code and message in run.stderr and "Traceback" not in run.stderr
