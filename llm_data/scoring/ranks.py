"""What DDP and FSDP2 need of a walk in which each rank makes its own number of passes."""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from llm_data.models.parts import ddp_among, fsdp_units
from llm_data.record.totals import all_reduced


class Turn(enum.IntEnum):
    """What a rank has to do next. The highest among the ranks goes first."""

    NOTHING = 0
    FORWARD_AND_BACKWARD = 1
    FORWARD = 2


class Ranks:
    """A model's wrapper, if it has one, and the ranks that share it."""

    def __init__(self, model: nn.Module, group: "dist.ProcessGroup | None") -> None:
        self.group = group
        ddp, self.sharded = ddp_among(model.modules()), fsdp_units(model.modules())
        self.reduces = ddp is not None or bool(self.sharded)
        self.inner: nn.Module = model if ddp is None else ddp.module
        """The model past DDP, whose passes involve no other rank."""

    def highest(self, value: int) -> int:
        """The highest ``value`` among the ranks, all of which must call this."""
        return int(all_reduced(torch.tensor(value), dist.ReduceOp.MAX, self.group)) if self.reduces else value

    def wait_for(self, turn: Turn, fill: Callable[[Turn], None]) -> None:
        """Under FSDP2 all ranks must make like passes, so ``fill`` in for others' until this one's turn."""
        while self.sharded and (first := Turn(self.highest(turn))) != turn:
            fill(first)

    @contextmanager
    def not_reducing(self) -> Iterator[None]:
        for module in self.sharded:
            module.set_requires_gradient_sync(False, recurse=False)
        try:
            yield
        finally:
            for module in self.sharded:
                module.set_requires_gradient_sync(True, recurse=False)
