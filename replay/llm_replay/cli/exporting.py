"""``llm-replay export``: rollouts to a file that other tools read."""

import argparse
import itertools
import json
from collections.abc import Iterable, Iterator
from math import inf
from pathlib import Path
from typing import Any

import torch

from llm_data.files.curating import best_of, preference_pairs
from llm_data.files.exported_chats import SUFFIXES, write_chats
from llm_data.record.trajectories import Trajectories
from llm_replay.cli import filters, outputs
from llm_replay.cli.filters import PAGE_ROWS
from llm_replay.cli.inputs import add_input_arguments, load_tokenizer, open_rollouts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("output", type=Path, help=f"a file that ends in {outputs.FORMATS}")
    outputs.add_output_arguments(parser)
    filters.add_filter_arguments(parser)
    add = parser.add_argument_group("data sets").add_argument
    add("--pairs", action="store_true", help="each group's best and worst; --min-reward is the best's")
    add("--margin", type=float, default=0.0, help="the least by which a chosen reward exceeds the rejected")
    add("--messages", action="store_true", help="write JSONL of OpenAI messages, a record an episode or pair")
    add("--tools", type=Path, metavar="FILE", help="a JSON list of schemas, for rows that do not hold theirs")
    add("--json-arguments", action="store_true", help="write calls' arguments as strings, for OpenAI's API")


def run(args: argparse.Namespace) -> int:
    _check(args)
    tokenizer = load_tokenizer(args)
    with open_rollouts(args.path, tokenizer) as rollouts:
        batches = _batches(rollouts, args)
        if args.messages:
            written = f"{_write_messages(batches, args, tokenizer):,} {'pairs' if args.pairs else 'records'}"
        else:
            written = f"{outputs.write_file(batches, args, tokenizer):,} rows"
    print(f"Wrote {written} to {args.output}")
    return 0


def _check(args: argparse.Namespace) -> None:
    if not outputs.is_file_name(args.output):
        raise ValueError(f"{args.output} must end in {outputs.FORMATS}")
    if args.messages and not args.output.name.lower().endswith(SUFFIXES):
        raise ValueError(f"with --messages, {args.output} must end in {' or '.join(SUFFIXES)}")
    if args.pairs and args.output.suffix in outputs.INDEXED:
        raise ValueError("an indexed data set holds ids alone, and would train the rejected side of --pairs")
    filters.check_filters(args)
    if args.best and args.pairs:
        raise ValueError("--pairs takes the best of each group already, so leave out --best")
    if args.margin and not args.pairs:
        raise ValueError("--margin needs --pairs")
    if (args.tools or args.json_arguments) and not args.messages:
        raise ValueError("--tools and --json-arguments need --messages")
    if args.messages and not args.tokenizer:
        raise ValueError("--messages needs the --tokenizer that made the rows")
    outputs.require_free(args)


def _write_messages(batches: Iterable[Trajectories], args: argparse.Namespace, tokenizer: Any) -> int:
    try:
        tools = args.tools and json.loads(args.tools.read_bytes())
    except ValueError as error:
        raise ValueError(f"{args.tools} is not JSON: {error}") from None
    if args.tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError(f"{args.tools} must hold a list of tool schemas")
    return write_chats(batches, args.output, tokenizer, tools=tools, json_arguments=args.json_arguments)


def _batches(rollouts: Any, args: argparse.Namespace) -> Iterator[Trajectories]:
    if not (filters.has_filter(args) or args.pairs or args.messages):
        starts = range(0, len(rollouts), PAGE_ROWS)
        return _read(rollouts, [slice(start, start + PAGE_ROWS) for start in starts], len(rollouts), args)
    whole = args.best or args.pairs or args.messages
    least = None if args.pairs else args.min_reward
    rows = list(filters.pages(rollouts, args, whole=whole, min_reward=least))
    batches = _read(rollouts, map(torch.from_numpy, rows), sum(map(len, rows)), args)
    options: dict[str, Any] = {"n": args.per_group, "cut_off": args.cut_off, "seen": set()}
    if args.best:
        batches = (best_of(batch, **options) for batch in batches)
    elif args.pairs:
        least = -inf if args.min_reward is None else args.min_reward
        batches = (preference_pairs(batch, args.margin, min_reward=least, **options) for batch in batches)
    batches = filter(len, batches)
    if (first := next(batches, None)) is None:
        raise filters.nothing_matches(args)
    return itertools.chain([first], batches)


def _read(
    rollouts: Any, indices: Iterable[Any], total: int, args: argparse.Namespace
) -> Iterator[Trajectories]:
    with outputs.progress(args, args.path.name, total, "rows") as bar:
        for index in indices:
            batch = rollouts[index]
            yield batch
            bar.update(len(batch))
