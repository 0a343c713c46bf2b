"""The further columns that a sampler records, from its replies to the rows.

A column that conditions the model, such as the routes, belongs to every token of a row, in each row that
repeats the token. Any other, such as the kept sets, belongs to a reply in the one row that trains it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llm_data.kernels.ragged import offsets_of
from llm_data.record.fields import Columns, coerce
from llm_data.record.table import AXES, COLUMNS, absent_items, absent_value, axis_of, is_extra


class Patch(NamedTuple):
    """One column's entries for the tokens from ``start`` on. It overwrites earlier patches."""

    key: str
    start: int
    values: Tensor | list[Tensor]
    """A tensor for a token column, and a list of them for a column with a list for each token."""


def read_patches(columns: Mapping[str, Any], start: int, given: int, kept: int) -> list[Patch]:
    """Checked copies of the first ``kept`` entries of columns that must have ``given``."""
    patches = []
    for key, values in columns.items():
        axis = AXES.get(axis_of(key)) if key in COLUMNS or is_extra(key) else None
        if axis is None or "tokens" not in (axis_of(key), axis.parent):
            raise ValueError(f"A reply's column must have an entry or a list for each token, unlike {key!r}")
        if len(values) != given:
            raise ValueError(f"{key} has {len(values)} entries for {given} tokens")
        if axis.parent == "tokens":
            patches.append(Patch(key, start, [_typed(key, entry) for entry in values[:kept]]))
        else:
            patches.append(Patch(key, start, _typed(key, values[:kept]).clone()))
    return patches


def conditions(patch: Patch) -> bool:
    return patch.key in COLUMNS and COLUMNS[patch.key].conditions


def prompt_patches(
    earlier: Sequence[Patch], shared: int, given: Sequence[Patch], extends: bool, must_extend: bool
) -> tuple[list[Patch], bool]:
    """The patches of a prompt's row, and whether that still extends the last row.

    A sampler that reads the history again, as after a weight update, may choose other routes for it. No one
    row then holds what both replies were sampled after.

    Args:
        earlier: those of the last row, whose first ``shared`` tokens start the prompt.
        given: what the sampler recorded for the whole prompt.
        extends: whether the prompt's ids extend the last row.
        must_extend: keep the earlier values where the two differ.
    """
    earlier = [p._replace(values=p.values[: shared - p.start]) for p in earlier if p.start < shared]
    added, whole = [], []
    for key, _, new in given:
        assert isinstance(new, Tensor)
        old, absent = torch.full_like(new, _absent(key, new)), _absent(key, new)
        for patch in earlier:
            if patch.key == key and isinstance(patch.values, Tensor):
                old[patch.start : patch.start + len(patch.values)] = patch.values
        lacked, lacks = absent_items(old, absent), absent_items(new, absent)
        new[lacks] = old[lacks]
        whole.append(Patch(key, 0, new))
        extends &= must_extend or torch.equal(old[~lacked], new[~lacked])
        # Only what is new is kept, so that a long episode does not hold its history once a turn.
        old[lacked] = new[lacked]
        first = int(lacked.byte().argmax())
        added.append(Patch(key, first, old[first:].clone()))
    if extends:
        return earlier + added, True
    return [patch for patch in earlier if all(patch.key != other.key for other in whole)] + whole, False


def patched_columns(patches: Sequence[Patch], tokens: int) -> Columns:
    """The columns of a batch of ``tokens`` tokens, absent wherever no patch lies."""
    columns = {}
    for key in dict.fromkeys(patch.key for patch in patches):
        own = [patch for patch in patches if patch.key == key and len(patch.values)]
        if own and isinstance(first := own[0].values, Tensor):
            columns[key] = first.new_full((tokens, *first.shape[1:]), _absent(key, first))
            for _, start, values in own:
                columns[key][start : start + len(values)] = torch.as_tensor(values)
        elif own:
            lengths = torch.zeros(tokens, dtype=torch.int64)
            for _, start, values in own:
                lengths[start : start + len(values)] = torch.tensor(list(map(len, values)))
            columns[key] = torch.cat([entry for patch in own for entry in patch.values])
            columns[AXES[axis_of(key)].offsets] = offsets_of(lengths)
    return columns


def _typed(key: str, values: Any) -> Tensor:
    typed = coerce(values, COLUMNS[key].dtype, key) if key in COLUMNS else torch.as_tensor(values)
    return typed.detach().cpu()


def _absent(key: str, values: Tensor) -> float:
    return absent_value(key, values.dtype) or 0
