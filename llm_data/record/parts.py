"""The three typed parts of a batch: one entry a row, a turn and a token."""

from typing import Any, TypeVar

import torch
from tensordict import TensorClass, TensorDict
from torch import Tensor

from llm_data.record.fields import FIELDS, Columns, coerce

T = TypeVar("T")


def is_castable(key: str | tuple[str, ...], value: Tensor) -> bool:
    """A cast such as ``.to(torch.bfloat16)`` changes users' floating-point fields, and nothing else."""
    return "extra" in (key[:-1] if isinstance(key, tuple) else ()) and value.is_floating_point()


class Rows(TensorClass, tensor_only=True, cast_filter=is_castable):
    """One entry a row. An id of -1 is unknown or absent."""

    prompt_id: Tensor
    """Which prompt the episode began with."""
    group_id: Tensor
    """Shared by the episodes whose rewards are compared with each other."""
    episode_id: Tensor
    """Shared by the rows of one episode."""
    parent_id: Tensor
    """The episode that this one branched from."""
    group_size: Tensor
    """How many episodes the group was collected with; -1 if unknown."""
    segment: Tensor
    """The row's place in its episode, from 0."""
    prompt_length: Tensor
    """How many tokens come before the row's first reply."""
    reward: Tensor
    """The episode's reward; NaN if unscored."""
    advantage: Tensor
    """NaN until it is set. A per-token ``tokens.extra["advantage"]`` overrides it."""
    finish: Tensor
    """Why the episode ended, as a ``Finish``."""
    temperature: Tensor
    """How the row was sampled, with ``top_k`` and ``top_p``: 0 is greedy, and NaN is unknown."""
    top_k: Tensor
    """0 is off."""
    top_p: Tensor
    """1 is off."""
    log_prob_temperature: Tensor
    """What the row's log-probs reflect, with the two fields below. It can differ from how it was sampled."""
    log_prob_top_k: Tensor
    log_prob_top_p: Tensor
    extra: TensorDict
    """Users' tensors, [B, ...]."""


class Turns(TensorClass, tensor_only=True, cast_filter=is_castable):
    """One entry a turn. A row's turns are in order and do not overlap."""

    role: Tensor
    """A ``Role``."""
    start: Tensor
    """The turn is ``row[start:stop]``."""
    stop: Tensor
    reward: Tensor
    """The turn's own reward; NaN if it has none."""
    finish: Tensor
    """Why a reply ended, as a ``Finish``."""
    extra: TensorDict
    """Users' tensors, [M, ...]."""


class Tokens(TensorClass, tensor_only=True, cast_filter=is_castable):
    """One entry a token, row after row."""

    ids: Tensor
    mask: Tensor
    """True where the policy wrote the token."""
    log_probs: Tensor
    """The sampler's log-prob of this token: 0 off the mask, and NaN where none was recorded."""
    version: Tensor
    """The version of the policy that sampled this token; -1 if unknown or off the mask."""
    extra: TensorDict
    """Users' tensors, [T, ...]."""


PARTS: dict[str, Any] = {"rows": Rows, "turns": Turns, "tokens": Tokens}


def renormalised(rows: Rows) -> Tensor:
    """[B]: whether top-k or top-p shaped the row's log-probs, so that they are no full softmax's."""
    return (rows.log_prob_top_k > 0) | (rows.log_prob_top_p < 1)


def wrap(cls: type[T], entries: dict[str, Any], size: torch.Size, device: torch.device) -> T:
    """A tensorclass around entries known to be right, at a tenth of the constructor's cost."""
    instance = cls.__new__(cls)
    instance.__dict__["_tensordict"] = plain(entries, size, device)
    instance.__dict__["_non_tensordict"] = {}
    return instance


def plain(entries: dict[Any, Any], size: torch.Size, device: torch.device) -> TensorDict:
    return TensorDict._new_unsafe(entries, size, device, nested=False)


def entries_of(collection: Any) -> dict[str, Any]:
    """The entries of a TensorDict or a tensorclass, by name. Not a copy."""
    inner = collection if isinstance(collection, TensorDict) else collection._tensordict
    entries: dict[str, Any] = inner._tensordict
    return entries


def part_columns(name: str, part: Any) -> Columns:
    """The part's tensors, under the keys that ``Trajectories.columns`` gives them."""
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


def _check_assignments(name: str, cls: Any) -> None:
    """Make ``part.field = value`` keep the field's type and length."""
    inherited = cls.__setattr__

    def assign(self: Any, key: str, value: Any) -> None:
        if key in FIELDS[name] and self.batch_dims == 1:
            value = coerce(value, FIELDS[name][key].dtype, f"{name}.{key}")
            if value.ndim == 0:
                value = value.repeat(len(self))
            if value.shape != self.batch_size:
                raise ValueError(f"{name}.{key} needs shape [{len(self)}], not {list(value.shape)}")
        inherited(self, key, value)

    cls.__setattr__ = assign


for _name, _cls in PARTS.items():
    _check_assignments(_name, _cls)
