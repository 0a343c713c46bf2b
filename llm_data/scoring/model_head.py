"""A model's own head during a pass, and the cheapest exact way to score through it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from llm_data.kernels.devices import upload
from llm_data.models.logits import LogitTransform
from llm_data.models.parts import ModelParts
from llm_data.models.probe import Capabilities
from llm_data.models.swapping import in_eval_mode
from llm_data.scoring.divergence import Teacher, divergence_head, linear_kl
from llm_data.scoring.head import Choices, FrozenLinear, chunked_head, linear_head
from llm_data.scoring.support_head import support_head


class ModelHead:
    """From the states that the head reads to logits, or to scores.

    Args:
        own: The head's forward. None if it cannot be replaced, so that the states are the logits themselves.
    """

    def __init__(
        self,
        parts: ModelParts,
        capabilities: Capabilities,
        own: Callable[[Tensor], Tensor] | None,
        dropout: bool,
    ) -> None:
        self.parts, self.own, self.dropout, self.vocab_size = parts, own, dropout, capabilities.vocab_size
        self.transform = capabilities.logit_transform or LogitTransform()
        # Anything but a bare linear layer (LoRA, quantized, split over devices) must run its own forward.
        plain = getattr(own, "__func__", None) is nn.Linear.forward
        self.linear = plain and type(parts.head.weight) in (Tensor, nn.Parameter)

    def logits(self, states: Tensor) -> Tensor:
        if self.own is None:
            return states
        with in_eval_mode([] if self.dropout else self.parts.head.modules()):  # backward calls it again
            return self.transform(self.own(states[None])[0])

    def for_later(self) -> Callable[[Tensor], Tensor]:
        """``logits`` for use after the pass, by which time FSDP2 has freed the weights that it gathered."""
        sharded = self.parts.sharded
        if self.linear:
            kept = torch.clone if sharded else torch.detach
            weight, bias = self.parts.head.weight, self.parts.head.bias
            return FrozenLinear(kept(weight), None if bias is None else kept(bias), self.transform)
        if self.own is not None and sharded:
            raise ValueError("A teacher under FSDP2 needs a plain linear head. Merge its adapter first.")
        return self.logits

    def scores(self, states: Tensor, choices: Choices, teacher: Teacher | None) -> Tensor:
        """[n, 2] Each token's log-prob and entropy, and with a teacher its divergence as a third column."""
        if teacher is not None:
            plain = self.linear and self.parts.head.bias is None and choices.support is None
            if plain and (kl := linear_kl(teacher, self.parts.head.weight)):
                return linear_head(states, self.parts.head.weight, None, choices, self.transform, kl)
            return divergence_head(self.logits, states, choices, teacher, self.vocab_size)
        if not self.linear:
            return chunked_head(self.logits, states, choices, self.vocab_size)
        weight, bias = self.parts.head.weight, self.parts.head.bias
        if choices.support is None or not len(choices.support.ids):
            return linear_head(states, weight, bias, choices, self.transform)
        kept = choices.support.sizes > 0
        if kept.all():
            return support_head(states, weight, bias, choices, self.transform)
        groups = kept.nonzero()[:, 0], (~kept).nonzero()[:, 0]
        scores = [self.scores(states[upload(index, states.device)], choices[index], None) for index in groups]
        return torch.cat(scores)[upload(torch.cat(groups).argsort(), states.device)]
