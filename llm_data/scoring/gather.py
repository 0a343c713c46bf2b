"""Scores from logits that the caller already has."""

from torch import Tensor, nn

from llm_data.arguments import require_type
from llm_data.kernels.devices import upload
from llm_data.record.padded import Side, require_side
from llm_data.record.trajectories import Trajectories, require_batch
from llm_data.scoring.head import Choices, chunked_head
from llm_data.scoring.scores import Scores
from llm_data.scoring.targets import Targets, targets_of


def gather_scores(
    logits: Tensor, batch: Trajectories, *, side: Side = "right", entropy: bool = False
) -> Scores:
    """What ``score`` would give, from a model's full logits or log-probs. The result is differentiable.

    Args:
        logits: As the model returns them, unshifted and at temperature 1: [T, V] or [1, T, V] for packed
            rows, or [B, L, V] for padded ones.
        batch: The rows that the model was run on.
        side: Where padded rows have their padding.
        entropy: Also give ``entropy``.
    """
    require_type("logits", logits, Tensor, "a tensor, such as the model's output.logits")
    require_side(side)
    if logits.ndim < 2:
        raise ValueError(f"logits need a last dimension for the vocabulary; got {list(logits.shape)}")
    vocab_size = logits.shape[-1]
    targets = targets_of(require_batch(batch), vocab_size)
    sources = upload(_slots(logits, targets, side) - 1, logits.device)
    choices = Choices(targets.ids[targets.index], targets.temperature, entropy, targets.support)
    result = chunked_head(nn.Identity(), logits.flatten(0, -2).index_select(0, sources), choices, vocab_size)
    log_probs, entropies = map(targets.spread, result.to(batch.tokens.ids.device).unbind(1))
    return Scores(log_probs, entropy=entropies if entropy else None)


def _slots(logits: Tensor, targets: Targets, side: Side) -> Tensor:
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
