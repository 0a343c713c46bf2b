"""A batch's nested tensorclasses to one flat dict and back, past tensordict's checks for speed."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from tensordict import TensorDict
from torch import Tensor

from llm_data.record.fields import DTYPES, Columns
from llm_data.record.parts import PARTS

T = TypeVar("T")

_SCALAR = torch.Size([])
_OWN_COLUMNS = {
    "offsets": "offsets",
    "turn_offsets": "turn_offsets",
    "info_data": "info.data",
    "info_offsets": "info.offsets",
}


def columns_of(batch: Any) -> Columns:
    """The batch's own tensors, under flat keys. A field that it lacks is left for the checks to name."""
    entries = entries_of(batch)
    columns = {key: entries[name] for name, key in _OWN_COLUMNS.items() if name in entries}
    for part in PARTS:
        columns |= _part_columns(part, entries[part]) if part in entries else {}
    return columns


def assemble(cls: type[T], columns: Columns, totals: Mapping[str, Tensor]) -> T:
    """The inverse of ``columns_of``. It copies and checks nothing."""
    device = columns["offsets"].device
    fields: dict[str, dict[str, Any]] = {"rows": {}, "turns": {}, "tokens": {}}
    extras: dict[str, Columns] = {"rows": {}, "turns": {}, "tokens": {}}
    for key, values in columns.items():
        part, _, name = key.partition(".")
        if part in fields:
            (fields if key in DTYPES else extras)[part][name.removeprefix("extra.")] = values
    entries: dict[str, Any] = {name: columns[key] for name, key in _OWN_COLUMNS.items()}
    for part, first in (("rows", "reward"), ("turns", "role"), ("tokens", "ids")):
        size = fields[part][first].shape
        fields[part]["extra"] = plain(extras[part], size, device)
        entries[part] = _wrap(PARTS[part], fields[part], size, device)
    entries["totals"] = plain(dict(totals), _SCALAR, device)
    return _wrap(cls, entries, _SCALAR, device)


def same_columns(ours: Columns, theirs: Columns) -> bool:
    """Whether the keys, types, devices and values all agree. NaN equals NaN."""

    def same(a: Tensor, b: Tensor) -> bool:
        alike = (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device)
        return alike and bool(((a == b) | (a.isnan() & b.isnan())).all())

    return ours.keys() == theirs.keys() and all(same(ours[key], theirs[key]) for key in ours)


def plain(entries: dict[Any, Any], size: torch.Size, device: torch.device) -> TensorDict:
    """A TensorDict around entries known to be right, at a tenth of the constructor's cost."""
    return TensorDict._new_unsafe(entries, size, device, nested=False)


def entries_of(collection: Any) -> dict[str, Any]:
    """The entries of a TensorDict or a tensorclass, by name. Not a copy."""
    inner = collection if isinstance(collection, TensorDict) else collection._tensordict
    entries: dict[str, Any] = inner._tensordict
    return entries


def set_entries(instance: Any, entries: dict[str, Any]) -> None:
    """Set a tensorclass's entries past its own ``__setattr__``."""
    for name, value in entries.items():
        vars(instance)["_tensordict"].set(name, value)


def _wrap(cls: type[T], entries: dict[str, Any], size: torch.Size, device: torch.device) -> T:
    instance = cls.__new__(cls)
    instance.__dict__["_tensordict"] = plain(entries, size, device)
    instance.__dict__["_non_tensordict"] = {}
    return instance


def _part_columns(name: str, part: Any) -> Columns:
    columns = {f"{name}.{key}": value for key, value in entries_of(part).items()}
    extra = columns.pop(f"{name}.extra", None)
    for key, value in entries_of(extra).items() if extra is not None else ():
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{name}.extra[{key!r}] is a {type(value).__name__}, but extra holds tensors only. "
                "Put strings and JSON in batch.info, one value a row."
            )
        columns[f"{name}.extra.{key}"] = value
    return columns
