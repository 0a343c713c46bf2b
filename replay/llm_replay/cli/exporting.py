"""``llm-replay export``: rollouts to a file that other tools read."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_data.record.trajectories import Trajectories
from llm_replay.cli.inputs import add_input_arguments, load_tokenizer, open_rollouts
from llm_replay.cli.outputs import FORMATS, add_output_arguments, is_file_name, progress, write_file

_BATCH_ROWS = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("output", type=Path, help=f"a file that ends in {FORMATS}")
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not is_file_name(args.output):
        raise ValueError(f"{args.output} must end in {FORMATS}")
    tokenizer = load_tokenizer(args)
    with open_rollouts(args.path, tokenizer) as rollouts:
        rows = write_file(_batches(rollouts, args), args, tokenizer)
    print(f"Wrote {rows:,} rows to {args.output}")
    return 0


def _batches(rollouts: Any, args: argparse.Namespace) -> Iterator[Trajectories]:
    with progress(args, args.path.name, len(rollouts), "rows") as bar:
        for start in range(0, len(rollouts), _BATCH_ROWS):
            batch = rollouts[start : start + _BATCH_ROWS]
            yield batch
            bar.update(len(batch))
