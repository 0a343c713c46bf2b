"""``llm-replay import``: conversations or tokenised files into a store, a batch at a time."""

import argparse
import itertools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from llm_data.chat.finished import tokenize_chats
from llm_data.files.chats import ChatReader, count_records, read_chats, refuse
from llm_data.files.forms import USUAL_COLUMNS, Chat
from llm_data.files.indexed import IndexedDataset
from llm_data.files.tables import count_trajectories, is_trajectory_file, iter_trajectories
from llm_data.record.trajectories import Trajectories
from llm_replay.cli.inputs import add_tokenizer_arguments, check_tokenizer, load_tokenizer
from llm_replay.cli.outputs import (
    FORMATS,
    INDEXED,
    add_output_arguments,
    is_file_name,
    progress,
    write_file,
    write_store,
)

_BATCH_RECORDS = 256
# Whoever ends the output so expects a file, or forgot the output, and would be puzzled by a store.
_UNWRITTEN = (".json", ".ndjson", ".csv", ".tsv", ".txt", ".gz", *INDEXED)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="chats, an exported Parquet or Arrow file, or an .idx",
    )
    parser.add_argument(
        "output", type=Path, help=f"the folder of a new store, or a file that ends in {FORMATS}"
    )
    add_tokenizer_arguments(parser)
    parser.add_argument(
        "--column",
        type=_column,
        action="append",
        default=[],
        metavar="PART=NAME",
        help=f"where the names are unusual, the column of one of: {', '.join(USUAL_COLUMNS)}",
    )
    parser.add_argument("--reward", metavar="NAME", help="the column that holds each chat's reward")
    parser.add_argument(
        "--skip-bad", action="store_true", help="skip and count bad records instead of stopping"
    )
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    for source in args.sources:
        if not source.is_file():
            raise FileNotFoundError(f"{source} is not a file")
    if not is_file_name(args.output) and args.output.suffix.lower() in _UNWRITTEN:
        raise ValueError(f"the last path, {args.output}, must be a new store's folder, or end in {FORMATS}")
    tokenizer = load_tokenizer(args)
    batches = itertools.chain.from_iterable(_batches(source, args, tokenizer) for source in args.sources)
    if is_file_name(args.output):
        rows = write_file(batches, args, tokenizer)
    else:
        rows = write_store(batches, args.output)
    print(f"Wrote {rows:,} rows to {args.output}")
    return 0


def _column(text: str) -> tuple[str, str | None]:
    part, equals, name = text.partition("=")
    if not equals or part not in USUAL_COLUMNS:
        raise argparse.ArgumentTypeError(f"must be PART=NAME, such as prompt=task, not {text!r}")
    return part, name or None


def _batches(source: Path, args: argparse.Namespace, tokenizer: Any) -> Iterator[Trajectories]:
    if source.suffix in INDEXED:
        dataset = IndexedDataset(source)
        total = len(dataset)
        spans = (range(total)[start : start + _BATCH_RECORDS] for start in range(0, total, _BATCH_RECORDS))
        batches: Iterator[Trajectories] = map(dataset.trajectories, spans)
    elif is_trajectory_file(source):
        total, batches = count_trajectories(source), iter_trajectories(source, rows=_BATCH_RECORDS)
    else:
        yield from _chat_batches(source, args, tokenizer)
        return
    with progress(args, source.name, total, "rows") as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))


def _chat_batches(source: Path, args: argparse.Namespace, tokenizer: Any) -> Iterator[Trajectories]:
    reader = read_chats(source, columns=dict(args.column), skip_bad=args.skip_bad)
    total = 0 if args.quiet else count_records(reader)  # Counting takes a pass over the file.
    check_tokenizer(tokenizer, source)
    chats = iter(reader)
    with progress(args, source.name, total, "records") as bar:
        while chunk := list(itertools.islice(chats, _BATCH_RECORDS)):
            try:
                yield _tokenized(chunk, tokenizer, args.reward)
            except (TypeError, ValueError):
                yield from _one_by_one(chunk, reader, tokenizer, args.reward)
            bar.update(len(chunk))
        bar.update(total - bar.n)
    if reader.skipped:
        total = total or count_records(reader)
        if reader.skipped == total:
            raise ValueError(f"every record is bad. The first: {reader.errors[0]}")
        summary = f"Skipped {reader.skipped:,} of {total:,} records of {source}"
        print(*reader.errors, summary, sep="\n", file=sys.stderr)


def _one_by_one(
    chunk: list[Chat], reader: ChatReader, tokenizer: Any, reward: str | None
) -> Iterator[Trajectories]:
    """Find the chats of a failed chunk that are at fault, and keep the rest."""
    kept = []
    for chat in chunk:
        try:
            kept.append(_tokenized([chat], tokenizer, reward))
        except (TypeError, ValueError) as error:
            refuse(reader, f"{chat.place}: {str(error).removeprefix(f'{chat.place}: ')}")
    if kept:
        yield Trajectories.cat(kept)


def _tokenized(chats: list[Chat], tokenizer: Any, reward: str | None) -> Trajectories:
    batch = tokenize_chats(chats, tokenizer)
    if reward is not None:
        if any(chat.rejected for chat in chats):
            raise ValueError("a preference pair has the rewards 1 and 0, so --reward does not apply")
        batch.rows.reward = torch.tensor([_reward(info or {}, reward) for info in batch.info])
    return batch


def _reward(info: dict[str, Any], name: str) -> float:
    """A number or a boolean, or its text in a CSV file. Null or an empty cell leaves the chat unscored."""
    if name not in info:
        raise ValueError(f"there is no column {name!r} for the reward; the other columns are {list(info)}")
    text = str(info[name]).strip().lower()
    try:
        value = float({"true": "1", "false": "0", "none": "nan", "": "nan"}.get(text, text))
    except ValueError:
        value = math.inf
    if math.isinf(value):
        raise ValueError(f"the reward in column {name!r} is {info[name]!r}, not a finite number such as 0.5")
    return value
