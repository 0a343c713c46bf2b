"""Gate your own benchmarks.

A small project gets a benchmark. The gate passes it while the code is the same, fails it on a change that
every test would let through, and passes it again once that slowdown is accepted in writing.

Run it with `python docs/tutorials/gate.py`. It needs git and the `gate` extra, and makes the project afresh
in `runs/gate` each time.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

argparse.ArgumentParser(description=__doc__).parse_args()

run = Path("runs/gate").absolute()
project = run / "project"
shutil.rmtree(run, ignore_errors=True)
(project / "benchmarks").mkdir(parents=True)

# ## A project with a benchmark
#
# The benchmark is an ordinary [pytest-benchmark](https://pytest-benchmark.readthedocs.io) test. The project
# needs no settings for the gate, and no stored timings: each run measures both revisions side by side.

LIBRARY = """\
def unique(words):
    return list(dict.fromkeys(words))
"""

BENCHMARK = """\
from words import unique


def test_unique(benchmark):
    words = [f"word {n % 500}" for n in range(2000)]
    assert benchmark(unique, words) == words[:500]
"""

(project / "words.py").write_text(LIBRARY)
(project / "benchmarks/test_words.py").write_text(BENCHMARK)
(project / "pytest.ini").write_text("[pytest]\npythonpath = .\n")

git = ["git", "-c", "user.name=Tutorial", "-c", "user.email=tutorial@example.invalid"]
subprocess.run([*git, "init", "--quiet", "--initial-branch=main"], cwd=project, check=True)
subprocess.run([*git, "add", "."], cwd=project, check=True)
subprocess.run([*git, "commit", "--quiet", "--no-gpg-sign", "-m", "Add unique"], cwd=project, check=True)

# ## The same code passes
#
# `pytest benchmarks --benchmark-against main` compares the working tree with `main`. The default threshold
# is 5%. Here it is 100% and the time is short, so that the script is quick even on a busy machine.
# [The gate](../gate.md) lists the other options.


def gate(name):
    """Print the gate's table, and return its exit code and its result for the one benchmark."""
    report = run / f"{name}.json"
    command = [sys.executable, "-m", "pytest", "benchmarks", "--benchmark-against", "main"]
    options = ["--benchmark-gate-threshold=100", "--benchmark-gate-time=0.1"]
    finished = subprocess.run([*command, *options, f"--benchmark-gate-json={report}"], cwd=project)
    (result,) = json.loads(report.read_text())["benchmarks"]
    return finished.returncode, result["status"]


assert gate("same") == (0, "unchanged")

# ## A slowdown fails
#
# This version gives the same answers, in quadratic time. It need not be committed. The gate confirms the
# slowdown in new processes before it exits with 1.

SLOWER = """\
def unique(words):
    seen = []
    for word in words:
        if word not in seen:
            seen.append(word)
    return seen
"""

(project / "words.py").write_text(SLOWER)
assert gate("slower") == (1, "slower")

# ## Accept it, with a reason
#
# Sometimes the slower code is the code you want. Record a limit and the reason in the same change. The entry
# counts only until it is merged, so it excuses no later slowdown.

ACCEPT = """\
[[accept]]
benchmark = "test_unique"
slowdown = 100_000  # percent
reason = "unique now takes items that cannot be hashed."
"""

(project / "benchmark-accept.toml").write_text(ACCEPT)
assert gate("accepted") == (0, "accepted")

# In CI, check out the whole history and compare with `origin/main`; see [In CI](../gate.md#in-ci).
