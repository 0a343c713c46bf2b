"""What every loss returns, and how a batch's metrics follow from its micro-batches'."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from llm_data.arguments import list_of


@dataclass(frozen=True)
class Loss:
    """What every objective returns."""

    loss: Tensor
    """This micro-batch's share of the whole batch's loss. Call ``backward`` on it, with no scaling."""
    metrics: dict[str, Tensor]
    """Detached scalars, each a mean over this micro-batch. They stay on the device."""
    count: Tensor
    """How many tokens, or pairs, those means are over."""


def mean_metrics(losses: Iterable[Loss]) -> dict[str, float]:
    """The loss and metrics of a batch on this rank, from the ``losses`` of its micro-batches.

    Losses of several kinds may be mixed. "loss" is their sum, and a metric's mean is over those that have it.
    """
    parts = [part for part in list_of("losses", losses, Loss) if part.count > 0]
    sums: defaultdict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    for part in parts:
        values, count = {name: value.item() for name, value in part.metrics.items()}, int(part.count)
        if "ess" in values:  # not a mean itself, but the mean squared ratio behind it is
            values["ess"] = values["ratio"] ** 2 / values["ess"]
        for name, value in values.items():
            sums[name] += value * count
            counts[name] += count
    means = {name: total / counts[name] for name, total in sums.items()}
    if "ess" in means:
        means["ess"] = means["ratio"] ** 2 / means["ess"]
    return {"loss": sum((part.loss.item() for part in parts), 0.0)} | means
