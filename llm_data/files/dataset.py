"""Rows for a ``DataLoader`` and the transformers ``Trainer``."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from llm_data.chat.processor import processor_for
from llm_data.extras import require
from llm_data.files.arrow import from_arrow
from llm_data.files.tables import naming, open_table
from llm_data.kernels.ragged import offsets_of
from llm_data.models.padded_images import padded_inputs
from llm_data.record.grouping import rejected_rows
from llm_data.record.images import row_images
from llm_data.record.padded import spread
from llm_data.record.trajectories import Trajectories

_IGNORED_LABEL = -100


class TrajectoryDataset(Dataset[Trajectories]):
    """A map-style data set whose items are batches of one row. A loader's batch is read in one gather.

    Args:
        source: ``Trajectories``, a replay buffer, or the path of a .parquet or .arrow file. An Arrow file
            is memory-mapped, so workers share it and it may be larger than memory.
    """

    def __init__(self, source: Any) -> None:
        self._source = _FileRows(Path(source).absolute()) if isinstance(source, str | os.PathLike) else source

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Trajectories]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: int) -> Trajectories:
        return self.__getitems__([range(len(self))[index]])

    def __getitems__(self, indices: Sequence[int]) -> Trajectories:
        batch: Trajectories = self._source[list(indices)]
        return batch


class _FileRows:
    """A table's rows by number. It pickles as its path, so that no worker is sent the table."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with naming(path):
            self._table = open_table(path)
            from_arrow(self._table.slice(0, 1))

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, indices: list[int]) -> Trajectories:
        # `take` would first join the file's chunks in memory.
        rows = [self._table.slice(range(len(self))[index], 1) for index in indices]
        with naming(self._path):
            return from_arrow(require("pyarrow", "files").concat_tables(rows or [self._table.slice(0, 0)]))

    def __reduce__(self) -> tuple[Any, ...]:
        return _FileRows, (self._path,)


def collate(
    rows: Trajectories | Sequence[Trajectories] | Sequence[Tensor],
    *,
    pad_id: int = 0,
    multiple_of: int = 1,
    processor: Any = None,
) -> dict[str, Tensor]:
    """Right-padded ``input_ids``, ``attention_mask`` and ``labels``, as a causal language model takes them.

    Args:
        rows: A batch or a list of them, whose labels are the policy's tokens; or the id tensors of an
            ``IndexedDataset``, whose labels are all of their tokens. A rejected reply has no labels.
        pad_id: Any id will do, since padding is neither attended to nor trained on.
        multiple_of: The width is rounded up to a multiple of this.
        processor: For rows with images, which also get the model's pixel inputs and token types.
    """
    if multiple_of < 1:
        raise ValueError(f"multiple_of must be at least 1, got {multiple_of}")
    batch = _joined(rows)
    ids, lengths = batch.tokens.ids, batch.lengths
    width = -(-max(lengths.tolist(), default=0) // multiple_of) * multiple_of
    real = torch.arange(width, device=ids.device) < lengths[:, None]
    labels = spread(ids.where(batch.tokens.mask, _IGNORED_LABEL), real, _IGNORED_LABEL)
    columns = batch.columns()
    if 2 in batch.rows.group_size.tolist() or "rows.rejected" in columns:
        labels[rejected_rows(batch)] = _IGNORED_LABEL
    inputs = {"input_ids": spread(ids, real, pad_id), "attention_mask": real.long(), "labels": labels}
    if len(columns.get("images.digest", ())):
        inputs |= padded_inputs(processor_for(processor), row_images(columns), inputs["input_ids"])
    return inputs


def _joined(rows: Any) -> Trajectories:
    if isinstance(rows, Trajectories):
        return rows
    if isinstance(rows[0], Trajectories):
        return Trajectories.cat(rows)
    ids = torch.cat(list(rows))
    offsets = offsets_of(torch.tensor([len(row) for row in rows]))
    return Trajectories.from_flat(ids, offsets, torch.ones_like(ids, dtype=torch.bool))
