"""Why recorded log-probs differ from a model's.

Each explanation is tried in turn, and takes the rows that it accounts for: a shift, then a temperature,
top-k or top-p. Rows that are still beyond rounding either agree up to some token, as text that was
tokenized again does, or differ throughout, as under other weights.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from llm_data.auditing.arrays import AuditArrays
from llm_data.auditing.fitting import Logits, Setting, fit, predict
from llm_data.auditing.gaps import EXACT, Gaps, probe_rows, with_noise
from llm_data.kernels.arrays import Array

_FITTED_TOKENS = 640


def explain_gaps(
    arrays: AuditArrays, model: Any, expected: Array, judged: Array, noise: float | None
) -> Array:
    """Report why the ``judged`` [T] tokens differ from ``expected``, and return [B] the rows that do."""
    places = np.flatnonzero(judged)
    rows = arrays.row[places]
    temperature = arrays.log_prob_temperature[rows]
    gaps = Gaps(places, rows, arrays.log_probs[places], expected[places], temperature)
    before = len(arrays.findings)
    if gaps.errors.max(initial=0) > EXACT and (seen := probe_rows(arrays, model, gaps)):
        probed, logits = seen
        gaps = with_noise(gaps, logits, noise)
        sample = gaps.take(probed)
        for step in (1, -1):
            gaps = _without_shifted(arrays, gaps, expected, step)
        kept = np.isin(sample.rows, gaps.rows)
        gaps = _without_resampled(arrays, gaps, sample.take(kept), logits.take(torch.from_numpy(kept)))
        _report_unexplained(arrays, gaps)
    named = [row for finding in arrays.findings[before:] for row in finding.rows]
    return np.isin(np.arange(len(arrays.batch)), named)


def _report(arrays: AuditArrays, fault: str, gaps: Gaps, evidence: str, **details: float) -> None:
    flags = np.zeros_like(arrays.mask)
    flags[gaps.places] = True
    gap = float(gaps.errors.mean())
    evidence = f"These log-probs are {gap:.2g} from the model's, on average. {evidence}"
    arrays.findings.append(arrays.on_tokens(fault, flags, evidence, gap=gap, **details))


def _without_shifted(arrays: AuditArrays, gaps: Gaps, expected: Array, step: int) -> Gaps:
    """Report and drop the rows in which entry i holds the log-prob of token ``i + step``."""
    neighbour = (arrays.following if step == 1 else arrays.previous)(expected, np.nan)[gaps.places]
    paired = ~np.isnan(neighbour)
    rows, size = gaps.rows[paired], len(arrays.batch)
    count, here = np.bincount(rows, minlength=size), np.bincount(rows, gaps.errors[paired], size)
    there = np.bincount(rows, np.abs(gaps.recorded - neighbour)[paired], size)
    off = np.isin(np.arange(size), gaps.rows_beyond_noise())
    shifted = off & (((count >= 4) & (there < 0.25 * here)) | ((count >= 2) & (there < 1e-3 * here)))
    # A short row has too few tokens to judge alone. Count it if the batch as a whole is shifted.
    if count[off].sum() >= 6 and there[off].sum() < 0.35 * here[off].sum():
        shifted |= (off & (there <= here)) | (there < 0.5 * here)
    if shifted.any():
        left = there[shifted].sum() / count[shifted].sum()
        evidence = (
            f"They are shifted by one: each is {left:.2g} from the model's log-prob of the"
            f" {'next' if step == 1 else 'previous'} token."
        )
        _report(arrays, "shifted_log_probs", gaps.take(shifted[gaps.rows]), evidence, shift=step)
    return gaps.take(~shifted[gaps.rows])


def _without_resampled(arrays: AuditArrays, gaps: Gaps, sample: Gaps, logits: Logits) -> Gaps:
    """Report and drop the rows that another temperature, top-k or top-p accounts for."""
    while (setting := _best_setting(sample, logits)) is not None:
        refitted = _rescored(setting, sample, logits)
        closer = np.bincount(sample.rows, sample.errors - refitted.errors) > EXACT
        rows = np.setdiff1d(np.flatnonzero(closer), refitted.rows_beyond_noise())
        if not len(rows):
            break
        taken = np.isin(sample.rows, rows)
        if len(rows) >= 0.8 * len(np.unique(sample.rows)):
            # It is the sampler's setting, so it holds for the rows that were not probed too.
            off = np.setdiff1d(sample.rows_beyond_noise(), rows)
            rows = np.setdiff1d(gaps.rows, np.union1d(off, _exact_rows(gaps)))
        elif np.isin(sample.rows_beyond_noise(), rows).all():
            rows = np.union1d(rows, np.setdiff1d(gaps.rows_beyond_noise(), sample.rows))
        named = np.isin(gaps.rows, rows)
        _report_setting(arrays, setting, gaps.take(named), refitted.take(taken))
        left = ~np.isin(sample.rows, rows)
        gaps, sample, logits = gaps.take(~named), sample.take(left), logits.take(torch.from_numpy(left))
    return gaps


def _exact_rows(gaps: Gaps) -> Array:
    return np.setdiff1d(gaps.rows, gaps.rows[gaps.errors > EXACT])


def _rescored(setting: Setting, gaps: Gaps, logits: Logits) -> Gaps:
    temperature = np.full_like(gaps.temperature, setting.temperature)
    return replace(gaps, expected=predict(logits, setting).numpy(), temperature=temperature)


def _candidate_sets(sample: Gaps) -> Iterator[Array]:
    """The sets of tokens to fit: the rows beyond noise, all inexact rows, and the worst row by itself."""
    off = np.isin(sample.rows, sample.rows_beyond_noise())
    inexact = ~np.isin(sample.rows, _exact_rows(sample))
    if off.any():
        yield off
    if (inexact & ~off).any():
        yield inexact
    if len(np.unique(sample.rows[off])) > 1:
        yield sample.rows == np.bincount(sample.rows, sample.errors * off).argmax()


def _best_setting(sample: Gaps, logits: Logits) -> Setting | None:
    """A setting other than the stated one that brings some of the rows within noise, and not by luck."""
    for candidates in _candidate_sets(sample):
        index = np.flatnonzero(candidates)
        index = index[:: -(-len(index) // _FITTED_TOKENS)]
        before, seen = sample.take(index), logits.take(torch.from_numpy(index))
        stated = float(np.median(before.temperature))
        setting = fit(seen, torch.from_numpy(before.recorded), stated)
        after = _rescored(setting, before, seen)
        gain, left = before.errors - after.errors, after.errors.sum() / max(before.errors.sum(), EXACT)
        sure = gain.mean() * np.sqrt(len(gain)) > 4 * gain.std() and len(gain) >= 12 and left < 0.75
        exact = left < 0.03 and len(gain) >= 4
        # Tokens beyond noise are reported under some fault in any case, so weaker evidence is enough.
        likely = before.beyond_noise() and len(gain) >= 4 and left < min(0.04 * len(gain), 0.4)
        changed = setting[1:] != (0, 1.0) or _differs(setting.temperature, stated)
        if changed and (sure or exact or likely) and not after.beyond_noise():
            return setting
    return None


def _differs(temperature: float, stated: float) -> bool:
    """Rounding in a model's own scale factors can look like a temperature 1 or 2% off."""
    return abs(temperature / stated - 1) > 0.03


def _report_setting(arrays: AuditArrays, setting: Setting, gaps: Gaps, refitted: Gaps) -> None:
    temperature, top_k, top_p = round(setting.temperature, 2), setting.top_k, setting.top_p
    stated = float(np.median(gaps.temperature))
    fitted = f"which leaves {refitted.errors.mean():.2g} on the {len(refitted.rows):,} tokens examined"
    if _differs(setting.temperature, stated):
        evidence = f"They were taken at temperature {temperature:g}, not {stated:.3g}, {fitted}."
        _report(arrays, "wrong_temperature", gaps, evidence, temperature=temperature)
    if top_k:
        evidence = f"They were renormalised by top-k with k near {top_k}, {fitted}."
        _report(arrays, "top_k_log_probs", gaps, evidence, top_k=top_k)
    if top_p < 1:
        evidence = f"They were renormalised by top-p with p near {top_p:g}, {fitted}."
        _report(arrays, "top_p_log_probs", gaps, evidence, top_p=top_p)


def _report_unexplained(arrays: AuditArrays, gaps: Gaps) -> None:
    off = gaps.rows_beyond_noise()
    rest = gaps.take(~np.isin(gaps.rows, off))
    spans = zip(np.searchsorted(gaps.rows, off), np.searchsorted(gaps.rows, off, side="right"), strict=True)
    tails = [tail for start, stop in spans if len(tail := _after_the_break(gaps, np.arange(start, stop)))]
    # Under other weights a few rows agree at first by chance. So require that many rows diverge part-way,
    # and that the remaining rows match the model.
    if tails and len(tails) >= 0.4 * len(off) and not rest.beyond_noise():
        broken = np.concatenate(tails)
        whole = np.flatnonzero(np.isin(gaps.rows, np.setdiff1d(off, gaps.rows[broken])))
        evidence = (
            f"In {len(tails):,} of {len(off):,} such rows they agree up to a token and differ from there on,"
            " as when the ids are not the ones that were sampled."
        )
        _report(arrays, "retokenized_text", gaps.take(np.union1d(broken, whole)), evidence)
    elif len(off) or rest.beyond_noise():
        named = ~np.isin(gaps.rows, _exact_rows(gaps)) if rest.beyond_noise() else np.isin(gaps.rows, off)
        evidence = (
            f"Rounding would leave about {gaps.take(named).rounding.mean():.2g}, and no shift, temperature,"
            " top-k or top-p accounts for it. They come from other weights, or from another prompt."
        )
        _report(arrays, "other_weights", gaps.take(named), evidence)


def _after_the_break(gaps: Gaps, index: Array) -> Array:
    """One row's tokens from where they diverge from the model; none unless the row agrees at first."""
    row = gaps.take(index)
    errors, rounding, uncertainty = row.errors, row.rounding, row.uncertainty
    for limit, enough in ((EXACT, 0.3), (4 * rounding, 1.5)):
        at = int((errors > limit).argmax())
        before = errors[:at].sum() / max(rounding[:at].sum(), 1e-9)
        after = errors[at:].sum() / rounding[at:].sum()
        if uncertainty[:at].sum() >= enough and before <= 1.5 and after > 8 * before:
            return index[at:]
    return index[:0]
