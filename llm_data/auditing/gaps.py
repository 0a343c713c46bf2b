"""The gap between recorded log-probs and a model's, and how much of it rounding accounts for."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch

from llm_data.auditing.arrays import AuditArrays
from llm_data.auditing.fitting import Logits, summarised
from llm_data.chat.processor import processor_for
from llm_data.kernels.arrays import Array
from llm_data.models.padded_images import first_stray, forward_inputs
from llm_data.models.parts import ModelParts
from llm_data.record.trajectories import Trajectories
from llm_data.scoring.routes import BatchRoutes
from llm_data.scoring.scores import score

EXACT = 1e-3  # float32 implementations agree to this
_TOKENS_AT_ONCE = 4096
_PROBED_ROWS, _PROBED_SPAN = 48, 64


@dataclass(frozen=True)
class Gaps:
    """Compared tokens: their recorded log-probs, the model's, and the error that rounding would give each.

    Rounding moves logits in proportion to their size. A log-prob's error is that over the temperature,
    times its token's uncertainty. ``noise`` is the mean error for a very uncertain token at temperature 1,
    and ``floor`` is the least that any token is allowed.
    """

    places: Array  # flat, rising
    rows: Array
    recorded: Array
    expected: Array
    temperature: Array
    noise: float = 0.0
    floor: float = 0.0

    def take(self, index: Array) -> "Gaps":
        parts = (self.places, self.rows, self.recorded, self.expected, self.temperature)
        places, rows, recorded, expected, temperature = (part[index] for part in parts)
        return Gaps(places, rows, recorded, expected, temperature, self.noise, self.floor)

    @property
    def errors(self) -> Array:
        errors: Array = np.abs(self.recorded - self.expected)
        return errors

    @property
    def uncertainty(self) -> Array:
        """How uncertain each token is, from near 0 to 1."""
        uncertainty: Array = 1.02 - np.exp(np.minimum(self.recorded, self.expected))
        return uncertainty

    @property
    def rounding(self) -> Array:
        rounding: Array = np.maximum(self.noise * self.uncertainty / self.temperature, self.floor)
        return rounding

    def beyond_noise(self) -> bool:
        """Whether the tokens, taken together, are further off than rounding leaves them."""
        return bool(self.errors.sum() > _allowed(self.rounding.sum(), np.square(self.rounding).sum()))

    def rows_beyond_noise(self) -> Array:
        """The rows whose own total error is beyond noise, or that hold one token far beyond it."""
        rounding, errors = self.rounding, self.errors
        allowed = _allowed(np.bincount(self.rows, rounding), np.bincount(self.rows, rounding**2))
        outliers = errors > 30 * np.maximum(self.noise / self.temperature, self.floor)
        return np.union1d(np.flatnonzero(np.bincount(self.rows, errors) > allowed * 1.5), self.rows[outliers])


def _allowed(total: Any, squares: Any) -> Any:
    """1.5 times the expected error, plus four standard deviations."""
    return 1.5 * total + 4 * np.sqrt(squares)


def with_noise(gaps: Gaps, logits: Logits, mean_gap: float | None) -> Gaps:
    """``gaps`` with a noise level that accounts for ``mean_gap``, or else with a bfloat16 engine's."""
    if mean_gap is not None:
        return replace(gaps, noise=mean_gap / float((gaps.uncertainty / gaps.temperature).mean()))
    # bfloat16 keeps 8 bits of each logit, and rounds in every layer too. The floor is about the usual gap
    # between two engines, so that no model is held to less.
    return replace(gaps, noise=0.02 + 0.6 * float(logits.size.mean()) / 256, floor=0.035)


class Replay(NamedTuple):
    """The temperature to score at, and whether to use the recorded kept sets and routes."""

    temperature: Array  # [B]
    support: bool = True
    routes: bool = True


def model_log_probs(arrays: AuditArrays, model: Any, rows: Array, replay: Replay) -> Array:
    """[T]: the model's log-prob of each trained token of these ``rows``; NaN elsewhere."""
    vocab_size = model.get_input_embeddings().weight.shape[0]
    if (unknown := arrays.ids >= vocab_size).any():
        raise ValueError(
            f"Row {arrays.row[unknown.argmax()]} holds id {arrays.ids[unknown.argmax()]}, but the model knows"
            f" {vocab_size:,} tokens. These rollouts come from another model or tokenizer."
        )
    mask = arrays.mask & ~arrays.opens_row
    columns = arrays.batch.with_mask(torch.from_numpy(mask)).columns()
    batch = Trajectories.from_columns(
        {k: v for k, v in columns.items() if replay.support or not k.startswith("support.")}
    )
    # score refuses rows that say they are renormalised, and do not say over which ids.
    batch.rows.log_prob_top_k = torch.zeros_like(batch.rows.top_k)
    batch.rows.log_prob_top_p = torch.ones_like(batch.rows.top_p)
    batch.rows.log_prob_temperature = torch.from_numpy(replay.temperature)
    values, ends = np.full(len(mask), np.nan, dtype=np.float32), np.diff(arrays.offsets)[rows].cumsum()
    start = 0
    while start < len(rows):
        room = (ends[start - 1] if start else 0) + _TOKENS_AT_ONCE
        part = rows[start : max(int(np.searchsorted(ends, room, side="right")), start + 1)]
        scores = score(model, batch[torch.from_numpy(part)], processor=arrays.processor, routes=replay.routes)
        places = np.concatenate([np.arange(*arrays.offsets[row : row + 2]) for row in part])
        values[places], start = scores.log_probs.float().cpu().numpy(), start + len(part)
    return np.where(mask, values, np.nan)


def logits_at(arrays: AuditArrays, model: Any, row: int, places: Array) -> Logits | None:
    """The logits behind the tokens at rising flat ``places`` of one row, from the model's own forward.

    It takes the recorded experts, and a token with a kept set has only those logits. None if the row holds a
    sampled image placeholder before them, which that forward would raise on.
    """
    parts, base = ModelParts(model), arrays.offsets[row]
    own, columns = torch.from_numpy(places - base), arrays.batch[row].columns()
    ids, last = columns["tokens.ids"], int(own[-1])
    inputs = {"input_ids": ids[None, :last].to(parts.device)}
    if images := [image for image in (arrays.images[row] if arrays.images else ()) if image.stop <= last]:
        processor = processor_for(arrays.processor)
        if first_stray(processor, images, ids[:last]) is not None:
            return None
        inputs |= forward_inputs(processor, images, inputs["input_ids"])
    routes, kept = BatchRoutes.of(parts, columns), last - int(own[0]) + 1
    with nullcontext() if routes is None else routes.routing(parts, torch.arange(last)).applied():
        output = model(**inputs, use_cache=False, logits_to_keep=kept)
    logits = output.logits[0, -kept:].cpu()[own - own[0]].float()
    for at in np.flatnonzero(arrays.has_support[places]).tolist():
        support = columns["support.ids"][slice(*columns["support.offsets"][own[at] : own[at] + 2])].long()
        logits[at] = torch.full_like(logits[at], -inf).index_copy(0, support, logits[at, support])
    return summarised(logits, ids[own])


def probe_rows(arrays: AuditArrays, model: Any, gaps: Gaps) -> tuple[Array, Logits] | None:
    """The logits behind a sample of the tokens, and which those are.

    It takes the start of the reply in the worst rows, and in rows spread over the rest.
    """
    rows, firsts, counts = np.unique(gaps.rows, return_index=True, return_counts=True)
    by_error = np.argsort(-np.add.reduceat(gaps.errors, firsts) / counts)
    worst, rest = by_error[: _PROBED_ROWS // 2], by_error[_PROBED_ROWS // 2 :]
    chosen = np.sort(np.concatenate([worst, rest[:: max(-(-len(rest) // (_PROBED_ROWS // 2)), 1)]]))
    taken, parts = [], []
    for row, first, count in zip(rows[chosen], firsts[chosen], counts[chosen], strict=True):
        places = gaps.places[first : first + count]
        places = places[places < places[0] + _PROBED_SPAN]
        if (logits := logits_at(arrays, model, int(row), places)) is not None:
            parts.append(logits)
            taken.append(first + np.arange(len(places)))
    if not parts:
        return None
    return np.concatenate(taken), Logits(*map(torch.cat, zip(*parts, strict=True)))
