"""What users see of a storage. Its rows are in a ``Table``, which only buffers use."""

import torch

from llm_replay.storages.table import Table


class Storage:
    """Where a ``ReplayBuffer`` keeps its rows. ``len`` gives their number."""

    def __init__(self, table: Table) -> None:
        self._table = table

    @property
    def max_size(self) -> int | None:
        """The capacity in rows, or None if only tokens are counted."""
        return self._table.capacity.max_size

    @property
    def max_tokens(self) -> int | None:
        """The capacity in tokens, or None if only rows are counted."""
        return self._table.capacity.max_tokens

    @property
    def device(self) -> torch.device:
        """Where batches come out."""
        return self._table.device

    def __len__(self) -> int:
        return len(self._table.shelf.index)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rows={len(self)}, {self._table.capacity})"
