"""Who may see whom in a tree, and what an attention layer asks for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Options:
    """How a layer turns queries and keys into weights."""

    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None
    """[heads] A logit for each head that takes weight from the keys and has no value."""


class TreeMask:
    """Stands in for a model's attention mask, so each layer gets the tree, in recomputation too.

    Slots are in depth-first order, so a slot's descendants follow it in one run. Query ``q`` sees key ``k``
    if ``k <= q < ends[k]`` and, under a window, ``positions[k] >= earliest[q]``. All are [N], on the CPU.
    """

    def __init__(self, ends: Tensor, positions: Tensor, earliest: Tensor | None = None) -> None:
        self.ends, self.positions, self.earliest = ends, positions, earliest
        self._plans: dict[Any, Any] = {}

    def plan(self, make: Callable[..., T], *args: Any) -> T:
        """``make(self, *args)``, computed once for all the layers that share this mask."""
        if (make, args) not in self._plans:
            self._plans[make, args] = make(self, *args)
        plan: T = self._plans[make, args]
        return plan

    def to_device(self, device: torch.device) -> "TreeMask":
        earliest = None if self.earliest is None else self.earliest.to(device)
        return TreeMask(self.ends.to(device), self.positions.to(device), earliest)

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """Whether each query slot sees each key slot. The two broadcast."""
        ancestor = (key <= query) & (query < self.ends[key])
        return ancestor if self.earliest is None else ancestor & (self.positions[key] >= self.earliest[query])

    def chains(self) -> list[int]:
        """The bounds of the runs of slots within which the tree does not branch."""
        ends = self.ends.numpy()
        return [0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), len(ends)]

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"A TreeMask reached {function.__name__}, which needs a tensor. If this is in backward, "
            "turn on checkpointing through the model's own method, or torch's checkpoint_wrapper."
        )
