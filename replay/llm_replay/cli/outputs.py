"""Where ``import`` and ``export`` write: a new store, or a file whose suffix gives its format."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from llm_data.chat.processor import tokenizer_of
from llm_data.files.indexed import write_indexed
from llm_data.files.jsonl import write_jsonl
from llm_data.files.tables import TABLE_SUFFIXES, write_trajectories
from llm_data.record.trajectories import Trajectories
from llm_replay.buffer import ReplayBuffer
from llm_replay.cli.inputs import positive
from llm_replay.storages.memmap import drafted_storage

FORMATS = ".parquet, .arrow, .jsonl, .jsonl.gz or .idx"
INDEXED, _TEXT = (".idx", ".bin"), (".jsonl", ".jsonl.gz")
UNBOUNDED = 2**62


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vocab-size", type=positive, help="for .idx (default: the tokenizer's)")
    parser.add_argument("--layout", choices=["megatron", "fairseq"], default="megatron", help="for .idx")
    parser.add_argument("--force", action="store_true", help="replace a file that exists; never a store")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")


def is_file_name(path: Path) -> bool:
    """Whether ``path`` ends in a format that can be written."""
    return path.suffix in INDEXED or path.name.lower().endswith((*TABLE_SUFFIXES, *_TEXT))


def progress(args: argparse.Namespace, name: str, total: int, unit: str) -> Any:
    return tqdm(desc=name, total=total, unit=f" {unit}", disable=args.quiet, file=sys.stderr)


def require_free(args: argparse.Namespace) -> None:
    path: Path = args.output
    for target in [path.with_suffix(suffix) for suffix in INDEXED] if path.suffix in INDEXED else [path]:
        if target.exists() and not args.force:
            raise FileExistsError(f"{target} exists. Pass --force to replace it.")


def write_file(batches: Iterable[Trajectories], args: argparse.Namespace, tokenizer: Any) -> int:
    """Write ``args.output`` whole or not at all, and return the number of rows."""
    require_free(args)
    path: Path = args.output
    if path.suffix.lower() in TABLE_SUFFIXES:
        return write_trajectories(batches, path)
    if path.suffix in INDEXED:
        if args.vocab_size is None and tokenizer is None:
            raise ValueError("an indexed data set needs --vocab-size or --tokenizer")
        return write_indexed(
            batches, path, args.vocab_size or len(tokenizer_of(tokenizer)), layout=args.layout
        )
    if tokenizer is None:
        raise ValueError("JSONL holds the rows' text, which needs --tokenizer")
    return write_jsonl(batches, path, tokenizer)


def write_store(batches: Iterable[Trajectories], path: Path) -> int:
    """Make a store with no limit on its size, whole or not at all, and return the number of rows."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists and is not an empty folder. Import into a new one.")
    with drafted_storage(path, UNBOUNDED) as storage, ReplayBuffer(storage) as buffer:
        for batch in batches:
            buffer.extend(batch)
        return len(buffer)
