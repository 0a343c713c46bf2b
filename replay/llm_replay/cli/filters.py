"""The episodes that ``show`` and ``export`` take. Rewards and versions are judged without reading tokens."""

import argparse
import sys
from collections.abc import Iterator
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm_data.files.curating import best_rows
from llm_data.kernels.arrays import Array
from llm_replay.cli.inputs import positive
from llm_replay.viewer.sampling import Summary, summary_of

PAGE_ROWS = 512


def add_filter_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("filters, which take or leave whole episodes").add_argument
    add("--min-reward", type=float, metavar="R", help="unscored episodes fail any limit on the reward")
    add("--max-reward", type=float, metavar="R")
    add("--min-version", type=int, metavar="N", help="an episode's version is that of its oldest token")
    add("--max-version", type=int, metavar="N")
    add("--best", action="store_true", help="of those, the best of each group, with no duplicates")
    add("--per-group", type=positive, default=1, metavar="N", help="how many of the best (default: 1)")
    add("--cut-off", action="store_true", help="also rank episodes that ran out of tokens or context")


def check_filters(args: argparse.Namespace) -> None:
    if (args.per_group != 1 or args.cut_off) and not _is_ranked(args):
        raise ValueError(f"--per-group and --cut-off need --best{' or --pairs' * ('pairs' in args)}")


def _is_ranked(args: argparse.Namespace) -> bool:
    return bool(args.best or getattr(args, "pairs", False))


def has_filter(args: argparse.Namespace) -> bool:
    limits = (args.min_reward, args.max_reward, args.min_version, args.max_version)
    return args.best or any(limit is not None for limit in limits)


def nothing_matches(args: argparse.Namespace) -> ValueError:
    hint = " Unscored episodes are not ranked, nor, without --cut-off, those that ran out of tokens."
    return ValueError(f"no episode of {args.path} matches.{hint * (_is_ranked(args) and not args.cut_off)}")


def pages(source: Any, args: argparse.Namespace, *, whole: bool, min_reward: float | None) -> Iterator[Array]:
    """The rows within the limits, a few groups at a time. With ``whole``, only episodes that lack no row."""
    summary = summary_of(source)
    episode = np.unique(summary["rows.episode_id"].numpy(), return_inverse=True)[1]
    version, oldest = summary["version"].numpy(), np.full(len(episode), np.nan)
    np.fmin.at(oldest, episode, np.where(version < 0, np.nan, version))
    kept = _within(summary["rows.reward"].numpy(), min_reward, args.max_reward)
    kept &= _within(oldest[episode], args.min_version, args.max_version)
    if whole and (partial := kept & ~_in_whole_episodes(summary, episode)).any():
        print(f"Left out {partial.sum():,} rows whose episodes lack other rows.", file=sys.stderr)
        kept &= ~partial
    rows = np.flatnonzero(kept)
    _, first, group = np.unique(
        summary["rows.group_id"].numpy()[rows], return_index=True, return_inverse=True
    )
    order = np.argsort(first[group], kind="stable")
    starts = np.flatnonzero(np.diff(group[order], prepend=-1))
    cuts = starts[np.unique(starts // PAGE_ROWS, return_index=True)[1]]
    return iter(np.split(rows[order], cuts)[1:])


def matching_rows(source: Any, args: argparse.Namespace) -> Tensor:
    """The rows that pass every filter."""
    seen: set[int] = set()
    found = [torch.empty(0, dtype=torch.int64)]
    for rows in map(torch.from_numpy, pages(source, args, whole=args.best, min_reward=args.min_reward)):
        found.append(
            rows[best_rows(source[rows], args.per_group, -inf, args.cut_off, seen)] if args.best else rows
        )
    return torch.cat(found)


def _within(values: Array, low: float | None, high: float | None) -> Array:
    """Compared in the values' own type, so that a float32 reward of 0.7 reaches a limit of 0.7."""
    kept = np.ones(len(values), bool)
    for limit, holds in ((low, np.greater_equal), (high, np.less_equal)):
        if limit is not None:
            kept &= holds(values, values.dtype.type(limit))
    return kept


def _in_whole_episodes(summary: Summary, episode: Array) -> Array:
    segment, last = summary["rows.segment"].numpy(), np.zeros(len(episode), int)
    continued = summary["rows.continued"].numpy() if "rows.continued" in summary else False
    np.maximum.at(last, episode, segment + continued)
    whole: Array = np.bincount(episode)[episode] == last[episode] + 1
    return whole
