"""``llm-replay verify``: check every row, and salvage the intact ones."""

import argparse
from pathlib import Path

from llm_replay.disk.inspection import inspect, salvage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="the folder of a store or checkpoint, which is never changed")
    parser.add_argument("--salvage", type=Path, metavar="NEW", help="write the intact rows to a new store")


def run(args: argparse.Namespace) -> int:
    found = inspect(args.path)
    for problem in found.problems:
        print(problem)
    if found.manifest:
        print(
            f"{found.intact_rows:,} of {found.manifest.tail - found.manifest.commit.head:,} rows are intact"
        )
    else:
        print(f"{found.intact_rows:,} rows are intact. Without the manifest, that may count evicted ones.")
    if args.salvage:
        salvage(found, args.salvage)
        print(f"Wrote {found.intact_rows:,} rows to {args.salvage}")
    return int(bool(found.problems))
