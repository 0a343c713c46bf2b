"""Which temperature, top-k or top-p turns a model's logits into the recorded log-probs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_EXACT, _BINS = 256, 128
_TOP_PS = torch.arange(20, 100) / 100
_TEMPERATURES = torch.logspace(-1.3, 0.6, 20)


class Logits(NamedTuple):
    """A summary of next-token logits: the largest 256 as they are, and the rest as a histogram.

    That gives a softmax at any temperature to about 1e-3, in a hundredth of the memory.
    """

    levels: Tensor  # [n, 384], falling, less the largest logit
    counts: Tensor  # [n, 384], how many ids lie at each level
    chosen: Tensor  # [n], the level of the token that was sampled
    size: Tensor  # [n], the magnitude of the largest logit, which sets the rounding error

    def take(self, index: Tensor) -> "Logits":
        return Logits(*(part[index] for part in self))


class Setting(NamedTuple):
    temperature: float
    top_k: int = 0
    top_p: float = 1.0


def summarised(logits: Tensor, ids: Tensor) -> Logits:
    """A summary of [n, V] ``logits``, with the ``ids`` that were sampled from them."""
    top, top_ids = logits.topk(min(_EXACT, logits.shape[1]))
    best = top[:, :1]
    levels = (logits - best).clamp(min=-1e4)
    floor = (top[:, -1:] - best).clamp(min=-1e4)
    depth = (floor - levels.min(1, keepdim=True).values).clamp(1e-6, 32)
    bins = ((floor - levels) / depth * _BINS).long().clamp(0, _BINS - 1).scatter(1, top_ids, _BINS)
    empty = levels.new_zeros(len(ids), _BINS + 1)
    counts = empty.scatter_add(1, bins, torch.ones_like(levels))[:, :_BINS]
    means = empty.scatter_add(1, bins, levels)[:, :_BINS] / counts.clamp(min=1)
    return Logits(
        torch.cat([(top - best).clamp(min=-1e4), means], 1),
        torch.cat([torch.ones_like(top), counts], 1),
        levels.gather(1, ids[:, None])[:, 0],
        best[:, 0].abs(),
    )


def _masses(logits: Logits, temperature: float) -> Tensor:
    """[n, 384]: the softmax's denominator, summed up to each level."""
    return ((logits.levels / temperature).clamp(min=-60).exp() * logits.counts).cumsum(1)


def _nuclei(masses: Tensor, top_ps: Tensor) -> Tensor:
    """[n, len(top_ps)]: the mass that each top-p keeps. In the histogram, that is taken to be exactly p."""
    wanted = masses[:, -1:] * top_ps
    reached = torch.searchsorted(masses, wanted).clamp(max=masses.shape[1] - 1)
    return torch.where(reached < masses.shape[1] - _BINS, masses.gather(1, reached), wanted)


def _log_probs(logits: Logits, temperature: float, kept: Tensor) -> Tensor:
    # Rounding can put a sampled token just outside the cut, so being outside is not held against a setting.
    return (logits.chosen[:, None] / temperature - kept.log()).clamp(max=0)


def predict(logits: Logits, setting: Setting) -> Tensor:
    """[n]: the log-probs that a sampler with this setting would record."""
    masses = _masses(logits, setting.temperature)
    if setting.top_k:  # it comes before top-p
        within = (logits.counts.cumsum(1) <= setting.top_k).sum(1, keepdim=True)
        masses = torch.minimum(masses, masses.gather(1, within - 1))
    kept = _nuclei(masses, torch.tensor([setting.top_p])) if setting.top_p < 1 else masses[:, -1:]
    return _log_probs(logits, setting.temperature, kept)[:, 0]


def fit(logits: Logits, recorded: Tensor, temperature: float) -> Setting:
    """The simplest setting that comes about as close to ``recorded`` as any, given the stated temperature."""

    def closest(at: float, kept: Tensor) -> tuple[float, int]:
        error, index = (_log_probs(logits, at, kept) - recorded[:, None]).abs().mean(0).min(0)
        return float(error), int(index)

    def whole(at: float) -> tuple[float, Setting]:
        return closest(at, _masses(logits, at)[:, -1:])[0], Setting(at)

    def top_k(at: float) -> tuple[float, Setting]:
        error, index = closest(at, _masses(logits, at)[:, :-_BINS])
        return error, Setting(at, top_k=index + 1)

    def top_p(at: float) -> tuple[float, Setting]:
        error, index = closest(at, _nuclei(_masses(logits, at), _TOP_PS))
        return error, Setting(at, top_p=round(float(_TOP_PS[index]), 2))

    one_change = min(_search(whole), top_k(temperature), top_p(temperature))
    two_changes = min(_search(top_k), _search(top_p))
    # Two parameters overfit a few tokens, so demand a larger gain from them on a small sample.
    share = min(max(1 - 16 / len(recorded), 0.05), 0.85)
    return two_changes[1] if two_changes[0] < share * one_change[0] - 1e-3 else one_change[1]


def _search(measure: Callable[[float], tuple[float, Setting]]) -> tuple[float, Setting]:
    """The temperature with the least error: a coarse grid, then ever finer steps about the best."""
    best = min(measure(temperature) for temperature in _TEMPERATURES.tolist())
    for halving in range(1, 9):
        step, middle = 1.26 ** (0.5**halving), best[1].temperature
        best = min(best, measure(middle / step), measure(middle * step))
    return best
