"""Count how often the benchmark gate is right, on a small repository that knows nothing of it.

Each trial is a whole run of the gate: on identical code, which must pass; with every function doing 10%
more work, where each benchmark must be caught; or with a planted growth in memory. Every other trial runs
beside processes that keep all cores busy.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

LIBRARY = """\
import hashlib
import json

WORK = {work}
BLOCK = bytes(10_000)
RECORD = dict(name="ada", scores=list(range(20)))


def count(scale):
    total = 0
    for _ in range(WORK * scale):
        for number in range(100):
            total ^= number
    return total


def digest():
    state = hashlib.sha256()
    for _ in range(WORK):
        state.update(BLOCK)
    return state.hexdigest()


def round_trip(record):
    for _ in range(WORK):
        record = json.loads(json.dumps(record))
    return record


def render():
    return len(b"x" * {size})
"""
BENCHMARKS = """\
import pytest

import smallkit


@pytest.mark.parametrize("scale", [1, 50])
def test_count(benchmark, scale):
    benchmark(smallkit.count, scale)


def test_digest(benchmark):
    benchmark(smallkit.digest)


def test_round_trip(benchmark):
    benchmark.pedantic(smallkit.round_trip, setup=lambda: ((dict(smallkit.RECORD),), {}), rounds=200)


def test_render(benchmark):
    benchmark(smallkit.render)
"""
BASELINE = {"work": 100, "size": 8_000_000}
PLANTS = {"identical": {}, "slowdown": {"work": 110}, "memory": {"size": 10_000_000}}


def make_repository(root: Path) -> None:
    (root / "src/smallkit").mkdir(parents=True)
    (root / "benchmarks").mkdir()
    (root / "src/smallkit/__init__.py").write_text(LIBRARY.format(**BASELINE))
    (root / "benchmarks/test_smallkit.py").write_text(BENCHMARKS)
    identity = ["-c", "user.name=trial", "-c", "user.email=trial@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Start"]):
        subprocess.run(["git", *command], cwd=root, check=True)


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    # Each stops by itself if this script is killed.
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_gate(root: Path) -> dict:
    report = root.with_name("report.json")
    report.unlink(missing_ok=True)
    options = ["-p", "llm_gate.plugin", "--benchmark-against=HEAD", f"--benchmark-gate-json={report}"]
    subprocess.run([sys.executable, "-m", "pytest", "benchmarks", *options], cwd=root, stdout=subprocess.PIPE)
    return json.loads(report.read_text())


def is_right(kind: str, report: dict) -> bool:
    *timed, render = report["benchmarks"]
    if kind == "slowdown":
        return all(benchmark["status"] == "slower" for benchmark in timed)
    if kind == "memory":
        return not report["passed"] and "Peak memory" in render["detail"]
    return report["passed"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", action="append", choices=PLANTS, help="default: all")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--busy", type=int, default=os.cpu_count(), help="how many busy processes")
    args = parser.parse_args()
    wrong = 0
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "smallkit")
        make_repository(root)
        for kind in args.kind or PLANTS:
            (root / "src/smallkit/__init__.py").write_text(LIBRARY.format(**BASELINE | PLANTS[kind]))
            right = 0
            for run in range(args.runs):
                with busy_processes(args.busy * (run % 2)):
                    report = run_gate(root)
                right += is_right(kind, report)
                changes = " ".join(f"{b['change']:+6.1%}" for b in report["benchmarks"])
                print(kind, changes, "right" if is_right(kind, report) else "WRONG", flush=True)
            print(f"{kind}: right in {right} of {args.runs}", flush=True)
            wrong += args.runs - right
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
