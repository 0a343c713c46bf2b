"""Run the comparisons with peers, print them, and rewrite their part of docs/performance.md."""

import argparse
import dataclasses
import importlib
import inspect
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import cpuinfo

from benchmarks.peers import report
from benchmarks.peers.harness import ROOT, Row

DOCS = ROOT / "docs"
RECORD = Path(__file__).with_name("results.json")
UNFINISHED = "**This run ended in an error or was stopped, so rows may be missing.**"


def topic_names() -> list[str]:
    """The modules here that define ``run``. They are not imported, since each loads its peers."""
    modules = sorted(Path(__file__).parent.glob("[!_]*.py"))
    return [path.stem for path in modules if "\ndef run(" in path.read_text()]


def machine() -> str:
    import torch

    cpu = cpuinfo.get_cpu_info()["brand_raw"]
    return f"{cpu} ({os.cpu_count()} cores), torch {torch.__version__}"


def measure(name: str) -> Iterator[report.Topic]:
    """The topic after each of its rows, marked as unfinished, and then the whole of it."""
    module = importlib.import_module(f"benchmarks.peers.{name}")
    title, _, workload = inspect.getdoc(module).partition("\n")
    topic = report.Topic(name, title.rstrip("."), workload.strip().replace("``", "`"), machine(), [])
    for row in module.run():
        print(report.table([row]).splitlines()[-1], file=sys.stderr, flush=True)
        topic.rows.append(row)
        yield dataclasses.replace(topic, workload=f"{topic.workload}\n\n{UNFINISHED}".strip())
    yield topic


def publish(topic: report.Topic) -> None:
    """Record ``topic``, and redraw the page from it and the other topics' latest results."""
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    record[topic.name] = dataclasses.asdict(topic)
    record = {name: record[name] for name in topic_names() if name in record}
    topics = [report.Topic(**{**t, "rows": [Row(**row) for row in t["rows"]]}) for t in record.values()]
    page = DOCS / "performance.md"
    page.write_text(report.rewrite(page.read_text(encoding="utf-8"), topics), encoding="utf-8")
    (DOCS / "performance.svg").write_text(report.chart(topics), encoding="utf-8")
    RECORD.write_text(json.dumps(record, indent=1) + "\n")


def main() -> int:
    known = topic_names()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"default: all of {', '.join(known)}")
    parser.add_argument("--print-only", action="store_true", help="leave the docs as they are")
    args = parser.parse_args()
    if unknown := set(args.topics) - set(known):
        parser.error(f"no topic named {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    names = args.topics or known
    if len(names) == 1:
        # Each row is saved as it comes, so that a crash or a kill loses none of those before it.
        for topic in measure(names[0]):
            if not args.print_only:
                publish(topic)
        print(report.section(topic))
        return 0
    # Each topic gets a new process, so that none inherits another's threads, caches or heap.
    command = [sys.executable, "-m", "benchmarks.peers", *(["--print-only"] if args.print_only else [])]
    failed = [name for name in names if subprocess.run([*command, name], cwd=ROOT).returncode]
    if failed:
        print(f"These topics failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
