"""A mixture of experts' routers, and the load-balancing loss on their logits."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from llm_data.kernels.devices import upload
from llm_data.models.forward import Inputs, call
from llm_data.models.parts import ModelParts


@dataclass(frozen=True, slots=True)
class RouterLoad:
    """Sums over tokens for each layer."""

    counts: Tensor
    """[layers, experts] How many tokens have each expert among their top k. It has no gradient."""
    probabilities: Tensor
    """[layers, experts] The sum of each expert's probability."""
    tokens: int

    @classmethod
    def of(cls, logits: Sequence[Tensor], top_k: int, weights: Tensor) -> "RouterLoad":
        """From each layer's [slots, experts] logits, and how many tokens each slot stands for."""
        counts, sums, device = [], [], logits[0].device
        repeats = upload(weights.float(), device)[:, None]
        for layer in logits:
            probabilities = layer.to(device).flatten(0, -2).softmax(-1)
            if len(probabilities) != len(weights):
                raise ValueError("router_loss needs one routing for each token, but this model adds tokens")
            chosen = probabilities.topk(top_k).indices
            picks = repeats.new_zeros(probabilities.shape).scatter_(1, chosen, repeats.expand_as(chosen))
            counts.append(picks.sum(0))
            sums.append((probabilities * repeats).sum(0))
        return cls(torch.stack(counts), torch.stack(sums), int(weights.sum()))

    def loss(self) -> Tensor:
        """The Switch Transformer's loss with all layers pooled, as transformers has it. 0 for no tokens."""
        layers, experts = self.counts.shape
        routings = layers * max(self.tokens, 1)
        return experts * (self.counts.sum(0) / routings * self.probabilities.sum(0) / routings).sum()


@dataclass(frozen=True, slots=True)
class Routers:
    """Where a model routes. Modules are held by number, so that this keeps no model alive."""

    places: Mapping[int, int]
    """From a router's index in the core's ``modules()`` to the place of the logits among its outputs."""
    top_k: int
    """The k with which ``RouterLoad`` gives the model's own loss, or 0 if it has no such loss."""

    def modules(self, parts: ModelParts) -> dict[nn.Module, int]:
        modules = list(parts.core.modules())
        return {modules[number]: place for number, place in self.places.items()}


def find_routers(parts: ModelParts, ids: Tensor) -> Routers:
    """Ask the model for its router logits, and see which modules they came from."""
    if parts.core is None:
        return Routers({}, 0)
    makers: dict[int, tuple[int, int, Tensor]] = {}

    def note(number: int, module: nn.Module, inputs: Any, output: Any) -> None:
        for place, x in enumerate(output if isinstance(output, tuple) else (output,)):
            if isinstance(x, Tensor):  # the innermost module returns first; holding x keeps its id in use
                makers.setdefault(id(x), (number, place, x))

    reported: list[Any] = []
    with ExitStack() as stack:
        for number, module in enumerate(parts.core.modules()):
            stack.enter_context(module.register_forward_hook(functools.partial(note, number), prepend=True))
        # From the core itself, since a wrapper may cast what it returns.
        hook = parts.core.register_forward_hook(lambda _, __, output: reported.append(output), prepend=True)
        with hook:
            call(parts, Inputs(ids), output_router_logits=True)
    logits, loss = (getattr(reported[0], name, None) for name in ("router_logits", "aux_loss"))
    if not logits or any(id(x) not in makers for x in logits):
        return Routers({}, 0)
    places = dict(makers[id(x)][:2] for x in logits)
    if isinstance(loss, Tensor):
        weights = torch.ones(logits[0].shape[:-1].numel())
        for top_k in range(1, logits[0].shape[-1] + 1):
            if torch.isclose(RouterLoad.of(logits, top_k, weights).loss().to(loss), loss, rtol=1e-3):
                return Routers(places, top_k)
    return Routers(places, 0)
