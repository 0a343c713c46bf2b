"""Scores from logits that the caller already has."""

from typing import Literal

from torch import Tensor, nn

from llm_data.record.trajectories import Trajectories
from llm_data.scoring.head import Choices, chunked_head
from llm_data.scoring.scores import Scores
from llm_data.scoring.targets import Targets, targets_of


def gather_scores(
    logits: Tensor, batch: Trajectories, *, side: Literal["left", "right"] = "right", entropy: bool = False
) -> Scores:
    """What ``score`` would give, from a model's full logits or log-probs. The result is differentiable.

    Args:
        logits: As the model returns them, unshifted and at temperature 1: [T, V] or [1, T, V] for packed
            rows, or [B, L, V] for padded ones.
        batch: The rows that the model was run on.
        side: Where padded rows have their padding.
        entropy: Also give ``entropy``.
    """
    if side not in ("left", "right"):
        raise ValueError(f"side is 'left' or 'right', not {side!r}")
    words = logits.shape[-1]
    targets = targets_of(batch, words)
    sources = (_slots(logits, targets, side) - 1).to(logits.device)
    choices = Choices(targets.ids[targets.index], targets.temperature, entropy)
    result = chunked_head(nn.Identity(), logits.flatten(0, -2).index_select(0, sources), choices, words)
    log_probs, entropies = result.to(batch.tokens.ids.device).unbind(1)
    return Scores(targets.spread(log_probs), targets.spread(entropies) if entropy else None)


def _slots(logits: Tensor, targets: Targets, side: str) -> Tensor:
    """Where each masked token is in the flattened logits."""
    lengths, total = targets.offsets.diff(), len(targets.ids)
    if logits.shape[:-1] in ((total,), (1, total)):
        return targets.index
    if logits.ndim != 3 or len(logits) != len(lengths) or (lengths > logits.shape[1]).any():
        raise ValueError(
            f"logits of shape {list(logits.shape)} fit neither the batch's {total} tokens packed, "
            f"nor its {len(lengths)} rows padded"
        )
    width = logits.shape[1]
    padding = (width - lengths)[targets.row] if side == "left" else 0
    return targets.row * width + padding + targets.position
