"""A model's parts, found by structure under any wrappers: PEFT, DDP, FSDP2 and ``torch.compile``."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from llm_data.models import recurrent, rotary

_locks: "WeakKeyDictionary[nn.Module, threading.RLock]" = WeakKeyDictionary()


class ModelParts:
    """The parts of a model that scoring and sampling touch."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules = _modules_of(model)
        owners: Iterator[Any] = (m for m in self.modules if hasattr(type(m), "get_output_embeddings"))
        self.core: Any = next(owners, None)
        """The transformers model, or None for any other module."""
        self.lock = _locks.setdefault(model if self.core is None else self.core, threading.RLock())
        """Held while anything in the model is swapped, since two threads would restore it out of order."""
        self.head: Any = None if self.core is None else self.core.get_output_embeddings()
        self.rotaries = [m for m in self.modules if rotary.depends_on_length(m)]
        """The rotary modules whose frequencies depend on the length of the input."""
        self.recurrent_layers = recurrent.layers_among(self.modules)
        configs = {id(c): c for m in self.modules if (c := vars(m).get("config")) is not None}
        self.configs = [c for c in configs.values() if hasattr(c, "_attn_implementation")]
        """Those of the language model. A vision tower has its own, and keeps its own attention."""
        if len(self.configs) > 1 and (text := getattr(self.configs[0], "text_config", None)) is not None:
            self.configs = [c for c in self.configs if type(c) in (type(self.configs[0]), type(text))]

    @property
    def name(self) -> str:
        return type(self.model if self.core is None else self.core).__name__

    @property
    def sharded(self) -> bool:
        """Whether it is under FSDP2, where every pass needs all the ranks."""
        return bool(fsdp_units(self.modules))

    @property
    def reduces(self) -> bool:
        """Whether a backward pass reduces its gradients with other ranks'."""
        return self.sharded or ddp_among(self.modules) is not None

    @property
    def device(self) -> torch.device:
        first = next(self.model.parameters(), None)
        return torch.device("cpu") if first is None or first.is_meta else first.device


def _modules_of(model: nn.Module) -> list[nn.Module]:
    """``model.modules()``, without the names that it builds. Every pass starts with this."""
    found: dict[nn.Module, None] = {}
    pending: list[nn.Module | None] = [model]
    while pending:
        if (module := pending.pop()) is not None and module not in found:
            found[module] = None
            pending += reversed(module._modules.values())
    return list(found)


def fsdp_units(modules: Iterable[nn.Module]) -> list[Any]:
    """Those of the modules that ``fully_shard`` was called on."""
    return [m for m in modules if hasattr(type(m), "set_requires_gradient_sync")] if _distributed() else []


def ddp_among(modules: Iterable[nn.Module]) -> nn.parallel.DistributedDataParallel | None:
    wrappers = (m for m in modules if isinstance(m, nn.parallel.DistributedDataParallel))
    return next(wrappers, None) if _distributed() else None


def _distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def unwrap(model: Any) -> Any:
    """The module inside ``torch.compile`` and ``DistributedDataParallel``."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    inner = getattr(model, "_modules", {}).get("_orig_mod")
    return model if inner is None else unwrap(inner)
