"""``llm-replay show``: print episodes."""

import argparse
import os
import sys

import torch

from llm_replay.cli import filters, inputs
from llm_replay.viewer.sampling import summary_of
from llm_replay.viewer.terminal import episode_texts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_input_arguments(parser)
    parser.add_argument(
        "--row",
        type=int,
        default=0,
        help="start at this row's episode; a negative row counts from the newest",
    )
    parser.add_argument("-n", "--episodes", type=inputs.positive, default=5, help="default: %(default)s")
    filters.add_filter_arguments(parser)


def run(args: argparse.Namespace) -> int:
    filters.check_filters(args)
    tokenizer = inputs.load_tokenizer(args)
    with inputs.open_rollouts(args.path, tokenizer) as source:
        if not -len(source) <= args.row < len(source):
            raise ValueError(f"{args.path} has {len(source)} rows, and no row {args.row}")
        episode = summary_of(source)["rows.episode_id"]
        listed = torch.arange(len(source))[args.row :]
        if filters.has_filter(args):
            listed = listed[torch.isin(episode[listed], episode[filters.matching_rows(source, args)])]
        if not (wanted := list(dict.fromkeys(episode[listed].tolist()))[: args.episodes]):
            raise filters.nothing_matches(args)
        rows = torch.isin(episode, torch.tensor(wanted)).nonzero().squeeze(1)
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(*episode_texts(source[rows].cpu(), rows.tolist(), tokenizer, colour), sep="\n\n")
    if tokenizer is None:
        print("These are ids: pass --tokenizer for text.", file=sys.stderr)
    return 0
