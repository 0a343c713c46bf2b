"""What every writer shares: it takes one batch or a stream of them."""

import os
from collections.abc import Iterable, Iterator

from llm_data.record.trajectories import Trajectories

Batches = Trajectories | Iterable[Trajectories]
PathLike = str | os.PathLike[str]


def each_batch(batches: Batches) -> Iterator[Trajectories]:
    """The batches, on the CPU. A lone batch is not taken apart into its rows."""
    for batch in [batches] if isinstance(batches, Trajectories) else batches:
        if not isinstance(batch, Trajectories):
            raise TypeError(f"expected Trajectories or an iterable of them, found a {type(batch).__name__}")
        yield batch.detach().cpu()
