"""Run the GPU's tests and benchmarks with this Python's own packages, and no network.

Each part is a process of its own. The folder of results gets log.txt, junit.xml and results.json.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
import zipfile
from pathlib import Path
from xml.etree import ElementTree

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [ROOT, ROOT / "envs", ROOT / "replay"]
PART_SECONDS = 570
TESTS = {
    "kernels": ["test_kernels.py"],
    "scoring": ["test_scoring.py"],
    "sampling": ["test_sampling.py", "test_data.py"],
    "ranks": ["test_ranks.py"],
}
BENCHMARKS = {"bench-training": "training", "bench-generation": "generation", "bench-grpo": "grpo"}
# Beside the library's own dependencies. The tests read chat templates from trl.
NEEDED = ["datasets", "hypothesis", "peft", "pillow", "pytest", "trl"]
# Used if they are there.
OPTIONAL = ["torchvision", "triton", "flash-attn", "flash-linear-attention", "mamba-ssm", "causal-conv1d"]
DESCRIBE = """
import json, torch
gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
print(json.dumps({"gpus": gpus if torch.cuda.is_available() else [], "cuda": torch.version.cuda}))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(TESTS | BENCHMARKS)}")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu is a small rehearsal")
    parser.add_argument("--wheels", type=Path, default=ROOT / "build/gpu-wheels")
    parser.add_argument("--results", type=Path, default=ROOT / "runs/gpu")
    parser.add_argument("--seconds", type=float, default=PART_SECONDS, help="after which a part is stopped")
    args = parser.parse_args()
    if unknown := set(args.parts) - {*TESTS, *BENCHMARKS}:
        parser.error(f"no part is named {min(unknown)}; choose from {', '.join(TESTS | BENCHMARKS)}")
    with tempfile.TemporaryDirectory() as scratch:
        carried = Path(scratch, "packages")
        for wheel in args.wheels.glob("*.whl"):
            zipfile.ZipFile(wheel).extractall(carried)
        sys.path.insert(0, str(carried))
        paths = os.pathsep.join(map(str, [*SOURCES, carried]))
        os.environ.update(PYTHONPATH=paths, PYTHONUNBUFFERED="1", LLM_DATA_TEST_DEVICE=args.device)
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        machine = describe(args.device)
        args.results.mkdir(parents=True, exist_ok=True)
        outcomes = {
            part: run(part, args, machine, Path(scratch)) for part in args.parts or TESTS | BENCHMARKS
        }
    for part, outcome in outcomes.items():
        print(f"{part} on {args.device}: {outcome}")
    print(f"The results are in {args.results}")
    sys.exit(set(outcomes.values()) != {"passed"})


def version_of(name):
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)


def describe(device):
    """The machine's packages and GPUs. Exits if the parts cannot run on it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [
        *map(Requirement, project["dependencies"] + project["optional-dependencies"]["transformers"] + NEEDED)
    ]
    versions = {name: version_of(name) for name in [*(need.name for need in needs), *OPTIONAL]}
    if lacking := [str(x) for x in needs if not (v := versions[x.name]) or not x.specifier.contains(v, True)]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(lacking)}. On a connected machine, run `make gpu-wheels`, "
            "with any further packages in ARGS, and bring build/gpu-wheels along."
        )
    found = json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE]).splitlines()[-1])
    if device == "cuda" and not found["gpus"]:
        sys.exit(f"torch {versions['torch']} finds no GPU. To rehearse on a CPU, pass ARGS='--device cpu'.")
    return {"device": device, "python": platform.python_version(), **found, "versions": versions}


def run(part, args, machine, scratch):
    """Run a part, and put its results in place of those of its last run."""
    output, start = scratch / part, time.monotonic()
    if part in TESTS:
        files = [f"tests/gpu/{name}" for name in TESTS[part]]
        command = [
            "pytest",
            "-v",
            "--tb=short",
            f"--junitxml={output}",
            "-o",
            f"junit_suite_name={part}",
            *files,
        ]
    else:
        command = ["benchmarks.gpu", BENCHMARKS[part], "--device", args.device, "--output", str(output)]
    code = logged([sys.executable, "-m", *command], args.results / "log.txt", args.seconds)
    seconds = round(time.monotonic() - start)
    outcome = "passed" if code == 0 else "out of time" if seconds >= args.seconds else "failed"
    result = {"outcome": outcome, "seconds": seconds, **machine}
    if part in TESTS:
        suites = list(ElementTree.parse(output).getroot()) if output.exists() else []
        replace_suites(args.results / "junit.xml", part, suites)
        if outcome == "passed" and any(int(suite.get("skipped")) for suite in suites):
            result["outcome"] = "skipped some tests"
    elif output.exists():
        result["figures"] = [json.loads(line) for line in output.read_text().splitlines()]
    path = args.results / "results.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(earlier | {part: result}, indent=1))
    return result["outcome"]


def logged(command, path, seconds):
    """Print the command's output and append it to ``path``. Returns its exit status."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with (
        subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as process,
        path.open("a", 1) as log,
    ):

        def stop(how):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, how)

        # When it is interrupted, pytest still reports what it has run.
        ends = {seconds: signal.SIGINT, seconds + 15: signal.SIGKILL}
        timers = [threading.Timer(after, stop, [how]) for after, how in ends.items()]
        try:
            for timer in timers:
                timer.start()
            print("$", *command, file=log)
            for line in process.stdout:
                print(line, end="", flush=True)
                log.write(line)
            return process.wait()
        finally:
            for timer in timers:
                timer.cancel()
            stop(signal.SIGKILL)


def replace_suites(path, name, suites):
    report = ElementTree.Element("testsuites")
    if path.exists():
        report.extend([suite for suite in ElementTree.parse(path).getroot() if suite.get("name") != name])
    report.extend(suites)
    ElementTree.ElementTree(report).write(path, "utf-8")


if __name__ == "__main__":
    main()
