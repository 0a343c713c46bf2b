"""The tokens that a loss covers, and the one way that it reads a value for each."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llm_data.arguments import one_each, require_type
from llm_data.precision import widened
from llm_data.record.parts import renormalised
from llm_data.record.refusals import refuse_tokens
from llm_data.record.trajectories import Trajectories, require_batch
from llm_data.scoring.scores import Scores


def as_scores(scores: Scores | Tensor) -> Scores:
    """A bare tensor is the log-probs."""
    require_type("scores", scores, (Scores, Tensor), "the result of score, or a [T] tensor of log-probs")
    return Scores(scores) if isinstance(scores, Tensor) else scores


@dataclass(frozen=True)
class Trained:
    """A batch, its mask and how many tokens that selects."""

    batch: Trajectories
    mask: Tensor
    count: Tensor

    @staticmethod
    def of(batch: Trajectories) -> "Trained":
        mask = require_batch(batch).tokens.mask
        return Trained(batch, mask, mask.sum())

    def select(self, name: str, values: Tensor) -> Tensor:
        """``values`` in at least float32, and 0 off the mask.

        Done before any arithmetic, this keeps a NaN on an untrained token out of the gradient too.
        """
        return torch.where(self.mask, widened(one_each(name, values, self.mask)), 0.0)

    def target(self, name: str, values: Tensor, problem: str | None = None) -> Tensor:
        """As ``select``, for a constant of the loss: it is detached, and refused unless it is finite."""
        values = self.select(name, values).detach()
        if torch.compiler.is_compiling() or not values.sum().isfinite():  # a sum is the cheapest look
            problem = problem or f"{name} is NaN or infinite on a trained token."
            refuse_tokens(~values.isfinite(), self.batch.offsets, problem)
        return values

    def recorded(self) -> Tensor:
        """The sampler's log-probs, once it is sure that they can be compared with a full softmax's."""
        truncated = renormalised(self.batch.rows)
        if torch.compiler.is_compiling() or truncated.any():
            refuse_tokens(
                self.batch.per_token(truncated) & self.mask,
                self.batch.offsets,
                "the recorded log-probs were renormalised by top-k or top-p, so their ratio to a full softmax"
                " is not 1 even for the same weights. Record log-probs of the full softmax instead.",
            )
        return self.target(
            "tokens.log_probs",
            self.batch.tokens.log_probs,
            "a trained token has no recorded log-prob, or an infinite one. Use ones that score recomputed:"
            " for one step on fresh rollouts, policy_loss takes old_log_probs=scores.log_probs.",
        )

    def reference(self, given: Tensor | None, needed_by: str) -> Tensor:
        """The reference model's log-probs: those given, or else the batch's own."""
        if not self.has_reference(given):
            raise ValueError(
                f"{needed_by} needs a reference model's log-probs: pass score a reference, or keep them in"
                ' batch.tokens.extra["ref_log_probs"].'
            )
        return self.target(
            "ref_log_probs", self.batch.tokens.extra["ref_log_probs"] if given is None else given
        )

    def has_reference(self, given: Tensor | None) -> bool:
        return given is not None or self.batch.tokens.extra.get("ref_log_probs", None) is not None

    def means(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """The detached mean of each per-token tensor, which must be finite, over the mask."""
        weight = self.mask / self.count.clamp(min=1)
        return {name: (value.detach().to(weight.dtype) * weight).sum() for name, value in values.items()}
