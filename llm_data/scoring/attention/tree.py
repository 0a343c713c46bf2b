"""Who may see whom in a tree."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from llm_data.kernels.devices import upload

T = TypeVar("T")


class TreeMask:
    """A tree of N slots. A slot's depth is its token's index in its rows, which need not be its position id.

    Slots are in depth-first order, so a slot's descendants follow it in one run. Query ``q`` sees key ``k``
    if ``k <= q < ends[k]`` and, under a window, ``depths[k] >= earliest[q]``. All are [N], on the CPU.
    The slots before ``first`` were carried from an earlier pass: they have keys and values, and no queries.
    With ``ahead``, a query also sees that many slots after it, as inside an image. No branch starts there.
    """

    def __init__(
        self,
        ends: Tensor,
        depths: Tensor,
        earliest: Tensor | None = None,
        first: int = 0,
        ahead: Tensor | None = None,
    ) -> None:
        self.ends, self.depths, self.earliest, self.first, self.ahead = ends, depths, earliest, first, ahead
        self._plans: dict[Any, Any] = {}

    def plan(self, make: Callable[..., T], *args: Any) -> T:
        """``make(self, *args)``, computed once for all the layers that share this mask."""
        if (make, args) not in self._plans:
            self._plans[make, args] = make(self, *args)
        plan: T = self._plans[make, args]
        return plan

    def to_device(self, device: torch.device) -> "TreeMask":
        earliest, ahead = (None if x is None else upload(x, device) for x in (self.earliest, self.ahead))
        return TreeMask(upload(self.ends, device), upload(self.depths, device), earliest, self.first, ahead)

    def below_path(self) -> "TreeMask":
        """This tree with its roots' ancestors before it, as far back as any slot sees."""
        start = int(self.depths[0])
        path = torch.arange(0 if self.earliest is None else min(int(self.earliest.min()), start), start)
        ends = torch.cat([torch.full_like(path, len(self.ends)), self.ends]) + len(path)
        earliest, ahead = (
            None if x is None else torch.cat([torch.zeros_like(path), x]) for x in (self.earliest, self.ahead)
        )
        return TreeMask(ends, torch.cat([path, self.depths]), earliest, len(path), ahead)

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """Whether each query slot sees each key slot. The two broadcast."""
        last = query if self.ahead is None else query + self.ahead[query]
        ancestor = (key <= last) & (query < self.ends[key])
        return ancestor if self.earliest is None else ancestor & (self.depths[key] >= self.earliest[query])

    def chains(self) -> list[int]:
        """The bounds of the runs of slots within which the tree does not branch."""
        ends = self.ends.numpy()
        return [0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), len(ends)]
