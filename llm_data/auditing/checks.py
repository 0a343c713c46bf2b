"""``audit``: which checks run, on what, and in what order."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from llm_data.arguments import require_tokenizer
from llm_data.auditing import health, masks, recorded
from llm_data.auditing.arrays import AuditArrays
from llm_data.auditing.causes import Compared, split_gap
from llm_data.auditing.gaps import Replay, model_log_probs
from llm_data.auditing.images import check_images
from llm_data.auditing.markers import read_markers
from llm_data.auditing.mismatch import explain_gaps
from llm_data.auditing.report import AuditReport
from llm_data.chat.processor import is_processor, processor_for, tokenizer_of
from llm_data.kernels.arrays import Array
from llm_data.models.swapping import evaluating
from llm_data.record.trajectories import Trajectories


def audit(
    batch: Trajectories,
    model: Any = None,
    tokenizer: Any = None,
    *,
    version: int | None = None,
    max_lag: int | None = None,
    noise: float | None = None,
    processor: Any = None,
    older_models: Mapping[int, Any] | None = None,
) -> AuditReport:
    """Look for silent faults in rollouts, and say what each is, where, and what usually puts it right.

    A model scores every row, with the kept sets and experts that the row recorded. A row with images needs
    the processor, and is left out if its images have a finding. If any log-prob is more than 1e-3 off, the
    first 64 reply tokens of up to 48 rows are run again for their logits. A temperature, top-k or top-p is
    fitted to those, and is reported only if it brings them within noise and a chance fit is unlikely.

    Args:
        batch: the rollouts. Ids, a mask and log-probs are enough.
        model: the transformers model that is said to have sampled them. It is left as it was found.
        tokenizer: its tokenizer, or its processor.
        version: the policy version of the model, and the one that lag is measured from. It defaults to the
            newest in the batch. Tokens of other versions are not expected to match the model.
        max_lag: the most that a token may lag. Without it, stale tokens draw only a remark.
        noise: the usual mean gap between your sampler's log-probs and the model's. By default it is the
            rounding of bfloat16, estimated from each token's logits, temperature and uncertainty.
        processor: a vision model's processor, which also gives the tokenizer.
        older_models: the models of other versions, by version. The split of the gap then replays stale
            weights, where it would otherwise estimate their share.
    """
    if not isinstance(batch, Trajectories):
        raise TypeError(
            f"audit takes Trajectories, not a {type(batch).__name__}. Make them with Trajectories.from_lists,"
            " or read a buffer with buffer[:]."
        )
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, not a torch module. A tokenizer is tokenizer=.")
    processor = tokenizer if processor is None and is_processor(tokenizer) else processor
    images = None if processor is None else processor_for(processor)
    if (tokenizer := processor if tokenizer is None else tokenizer) is not None:
        require_tokenizer(tokenizer_of(tokenizer))
    if not all(isinstance(older, torch.nn.Module) for older in (older_models or {}).values()):
        raise TypeError("older_models maps each version to a torch module")
    if (noise is not None and not noise > 0) or (max_lag is not None and max_lag < 0):
        raise ValueError(f"noise must be positive and max_lag at least 0; got {noise} and {max_lag}")
    arrays = AuditArrays(batch, processor)
    versions = arrays.batch.tokens.version.numpy()
    version = int(versions.max(initial=-1)) if version is None else version
    recorded.check_values(arrays)
    unsampled, cut_short = _check_tokens(arrays, tokenizer)
    runnable = check_images(arrays, images)
    zeros, gap, split = recorded.suspect_zeros(arrays), None, None
    if model is None:
        arrays.skipped.append(
            "Shift, temperature, top-k, top-p, weights and re-tokenising: no model was given."
        )
        recorded.report_zeros(arrays, zeros & ~unsampled)
    else:
        with evaluating(model):
            expected = model_log_probs(
                arrays, model, np.flatnonzero(runnable), Replay(arrays.log_prob_temperature)
            )
            usable = _usable(arrays) & runnable[arrays.row] & ~unsampled
            comparable = _comparable(arrays, usable, (versions == version) | (versions < 0))
            differing = explain_gaps(arrays, model, expected, comparable & (arrays.log_probs != 0), noise)
            zeros = _zeros_by_model(arrays, zeros, np.where(comparable, expected, np.nan), differing)
            recorded.report_zeros(arrays, zeros & ~unsampled)
            split = split_gap(
                arrays, model, Compared(expected, usable, comparable, version), older_models or {}
            )
        gap = torch.from_numpy(expected - arrays.log_probs)
    health.check_duplicates(arrays)
    health.check_rewards(arrays, cut_short)
    health.check_versions(arrays, version, max_lag)
    return AuditReport(
        findings=arrays.findings,
        remarks=arrays.remarks,
        skipped=arrays.skipped,
        row_count=len(batch),
        gap=gap,
        split=split,
    )


def _check_tokens(arrays: AuditArrays, tokenizer: Any) -> tuple[Array, Array]:
    """Check the mask. Returns [T] the trained tokens that were not sampled, and [B] rows that look cut."""
    if tokenizer is None:
        arrays.skipped.append("Padding, stop tokens, BOS and the template's headers: no tokenizer was given.")
        prompt = masks.check_prompts(arrays, None, np.zeros_like(arrays.mask))
        return prompt, np.zeros(len(arrays.batch), bool)
    markers = read_markers(tokenizer)
    padding = masks.check_padding(arrays, markers)
    prompt = masks.check_prompts(arrays, markers, padding)
    masks.check_stops(arrays, markers)
    masks.check_bos(arrays, markers)
    return padding | prompt, masks.looks_truncated(arrays, markers)


def _usable(arrays: AuditArrays) -> Array:
    """[T]: the tokens that have a log-prob which is not already known to be wrong."""
    values = arrays.log_probs
    # Skip a whole row that has a positive value, because its other values may be logits too.
    sound = arrays.per_row(arrays.mask & (values > recorded.ROUNDING)) == 0
    usable: Array = arrays.mask & ~arrays.opens_row & (values >= recorded.IMPOSSIBLE) & sound[arrays.row]
    return usable


def _comparable(arrays: AuditArrays, usable: Array, current: Array) -> Array:
    """[T]: the ``usable`` tokens whose log-probs should be the model's."""
    full = ~arrays.renormalised[arrays.row] | arrays.has_support
    for flags, reason in ((current, "come from another policy version"), (full, "were renormalised")):
        if left := int((usable & ~flags).sum()):
            arrays.skipped.append(
                f"Against the model: {left:,} of {usable.sum():,} log-probs, which {reason}."
            )
    comparable: Array = usable & current & full
    return comparable


def _zeros_by_model(arrays: AuditArrays, suspect: Array, expected: Array, differing: Array) -> Array:
    """Let the model overrule the guess about filled-in zeros, in rows where it is otherwise right."""
    trusted = ~differing[arrays.row] & ~np.isnan(expected)
    strict = suspect & (not recorded.is_quantised(arrays))
    refuted = (arrays.log_probs == 0) & (expected < np.where(strict, -0.01, -0.25))
    wrong = np.where(trusted, refuted, suspect)
    # These faults cause zeros, so do not report those zeros a second time.
    causes = ("shifted_log_probs", "top_p_log_probs", "retokenized_text")
    wrong &= ~np.isin(
        arrays.row, [row for found in arrays.findings if found.fault in causes for row in found.rows]
    )
    # Report a whole run of zeros if any is wrong, even where the model is sure of some of its tokens.
    starts, stops = arrays.runs(suspect | wrong)
    before = np.concatenate([[0], wrong.cumsum()])
    kept = before[stops] > before[starts]
    return arrays.cover(starts[kept], stops[kept])
