"""A batch to tensors by name that a kernel can read, and back."""

from math import prod
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict, TensorDictBase
from torch import Tensor

from llm_data.record.columns import stored_columns
from llm_data.record.private_api import plain
from llm_data.record.trajectories import Trajectories
from llm_replay.encoding.constants import MAX_ROW_TOKENS, MAX_UINT32
from llm_replay.encoding.schema import Batch, Schema, Tensors

_CPU = torch.device("cpu")


def flatten(batch: Batch) -> Tensors:
    """The batch's tensors by name, as ``dense`` leaves them. One past a limit is refused before any copy."""
    if isinstance(batch, Trajectories):
        tensors: Tensors = stored_columns(batch)
        if "tokens.ids" in tensors and tensors["tokens.ids"].numel() > MAX_ROW_TOKENS and len(batch):
            check_limit(int(batch.lengths.max()), MAX_ROW_TOKENS, "tokens in a row")
    elif isinstance(batch, TensorDictBase) and batch.batch_dims:
        tensors = _leaves(batch, ())
    else:
        raise TypeError(
            "A buffer takes Trajectories, or a TensorDict whose first batch dimension is its rows, "
            f"not a {type(batch).__name__}{' with no batch dimension' * isinstance(batch, TensorDictBase)}"
        )
    return dense(tensors)


def dense(tensors: Tensors) -> Tensors:
    """Move these tensors to the CPU and make them contiguous, so that a kernel can read them by address."""
    for name, values in tensors.items():
        if not isinstance(values, Tensor) or values.is_nested or values.layout != torch.strided:
            raise TypeError(f"{name!r} is a {type(values).__name__}, but a buffer holds dense tensors only")
        if (
            not (values.is_cpu and values.is_contiguous())
            or values.requires_grad
            or values.is_neg()
            or values.is_conj()
        ):
            check_limit(values.itemsize * prod(values.shape[1:]), MAX_UINT32, "bytes in a row")
            tensors[name] = values.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return tensors


def build(schema: Schema, tensors: Tensors, size: tuple[int, ...]) -> Batch:
    """The inverse of ``flatten``. A TensorDict's rows take the batch dimensions ``size``."""
    if schema.has_tokens:
        return Trajectories.from_columns(tensors)
    if len(size) > 1:
        tensors = {name: values.view(size + values.shape[1:]) for name, values in tensors.items()}
    batch_size = torch.Size(size + schema.row_shape)
    return nest(tensors, batch_size, _CPU) if schema.is_nested else plain(tensors, batch_size, _CPU)


def check_limit(value: int, limit: int, what: str) -> None:
    if value > limit:
        raise ValueError(f"A storage takes at most {limit:,} {what}, and this batch has {value:,}")


def _leaves(batch: Any, prefix: tuple[str, ...]) -> Tensors:
    if isinstance(batch, LazyStackedTensorDict):
        _check_stack(batch, prefix)
    leaves: Tensors = {}
    for key, value in batch.items():
        if isinstance(value, TensorDictBase) and not isinstance(value, NonTensorStack):
            leaves |= _leaves(value, (*prefix, key))
        else:
            leaves[(*prefix, key) if prefix else key] = value
    return leaves


def _check_stack(stack: Any, prefix: tuple[str, ...]) -> None:
    """A lazy stack shows only the keys that all its members have, so the others would be lost."""
    keys = [set(member.keys()) for member in stack.tensordicts]
    if odd := keys and set.union(*keys) - set.intersection(*keys):
        names = [(*prefix, key) if prefix else key for key in sorted(odd)]
        raise ValueError(f"Every row needs the same fields, but only some of this lazy stack have {names}")


def nest(tensors: Tensors, size: torch.Size, device: torch.device) -> TensorDict:
    entries: dict[str, Any] = {}
    for name, values in tensors.items():
        if isinstance(name, str):
            entries[name] = values
        else:
            entries.setdefault(name[0], {})[name[1:] if len(name) > 2 else name[1]] = values
    nested = {key: nest(value, size, device) for key, value in entries.items() if isinstance(value, dict)}
    return plain(entries | nested, size, device)
