"""Which rows of a large source to read, decided without decoding its tokens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm_data.kernels.arrays import Array
from llm_data.kernels.ragged import row_index
from llm_data.record.grouping import draws, leaders
from llm_data.record.trajectories import Trajectories

Summary = dict[str, Tensor]
"""One value a row: every "rows.*" column, "lengths", and "version", its oldest token's or -1."""


def summary_of(source: Any) -> Summary:
    """The summary of a batch or of a replay buffer. An episode that was drawn twice counts as two."""
    summary = whole_summary(source)
    if "rows.episode_id" not in summary:
        raise ValueError("This buffer holds fixed-shape TensorDicts, not Trajectories")
    episode = summary["rows.episode_id"]
    return summary | {"rows.episode_id": draws(episode, episode, summary["rows.segment"])}


def whole_summary(source: Any) -> Summary:
    summary = _summarised(source.cpu()) if isinstance(source, Trajectories) else source.summary()
    return {key: values.detach().cpu() for key, values in summary.items()}


def _summarised(batch: Trajectories) -> Summary:
    known = batch.tokens.mask & (batch.tokens.version >= 0)
    rows, versions = row_index(batch.offsets, len(known))[known], batch.tokens.version[known]
    summary = {key: values for key, values in batch.columns().items() if key.startswith("rows.")}
    oldest = versions.new_full((len(batch),), -1).scatter_reduce(
        0, rows, versions, "amin", include_self=False
    )
    return summary | {"lengths": batch.lengths, "version": oldest}


def from_the_end(summary: Summary) -> Array:
    """Each row's rank, with the last row of each source first, then the one before it, and so on."""
    rows = np.arange(len(summary["lengths"]))
    source = summary["source"].numpy() if "source" in summary else np.zeros_like(rows)
    return np.argsort(np.argsort(np.searchsorted(source, source, side="right") - rows, kind="stable"))


def choose_rows(summary: Summary, max_episodes: int, max_tokens: int, *, newest: bool = False) -> Tensor:
    """The rows of groups drawn at random until a limit is met, in their order. The same every time.

    With ``newest``, they are taken from the end of each source. Groups stay whole, unless the first is past
    a limit by itself. At least one episode is chosen.
    """
    _, first, episode = np.unique(summary["rows.episode_id"].numpy(), return_index=True, return_inverse=True)
    group = leaders(summary["rows.group_id"]).numpy()[first]
    places = from_the_end(summary) if newest else np.random.default_rng(0).permutation(len(episode))
    rank = places[group]
    order = np.lexsort((first, rank))
    tokens = np.bincount(episode, weights=summary["lengths"].numpy())[order].cumsum()
    count = max(1, min(max_episodes, int(np.searchsorted(tokens, max_tokens, side="right"))))
    if count < len(order):  # step back to where the group that was cut begins
        count = int(np.searchsorted(rank[order], rank[order[count]])) or count
    return torch.from_numpy(np.flatnonzero(np.isin(episode, order[:count])))
