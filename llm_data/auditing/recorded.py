"""Faults in the recorded log-probs that show without a model."""

from itertools import compress

import numpy as np

from llm_data.auditing.arrays import AuditArrays
from llm_data.kernels.arrays import Array
from llm_data.record.fields import Role

# How far above 0 arithmetic can leave a log-prob. Constructors refuse values above 1e-3, but an assignment to
# ``tokens.log_probs`` or a format 1 file can hold them.
ROUNDING = 1e-4
IMPOSSIBLE = -1000.0  # no sampler draws a token this unlikely
NEARLY_SURE = -1e-5


def check_values(arrays: AuditArrays) -> None:
    """Values that no log-prob can have, and absent ones."""
    values, mask = arrays.log_probs, arrays.mask
    if (positive := mask & (values > ROUNDING)).any():
        evidence = f"{positive.sum():,} log-probs are above 0, up to {values[positive].max():.4g}."
        arrays.findings.append(arrays.on_tokens("positive_log_probs", positive, evidence))
    if (impossible := mask & (values < IMPOSSIBLE)).any():
        evidence = (
            f"{impossible.sum():,} sampled tokens have log-probs down to {values[impossible].min():.5g}."
        )
        arrays.findings.append(arrays.on_tokens("impossible_log_probs", impossible, evidence))
    if (missing := mask & np.isnan(values)).any():
        expected = _needs_no_log_probs(arrays, missing)[arrays.row]
        for notes, flags in ((arrays.findings, missing & ~expected), (arrays.remarks, missing & expected)):
            if flags.any():
                evidence = f"{flags.sum():,} of {mask.sum():,} trained tokens have no log-prob."
                notes.append(arrays.on_tokens("missing_log_probs", flags, evidence))
    if not arrays.renormalised.any():
        return
    if (cut := arrays.renormalised & (arrays.per_row(mask & ~arrays.has_support) > 0)).any():
        evidence = "These rows' log-probs were renormalised by top-k or top-p, and they have no kept sets."
        arrays.remarks.append(arrays.on_rows("renormalized_rows", cut, evidence))


def _needs_no_log_probs(arrays: AuditArrays, missing: Array) -> Array:
    """[B]: the rows with no log-prob at all that were made from text, or by ``without_log_probs``."""
    batch = arrays.batch
    prompts = np.isin(batch.turns.role.numpy(), [int(Role.SYSTEM), int(Role.USER)])
    turn_rows = np.repeat(np.arange(len(batch)), np.diff(batch.turn_offsets.numpy()))
    is_chat = np.bincount(turn_rows, prompts, len(batch)) > 0
    # Format 1 does not mark dropped log-probs. A token with a version once had one: collectors record both.
    collected = arrays.per_row(batch.tokens.version.numpy() >= 0) > 0
    expected = is_chat & (np.isnan(arrays.column("temperature")) | collected)
    if (dropped := batch.columns().get("rows.log_probs_dropped")) is not None:
        expected |= dropped.numpy()
    none: Array = arrays.per_row(arrays.mask & ~missing) == 0
    return expected & none


def is_quantised(arrays: AuditArrays) -> bool:
    """Whether the log-probs come in steps, as bfloat16 logits less their logsumexp do. Many round to 0."""
    values = arrays.log_probs[(arrays.log_probs < 0) & (arrays.log_probs > IMPOSSIBLE)]
    return len(values) > 0 and not (values * 32 % 1).any()


def suspect_zeros(arrays: AuditArrays) -> Array:
    """[T]: the log-probs of exactly 0 that look filled in.

    A confident model's log-probs do round to 0, and top-p can leave a single token. Such zeros are scattered,
    and come with values just below 0. Filled ones come in long runs or a fixed place, with no such values.
    """
    judged = arrays.mask & ~arrays.renormalised[arrays.row] & ~arrays.has_support
    zero: Array = judged & (arrays.log_probs == 0)
    if not zero.any():
        return zero
    first = judged & ~arrays.previous(arrays.mask, False)
    starts, stops = arrays.runs(zero)
    lengths = stops - starts
    whole = first[starts] & ~arrays.following(arrays.mask, False)[stops - 1]
    long = (lengths >= 4) | (whole & (lengths >= 2))
    filled = arrays.cover(starts[long], stops[long])
    nearly = judged & (arrays.log_probs < 0) & (arrays.log_probs > NEARLY_SURE)
    near_zeros = (zero & ~filled & ~first).sum() + nearly.sum()
    if filled.sum() <= 4 * near_zeros:
        # This model gives real zeros. Suspect only a long reply of all zeros, and only if real ones are rare.
        long = whole & (lengths >= 8) & (near_zeros < 0.01 * judged.sum())
        filled = arrays.cover(starts[long], stops[long])
    if _first_tokens_filled(arrays, first & ~filled, judged & ~first & ~filled):
        filled |= first & zero
    if not is_quantised(arrays):
        refuted = _refuted_openings(arrays, first)[starts]
        filled |= arrays.cover(starts[refuted], stops[refuted])
    return filled


def _refuted_openings(arrays: AuditArrays, first: Array) -> Array:
    """[T]: the zeros that open a reply, where a groupmate was uncertain after the same context."""
    places = np.flatnonzero(first & ((arrays.log_probs == 0) | (arrays.log_probs < -0.25)))
    zero, rows = arrays.log_probs[places] == 0, arrays.row[places]
    same = (
        arrays.group[rows],
        arrays.batch.tokens.version.numpy()[places],
        arrays.log_prob_temperature[rows],
    )
    keys = list(zip(map(hash, arrays.contexts(places)), *(part.tolist() for part in same), strict=True))
    uncertain = set(compress(keys, ~zero))
    refuted = np.zeros_like(first)
    refuted[places] = zero & np.array([key in uncertain for key in keys], dtype=bool)
    return refuted


def _first_tokens_filled(arrays: AuditArrays, first: Array, rest: Array) -> bool:
    """Whether replies open with a 0 because of their place, and not because the opening is certain."""
    zero = arrays.log_probs == 0
    places = np.flatnonzero(first & zero)
    if not len(places):
        return False
    versions = arrays.batch.tokens.version.numpy()[places].tolist()
    contexts = list(zip(map(hash, arrays.contexts(places)), versions, strict=True))
    distinct, openings = len(set(contexts)), arrays.ids[places].tolist()
    # After one context, under one policy, two different tokens cannot both be certain.
    conflicts = len(set(zip(contexts, openings, strict=True))) - distinct
    elsewhere = (rest & zero).sum()
    if conflicts and (versions[0] >= 0 or elsewhere <= 0.01 * rest.sum()):
        return True
    if len(places) < 0.9 * first.sum() or len(places) * rest.sum() < 4:
        return False
    if len(set(openings)) == 1:  # a tag that the model always opens with can be certain
        return not (rest & (arrays.log_probs > NEARLY_SURE)).any()
    return bool((elsewhere / rest.sum()) ** distinct < 1e-4)


def report_zeros(arrays: AuditArrays, filled: Array) -> None:
    """A lone 0 at the start of a reply is reported separately, since it has a cause of its own."""
    first = filled & ~arrays.previous(arrays.mask, False) & ~arrays.following(filled, False)
    if first.any():
        evidence = (
            f"The first log-prob is exactly 0 in {first.sum():,} of {len(arrays.reply_starts):,} replies, as"
            " if their first token were certain."
        )
        arrays.findings.append(arrays.on_tokens("first_log_prob_zero", first, evidence))
    if (rest := filled & ~first).any():
        evidence = f"{rest.sum():,} trained tokens have a log-prob of exactly 0, as if they were certain."
        arrays.findings.append(arrays.on_tokens("zero_filled_log_probs", rest, evidence))
