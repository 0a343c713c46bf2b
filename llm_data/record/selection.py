"""Choosing and joining rows, and narrowing their mask. Every function takes and gives flat columns."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm_data.arguments import as_tensor
from llm_data.kernels.ragged import gather_spans, offsets_of
from llm_data.record.fields import DTYPES, OFFSETS, RAGGED, Columns


def select(columns: Columns, index: Any) -> Columns:
    """The rows at an integer, a slice, or a list or tensor of integers or booleans."""
    count = len(columns["offsets"]) - 1
    if isinstance(index, slice):
        rows = range(count)[index]
        if rows.step == 1:
            return _view(columns, rows.start, rows.start + len(rows))
        index = torch.tensor(rows, dtype=torch.int64)
    elif isinstance(index, list | range | np.ndarray):
        index = (
            as_tensor("An index of Trajectories", index)
            if np.size(index)
            else torch.zeros(0, dtype=torch.int64)
        )
    if isinstance(index, Tensor) and index.ndim:
        return _gather(columns, _row_numbers(index, count).to(columns["offsets"].device))
    if isinstance(index, bool) or not hasattr(index, "__index__"):
        raise TypeError(
            f"Trajectories take a row number, a slice, or a list or tensor of rows, not {index!r}. "
            "Fields are attributes, as in batch.tokens.ids."
        )
    row = operator.index(index)
    if not -count <= row < count:
        raise IndexError(f"row {row} is out of range for {count} rows")
    return _view(columns, row % count, row % count + 1)


def concatenate(batches: Sequence[Columns]) -> Columns:
    """The batches' rows, in order. All that have rows must have the same fields."""
    if not batches:
        raise ValueError("cat needs at least one batch")
    numbered = [(n, batch) for n, batch in enumerate(batches) if len(batch["offsets"]) > 1]
    numbered = numbered or [(0, batches[0])]
    first, schema = numbered[0][0], _schema(numbered[0][1])
    for n, batch in numbered[1:]:
        if (other := _schema(batch)) != schema:
            key = min(key for key, _ in other.items() ^ schema.items())
            raise ValueError(
                f"cannot join batches: {key} is {schema.get(key, 'missing')} in batch {first} "
                f"and {other.get(key, 'missing')} in batch {n}"
            )
    return {
        key: offsets_of(torch.cat([batch[key].diff() for _, batch in numbered]))
        if key in OFFSETS
        else torch.cat([batch[key] for _, batch in numbered])
        for key in numbered[0][1]
    }


def narrow_mask(columns: Columns, keep: Tensor) -> Columns:
    """The same rows, with the tokens outside ``keep`` as if the policy had not written them."""
    mask = columns["tokens.mask"] & keep.to(columns["offsets"].device)
    return columns | {
        "tokens.mask": mask,
        "tokens.log_probs": torch.where(mask, columns["tokens.log_probs"], 0.0),
        "tokens.version": torch.where(mask, columns["tokens.version"], -1),
    }


def _schema(columns: Columns) -> dict[str, str]:
    extras = {k: f"{v.dtype} {list(v.shape[1:])}" for k, v in columns.items() if k not in DTYPES}
    return {"the device": str(columns["offsets"].device), **extras}


def _row_numbers(index: Tensor, count: int) -> Tensor:
    if index.ndim != 1 or index.is_floating_point():
        raise IndexError(
            f"rows are chosen by 1-D integers or booleans, not {index.dtype} {list(index.shape)}"
        )
    if index.dtype == torch.bool:
        if len(index) != count:
            raise IndexError(f"a mask of {len(index)} entries cannot choose among {count} rows")
        return index.nonzero().squeeze(1)
    index = index.long()
    low, high = torch.stack(index.aminmax()).tolist() if len(index) else (0, -1)
    if low < -count or high >= count:
        raise IndexError(f"row {high if high >= count else low} is out of range for {count} rows")
    return index % count if low < 0 else index


def _view(columns: Columns, start: int, stop: int) -> Columns:
    out, spans = {}, {"rows": slice(start, stop)}
    for part, key in RAGGED.items():
        offsets = columns[key][start : stop + 1]
        spans[part] = slice(int(offsets[0]), int(offsets[-1]))
        out[key] = offsets - spans[part].start
    for key, values in columns.items():
        if key not in OFFSETS:
            out[key] = values[spans[key.partition(".")[0]]]
    return out


def _gather(columns: Columns, rows: Tensor) -> Columns:
    out, spans, following = {}, {}, rows + 1
    for part, key in RAGGED.items():
        starts = columns[key].index_select(0, rows)
        lengths = columns[key].index_select(0, following) - starts
        out[key] = offsets_of(lengths)
        spans[part] = (starts, lengths, int(out[key][-1]))
    for key, values in columns.items():
        if key not in OFFSETS:
            part = key.partition(".")[0]
            out[key] = values.index_select(0, rows) if part == "rows" else gather_spans(values, *spans[part])
    return out


def rows_by(ids: Tensor) -> list[list[int]]:
    """The rows that share each id, in order. A row whose id is unknown (-1) stands alone."""
    sets: dict[int, list[int]] = {}
    for row, key in enumerate(ids.tolist()):
        sets.setdefault(-1 - row if key == -1 else key, []).append(row)
    return list(sets.values())
