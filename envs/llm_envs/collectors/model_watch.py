"""Noticing that the trainer's model has changed since the policy got its weights."""

import contextlib
import threading
import weakref
from dataclasses import dataclass
from typing import Any

from torch import nn

from llm_data.models.parts import unwrap
from llm_envs.policies.peers import Peers
from llm_envs.policies.weights import fingerprint


@dataclass
class Handover:
    """Weights as they were when a policy got them."""

    model: weakref.ref[nn.Module] | None
    """None for a state dict or a folder, which cannot be watched."""
    fingerprint: object
    thread: int
    peers: Peers
    """The ranks that share the weights, if they are sharded."""
    version: int = 0
    counted_by: weakref.WeakSet[Any] | None = None
    """If the handover made a new version, the collectors whose ``update_weights`` it has stood for."""

    @classmethod
    def of(cls, weights: object) -> "Handover":
        if not isinstance(weights, nn.Module):
            return cls(None, None, threading.get_ident(), Peers.of(weights))
        model = unwrap(weights)
        return cls(weakref.ref(model), fingerprint(model), threading.get_ident(), Peers.of(model))

    def is_same(self, other: "Handover") -> bool:
        return self.fingerprint is not None and (self.model, self.fingerprint) == (
            other.model,
            other.fingerprint,
        )


class ModelWatch:
    """A policy's last handover. Collectors that share the policy share this too."""

    def __init__(self) -> None:
        self.last: Handover | None = None
        self.open_collectors: weakref.WeakSet[Any] = weakref.WeakSet()

    def at(self, version: int) -> Handover | None:
        """The handover that made ``version``. None if the policy got those weights by another way."""
        return self.last if self.last and self.last.version == version else None

    def changed_model(self, version: int) -> nn.Module | None:
        """The model that the policy got as ``version``, if it has changed since."""
        last = self.at(version)
        # On another thread than the trainer's, the model could be read in the middle of an optimizer step.
        if last is None or last.model is None or last.thread != threading.get_ident():
            return None
        model = last.model()
        return None if model is None or fingerprint(model) in (None, last.fingerprint) else model


_watches: dict[int, ModelWatch] = {}  # By id, since a policy need not be hashable.


def watch_of(policy: object) -> ModelWatch:
    """The policy's watch, which outlasts any one collector."""
    watch = _watches.get(id(policy))
    if watch is None:
        watch = ModelWatch()
        with contextlib.suppress(TypeError):  # A class with __slots__ may take no weak reference.
            weakref.finalize(policy, _watches.pop, id(policy))
            _watches[id(policy)] = watch
    return watch
