"""What to log about rollouts. Every figure counts an episode once, however many rows it has."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from llm_data.record.fields import Finish, Role
from llm_data.record.grouping import drawn_episodes, is_leader, set_max, set_sum, token_rows
from llm_data.record.trajectories import Trajectories, require_batch

Floats = npt.NDArray[np.float64]


def rollout_metrics(batch: Trajectories, *, version: int | None = None, prefix: str = "") -> dict[str, float]:
    """Rewards and their parts, lengths, turns, finish reasons, lag and failures, flat for any logger.

    A figure that the batch has no data for is left out, so no value is NaN.

    Args:
        batch: from a collector or a buffer.
        version: what lag is measured from, such as ``collector.version``. By default, the batch's newest.
        prefix: the start of every key.
    """
    batch = require_batch(batch).cpu()
    episodes = _Episodes.of(batch)
    metrics: dict[str, float] = {"episodes": len(episodes.rewards), "groups": len(episodes.groups)}
    if len(batch):
        metrics |= _reward_metrics(episodes) | _token_metrics(batch, version) | _failure_metrics(episodes)
        metrics |= {f"finish/{end.name.lower()}": np.mean(episodes.finish == end) for end in Finish}
    return {prefix + name: float(value) for name, value in metrics.items()}


def reward_summary(
    batch: Trajectories, *, k: int | Sequence[int] | None = None, threshold: float = 1.0, prefix: str = ""
) -> dict[str, float]:
    """The mean and pass@k of the reward and of each part, with their standard errors over prompts.

    Each group is one prompt, and all weigh the same. pass@k is the unbiased estimate: the share of a group's
    subsets of k episodes that hold a pass. An unscored episode is left out of the mean, and does not pass. A
    part's figures are over the prompts that it applied to.

    Args:
        batch: whole groups, as ``evaluate`` gives.
        k: by default 1, 2, 4 and so on, and the size of the smallest group.
        threshold: an episode passes if its value is at least this.
        prefix: the start of every key.
    """
    episodes = _Episodes.of(require_batch(batch).cpu())
    if not episodes.groups:
        raise ValueError("The batch is empty, so it has no rewards to summarise")
    most = min(map(len, episodes.groups))
    if k is None:
        k = sorted({*(2**power for power in range(most.bit_length())), most})
    sizes = list(k) if isinstance(k, Sequence) else [k]
    if not all(isinstance(size, int | np.integer) and 1 <= size <= most for size in sizes):
        raise ValueError(f"k must be from 1 to {most}, the smallest group's size, got {k!r}")
    if math.isnan(threshold):
        raise ValueError("threshold cannot be NaN")
    summary: dict[str, float] = {"prompts": len(episodes.groups), "episodes": len(episodes.rewards)}
    summary["reward/unscored"] = np.isnan(episodes.rewards).mean()
    for name, values in {"reward": episodes.rewards, **episodes.parts()}.items():
        groups = [values[group] for group in episodes.groups]
        scored = [group for group in groups if not np.isnan(group).all()]
        if not scored:
            continue
        summary |= _estimate(f"{name}/mean", [float(np.nanmean(group)) for group in scored])
        # Rewards are stored as float32, in which 0.9 is less than the threshold 0.9.
        counts = [
            (len(group), int((group.astype(np.float32) >= np.float32(threshold)).sum()))
            for group in (groups if name == "reward" else scored)
        ]
        for size in sizes:
            chances = [1 - math.comb(n - passes, size) / math.comb(n, size) for n, passes in counts]
            summary |= _estimate(f"{name}/pass@{size}", chances)
    return {prefix + name: float(value) for name, value in summary.items()}


@dataclass
class _Episodes:
    """One entry an episode."""

    rewards: Floats
    finish: npt.NDArray[np.int8]
    infos: list[Mapping[str, Any]]
    groups: list[list[int]]
    """The positions of each group's episodes."""

    @classmethod
    def of(cls, batch: Trajectories) -> "_Episodes":
        first, rows, infos = is_leader(drawn_episodes(batch)).nonzero()[:, 0], batch.rows, batch.info.tolist()
        groups = defaultdict(list)
        for position, group in enumerate(rows.group_id[first].tolist()):
            groups[group].append(position)
        return cls(
            rows.reward[first].detach().double().numpy(),
            rows.finish[first].numpy(),
            [_mapping(infos[row]) for row in first.tolist()],
            list(groups.values()),
        )

    def parts(self) -> dict[str, Floats]:
        """Each part of the reward, which is NaN where it is missing."""
        parts: dict[str, Floats] = defaultdict(lambda: np.full(len(self.infos), np.nan))
        for position, info in enumerate(self.infos):
            for name, value in _mapping(info.get("reward_parts")).items():
                if isinstance(value, Real) and math.isfinite(value):
                    parts[f"reward_parts/{name}"][position] = value
        return dict(parts)


def _reward_metrics(episodes: _Episodes) -> dict[str, float]:
    is_scored = ~np.isnan(episodes.rewards)
    metrics = {"reward/unscored": 1 - is_scored.mean()}
    if is_scored.any():
        scored = episodes.rewards[is_scored]
        metrics |= _spread("reward", scored) | {"reward/std": scored.std()}
        distinct = [len(set(episodes.rewards[group][is_scored[group]])) for group in episodes.groups]
        metrics["groups/no_signal"] = np.mean(np.array(distinct) < 2)
    return metrics | {f"{name}/mean": float(np.nanmean(values)) for name, values in episodes.parts().items()}


def _token_metrics(batch: Trajectories, version: int | None) -> dict[str, float]:
    leader, tokens, turns = drawn_episodes(batch), batch.tokens, batch.turns
    first = is_leader(leader)
    sampled_before = torch.nn.functional.pad(tokens.mask.cumsum(0), (1, 0))
    lengths = set_sum(sampled_before[batch.offsets].diff(), leader)[first]
    # A later row repeats earlier replies as its prompt, so a turn counts only where it has sampled tokens.
    turn_rows = torch.repeat_interleave(batch.turn_offsets.diff())
    base = batch.offsets[turn_rows]
    is_reply = (turns.role == Role.ASSISTANT) & (
        sampled_before[base + turns.stop] > sampled_before[base + turns.start]
    )
    replies = set_sum(turn_rows[is_reply].bincount(minlength=len(batch)), leader)[first]
    metrics = {"tokens": float(lengths.sum())} | _spread("length", lengths.numpy())
    metrics |= _spread("turns", replies.numpy())
    opens = batch.rows.segment == 0
    if opens.any():
        metrics |= _spread("prompt_length", batch.rows.prompt_length[opens].numpy())
    known = tokens.mask & (tokens.version >= 0)
    if known.any():
        versions = tokens.version[known].long()
        lags = (versions.max() if version is None else version) - versions
        no_lag = torch.full((len(batch),), torch.iinfo(torch.int64).min)
        oldest = set_max(no_lag.scatter_reduce(0, token_rows(batch)[known], lags, "amax"), leader)
        metrics |= _spread("lag", oldest[first & (oldest > no_lag)].numpy())
    return metrics


def _failure_metrics(episodes: _Episodes) -> dict[str, float]:
    errors = [_mapping(info.get("errors")) for info in episodes.infos]
    names = Counter(name for failed in errors for name in failed)
    tool_errors = [info.get("tool_errors") for info in episodes.infos]
    return {
        "tool_errors/mean": sum(count for count in tool_errors if isinstance(count, int)) / len(errors),
        "failures": sum(map(bool, errors)) / len(errors),
        **{f"failures/{name}": count / len(errors) for name, count in names.items()},
    }


def _spread(name: str, values: npt.NDArray[Any]) -> dict[str, float]:
    return {f"{name}/mean": values.mean(), f"{name}/min": values.min(), f"{name}/max": values.max()}


def _estimate(name: str, values: Sequence[float]) -> dict[str, float]:
    """The mean over prompts and, given two or more, its standard error."""
    estimate = {name: float(np.mean(values))}
    if len(values) > 1:
        estimate[f"{name}_stderr"] = float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return estimate


def _mapping(value: Any) -> Mapping[str, Any]:
    """``info`` may be any JSON value, and a prompt's own column may have one of the names that we read."""
    return value if isinstance(value, Mapping) else {}
