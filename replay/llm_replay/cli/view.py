"""``llm-replay view``: write the viewer's page."""

import argparse
from pathlib import Path
from typing import Any

from llm_replay.cli import _inputs
from llm_replay.viewer.page import MAX_EPISODES, MAX_TOKENS, view


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "view", help="write an HTML page of charts, findings and conversations"
    )
    _inputs.add_input_arguments(parser)
    _inputs.add_model_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, help="default: PATH's name with .html, in this folder")
    parser.add_argument(
        "--max-episodes",
        type=_inputs.positive,
        default=MAX_EPISODES,
        help="past this many, the page holds a sample (default: %(default)s)",
    )
    parser.add_argument(
        "--max-tokens", type=_inputs.positive, default=MAX_TOKENS, help="likewise (default: %(default)s)"
    )
    return parser


def run(args: argparse.Namespace) -> int:
    name = args.path.resolve().name
    output = args.output or Path(f"{name}.html")
    if output.resolve() == args.path.resolve():
        raise ValueError(f"{output} is the input. Choose another --output.")
    tokenizer = _inputs.load_tokenizer(args)
    with _inputs.open_rollouts(args.path, tokenizer) as source:
        limits = {"max_episodes": args.max_episodes, "max_tokens": args.max_tokens}
        view(source, tokenizer, model=_inputs.load_model(args), title=name, **limits).save(output)
    print(f"Wrote {output}" + (". It shows ids: pass --tokenizer for text." if tokenizer is None else ""))
    return 0
