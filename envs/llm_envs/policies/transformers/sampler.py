"""From logits to tokens, each sequence drawing on its own random stream."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from llm_data.kernels.arrays import Ints
from llm_data.kernels.devices import upload
from llm_envs.policies.protocol import Distribution
from llm_envs.policies.transformers.sequence import NextLogits, Sequence


def sample(step: NextLogits) -> tuple[list[int], list[float]]:
    """A token for each sequence, and its log-prob at the sequence's temperature.

    A sequence that records its kept sets gains one, and its log-prob is within that set. Any other's is of
    the whole vocabulary.
    """
    alike: dict[Distribution, list[int]] = {}
    for index, sequence in enumerate(step.sequences):
        alike.setdefault(sequence.distribution, []).append(index)
    tokens, log_probs = [0] * len(step.rows), [0.0] * len(step.rows)
    for distribution, members in alike.items():
        logits, rows = step.logits, np.array([step.rows[i] for i in members], np.int64)
        if len(alike) > 1:
            used, rows = np.unique(rows, return_inverse=True)
            logits = logits[upload(torch.from_numpy(used), logits.device)]
        sequences = [step.sequences[i] for i in members]
        for i, token, log_prob in zip(
            members, *_sample_alike(logits, rows, sequences, distribution), strict=True
        ):
            tokens[i], log_probs[i] = token, log_prob
    return tokens, log_probs


def _sample_alike(
    logits: torch.Tensor, own_rows: Ints, sequences: list[Sequence], distribution: Distribution
) -> tuple[list[int], list[float]]:
    logits, rows = logits.float(), upload(torch.from_numpy(own_rows), logits.device)
    if distribution.temperature not in (0, 1):
        logits = logits / distribution.temperature
    probs, streams, kept = logits.softmax(-1), [sequence.random for sequence in sequences], None
    if distribution.temperature == 0:
        tokens = logits.argmax(-1)[rows]
    elif distribution.top_k or distribution.top_p < 1:
        kept = _truncate(probs, distribution)
        tokens = _draw(torch.zeros_like(probs).scatter_(1, kept.ids, kept.weights), rows, streams)
    else:
        tokens = _draw(probs, rows, streams)
    # One copy, as each waits for the device. Float32 holds any id under 2^24.
    drawn, chosen = torch.stack([tokens.float(), probs[rows, tokens]]).tolist()
    if not all(prob > 0 for prob in chosen):
        raise FloatingPointError("The model's logits hold NaN or infinity. Have its weights diverged?")
    if kept is not None and any(sequence.support is not None for sequence in sequences):
        inside = probs.gather(1, kept.ids) * (kept.weights > 0)
        ids, shares = torch.stack([kept.ids.float(), inside]).numpy(force=True)
        for index, (sequence, row) in enumerate(zip(sequences, own_rows, strict=True)):
            if sequence.support is not None:
                sequence.support.append(ids[row, shares[row] > 0].astype(np.int32))
                chosen[index] /= float(shares[row].sum(dtype=np.float64))
    return list(map(int, drawn)), list(map(math.log, chosen))


class _Kept(NamedTuple):
    """[rows, n] The likeliest ids in order, and their weights, which are 0 from the first that is dropped."""

    ids: torch.Tensor
    weights: torch.Tensor


def _truncate(probs: torch.Tensor, distribution: Distribution) -> _Kept:
    """Keep the top k, and then the top p of those."""
    top_k, top_p = distribution.top_k, distribution.top_p
    if top_k:
        values, indices = probs.topk(min(top_k, probs.shape[1]))
        values = values / values.sum(-1, keepdim=True)
    else:
        # Tokens under this bound hold less than 1 - top_p together, so they need no sorting.
        candidates = (probs >= (1 - top_p) / probs.shape[1]).sum(-1).max()
        values, indices = probs.topk(max(1, int(candidates)))
    if top_p < 1:
        reached = (values.cumsum(-1) - values >= top_p).cummax(-1).values  # despite rounding, for good
        values = values.masked_fill(reached, 0)
    return _Kept(indices, values)


def _draw(weights: torch.Tensor, rows: torch.Tensor, streams: list[np.random.Generator]) -> torch.Tensor:
    """An exponential race among blocks of the vocabulary, then another inside the winning block.

    A race (the Gumbel-max trick) picks the same token despite rounding, which differs from batch to batch;
    inverting the CDF would not. Two rounds need only 2 * sqrt(vocabulary size) random numbers.
    """
    size = math.isqrt(weights.shape[1] - 1) + 1
    blocks = F.pad(weights, (0, size * size - weights.shape[1])).view(-1, size, size)
    times = np.empty((len(streams), 2, size))
    for stream, own in zip(streams, times, strict=True):
        stream.standard_exponential(out=own)
    speeds = upload(torch.from_numpy((1 / np.maximum(times, 1e-30)).astype(np.float32)), weights.device)
    among_blocks, within = speeds.unbind(1)
    block = (blocks.sum(-1).index_select(0, rows) * among_blocks).argmax(-1)
    return (blocks[rows, block] * within).argmax(-1).add_(block, alpha=size)
