"""Faults in the mask and the special tokens."""

import numpy as np

from llm_data.auditing.arrays import AuditArrays
from llm_data.auditing.markers import Markers
from llm_data.kernels.arrays import Array
from llm_data.record.fields import CUT_SHORT, Finish, Role


def _others(arrays: AuditArrays) -> Array:
    """[M]: the turns that are known to be another speaker's."""
    return np.isin(arrays.batch.turns.role.numpy(), [int(Role.SYSTEM), int(Role.USER), int(Role.TOOL)])


def check_prompts(arrays: AuditArrays, markers: Markers | None, padding: Array) -> Array:
    """Report and return [T] the trained tokens that the policy cannot have written, but for ``padding``."""
    starts = arrays.offsets[:-1]
    prompt = arrays.cover(starts, starts + arrays.column("prompt_length").clip(0)) | arrays.opens_row
    prompt |= arrays.in_turns(_others(arrays))
    if markers is not None and markers.header:
        prompt |= _before_trained_headers(arrays, markers) | _outside_replies(arrays, markers)
    prompt &= arrays.mask & ~padding
    if prompt.any():
        evidence = (
            f"{prompt.sum():,} trained tokens were not sampled: they open a row, or lie in its prompt,"
            " in another speaker's turn or in the template's header of a reply."
        )
        arrays.findings.append(arrays.on_tokens("trained_prompt", prompt, evidence))
    return prompt


def _find(arrays: AuditArrays, tokens: list[int]) -> Array:
    """The flat positions where ``tokens`` begin, within one row."""
    ids = arrays.ids
    starts = np.flatnonzero(ids[: max(len(ids) - len(tokens) + 1, 0)] == tokens[0])
    for step, token in enumerate(tokens):
        starts = starts[(ids[starts + step] == token) & (arrays.row[starts + step] == arrays.row[starts])]
    return starts


def _outside_replies(arrays: AuditArrays, markers: Markers) -> Array:
    """[T]: the trained runs that lie in no assistant's turn, and are followed by the template's header."""
    headers = _find(arrays, markers.opener)
    if not len(headers):
        return np.zeros_like(arrays.mask)
    starts, stops = arrays.reply_starts, arrays.reply_stops
    before = np.searchsorted(headers, starts, side="right")
    last, coming = headers[(before - 1).clip(0)], headers[before.clip(max=len(headers) - 1)]
    ends = np.concatenate([[0], np.isin(arrays.ids, markers.stops).cumsum()])
    inside = (last <= starts) & (arrays.row[last] == arrays.row[starts]) & (ends[last] == ends[starts])
    asked = (coming >= stops) & (arrays.row[coming] == arrays.row[starts]) & ~arrays.mask[coming]
    # Where a row records its speakers, trust those: a template may open a tool call with another header.
    labelled = np.isin(arrays.row[starts], arrays.row[arrays.in_turns(_others(arrays))])
    outside = asked & ~inside & ~labelled
    return arrays.cover(starts[outside], stops[outside])


def _before_trained_headers(arrays: AuditArrays, markers: Markers) -> Array:
    """[T]: each trained header of a reply, with what lies between it and the reply before."""
    ids, size = arrays.ids, len(markers.header)
    starts = _find(arrays, markers.header)
    stop = np.isin(ids, markers.stops)
    flags = np.zeros_like(arrays.mask)
    for index in np.flatnonzero(arrays.mask[starts + size - 1]):
        start = starts[index]
        begin = arrays.offsets[arrays.row[start]]
        # A model can write a header itself, but not once its turn is over or before it has begun.
        if arrays.mask[start] and not arrays.mask[begin] and not stop[max(start - 2, begin) : start].any():
            continue
        if index and starts[index - 1] >= begin:
            begin = starts[index - 1] + stop[starts[index - 1] : start].argmax() + 1
        flags[begin : start + size] = True
    return flags


def check_padding(arrays: AuditArrays, markers: Markers) -> Array:
    """Report and return [T] the trained padding. A lone pad id may have been sampled, and is not counted."""
    pad = arrays.mask & (arrays.ids == markers.pad)
    stop = arrays.mask & np.isin(arrays.ids, markers.stops)
    padding: Array = pad & arrays.previous(pad | stop, False)
    # The first pad id of a run is padding too, unless it is the reply's own stop token.
    padding |= pad & arrays.following(padding, False) & (~stop | arrays.opens_row)
    # Whatever the tokenizer's pad id, one id repeated from a stop token to the end of the row is padding.
    starts, stops = arrays.runs(arrays.mask & (arrays.ids == arrays.following(arrays.ids, -1)))
    tails = arrays.previous(stop, False)[starts] & (stops + 1 == arrays.offsets[arrays.row[starts] + 1])
    padding |= arrays.mask & arrays.cover(starts[tails], stops[tails] + 1)
    if padding.any():
        evidence = f"{padding.sum():,} padding tokens are in the mask."
        arrays.findings.append(arrays.on_tokens("trained_padding", padding, evidence))
    return padding


def _at_the_cap(arrays: AuditArrays) -> Array:
    """For each reply, whether it ties for the longest, as replies that hit a cap on tokens do."""
    lengths = arrays.reply_stops - arrays.reply_starts
    longest: Array = lengths == lengths.max(initial=0)
    return longest if longest.sum() > 1 else np.zeros_like(longest)


def _unstopped(arrays: AuditArrays, markers: Markers) -> Array:
    """For each reply, whether it has no stop token at its end."""
    return ~np.isin(arrays.ids[arrays.reply_stops - 1], [*markers.stops, markers.pad])


def looks_truncated(arrays: AuditArrays, markers: Markers) -> Array:
    """[B]: rows with no finish reason, in which a reply reached the cap without a stop token."""
    rows = np.zeros(len(arrays.batch), dtype=bool)
    rows[arrays.row[arrays.reply_starts[_unstopped(arrays, markers) & _at_the_cap(arrays)]]] = True
    cut: Array = rows & (arrays.column("finish") == int(Finish.UNKNOWN))
    return cut


def check_stops(arrays: AuditArrays, markers: Markers) -> None:
    """A stop token just outside the mask, unless it was added to a reply that ended some other way."""
    last = arrays.reply_stops - 1
    stop, unstopped = np.isin(arrays.ids, markers.stops), _unstopped(arrays, markers)
    left_out = unstopped & arrays.following(stop, False)[last]
    cut = arrays.in_turns(np.isin(arrays.batch.turns.finish.numpy(), CUT_SHORT))[last]
    left_out &= ~cut & ~np.isin(arrays.column("finish"), CUT_SHORT)[arrays.row[last]]
    if not unstopped.all():
        # Other replies train their stop token. So one at the cap, or before another turn, was likely added.
        ends_row = arrays.offsets[arrays.row[last] + 1] - arrays.reply_stops <= 2
        padded = arrays.following(arrays.following(arrays.ids == markers.pad, False), False)[last]
        left_out &= ~_at_the_cap(arrays) & (ends_row | padded)
    if left_out.any():
        evidence = (
            f"{left_out.sum():,} of {len(last):,} replies end in a stop token that the mask leaves out."
        )
        places = arrays.reply_stops[left_out]
        arrays.findings.append(
            arrays.on_tokens("untrained_stop_token", arrays.cover(places, places + 1), evidence)
        )


def check_bos(arrays: AuditArrays, markers: Markers) -> None:
    starts, stops = arrays.runs(arrays.ids == markers.bos)
    if markers.bos == markers.pad:
        # Left padding looks the same, but differs in length from row to row.
        leading = arrays.opens_row[starts]
        starts, stops = starts[leading], stops[leading]
        if (stops - starts > 2).any():
            return
    else:
        padded = arrays.previous(arrays.ids == markers.pad, False)[starts] & ~arrays.mask[starts]
        starts, stops = starts[arrays.opens_row[starts] | padded], stops[arrays.opens_row[starts] | padded]
    if (doubled := stops - starts > 1).any():
        evidence = f"{doubled.sum():,} rows open with the BOS token, id {markers.bos}, more than once."
        flags = arrays.cover(starts[doubled], stops[doubled])
        arrays.findings.append(arrays.on_tokens("doubled_bos", flags, evidence))
