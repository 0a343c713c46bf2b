"""The checks on a batch that comes from outside. Each error names the field and the row."""

from collections.abc import Callable

import numpy as np

from llm_data.kernels.arrays import Array
from llm_data.record.fields import DTYPES, FIELDS, OFFSETS, RAGGED, Columns, Finish, Role

Rule = tuple[Callable[[Array], Array], str]

_FINITE: Rule = (np.isinf, "must be finite, or NaN for absent")
_FINISH: Rule = (lambda x: (x < 0) | (x >= len(Finish)), "is not a Finish")
_COUNT: Rule = (lambda x: x < 0, "cannot be negative")
_SHARE: Rule = (lambda x: ~((x > 0) & (x <= 1)), "must be above 0 and at most 1")

# For each field, which of its values are wrong, and what to say about one.
_RULES: dict[str, Rule] = {
    "tokens.ids": _COUNT,
    "tokens.version": (lambda x: x < -1, "must be a version, or -1 for unknown"),
    "rows.group_id": _COUNT,
    "rows.episode_id": _COUNT,
    "rows.segment": _COUNT,
    "rows.reward": _FINITE,
    "rows.advantage": _FINITE,
    "rows.finish": _FINISH,
    "rows.temperature": _COUNT,
    "rows.top_k": _COUNT,
    "rows.top_p": _SHARE,
    "rows.log_prob_temperature": (lambda x: ~(np.isfinite(x) & (x > 0)), "must be above 0 (1 if greedy)"),
    "rows.log_prob_top_k": _COUNT,
    "rows.log_prob_top_p": _SHARE,
    "turns.role": (lambda x: (x < 0) | (x >= len(Role)), "is not a Role"),
    "turns.start": _COUNT,
    "turns.reward": _FINITE,
    "turns.finish": _FINISH,
}


def check(columns: Columns) -> None:
    """Raise ValueError at the first thing that breaks the record's layout or invariants."""
    _check_layout(columns)
    arrays = {key: columns[key].numpy(force=True) for key in DTYPES}
    for key, (wrong, cause) in _RULES.items():
        _refuse(arrays, key, wrong(arrays[key]), cause)
    stray = (arrays["tokens.log_probs"] != 0) & ~arrays["tokens.mask"]
    _refuse(arrays, "tokens.log_probs", stray, "must be 0 where the mask is false")
    _check_spans(arrays)
    _check_episodes(arrays)


def _check_layout(columns: Columns) -> None:
    """Check that every column is there, with its type, and as long as its offsets say."""
    for key, dtype in DTYPES.items():
        if key not in columns:
            raise ValueError(f"{key} is missing")
        if columns[key].dtype != dtype or columns[key].ndim != 1:
            found = f"{columns[key].dtype} {list(columns[key].shape)}"
            raise ValueError(f"{key} must be 1-D {dtype}, not {found}")
    sizes = {"rows": len(columns["offsets"]) - 1}
    for part, key in RAGGED.items():
        sizes[part] = check_offsets(key, columns[key].numpy(force=True), sizes["rows"])
    for key, values in columns.items():
        part = key.partition(".")[0]
        if key not in DTYPES and not (part in FIELDS and key.startswith(f"{part}.extra.")):
            raise ValueError(f"{key} is not a field. Users' own fields are named as in 'extra.name'.")
        if key not in OFFSETS and values.shape[:1] != (sizes[part],):
            raise ValueError(f"{key} has shape {list(values.shape)}, but there are {sizes[part]} {part}")


def check_offsets(key: str, offsets: Array, rows: int) -> int:
    """Check one column of offsets, and give the number of values that it covers."""
    if offsets.shape != (rows + 1,) or not len(offsets) or offsets[0] != 0:
        raise ValueError(f"{key} must start at 0 and have one more entry than there are rows")
    if (falls := offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"{key}, row {falls.argmax()}: the row ends before it starts")
    return int(offsets[-1])


def _check_spans(arrays: dict[str, Array]) -> None:
    lengths = np.diff(arrays["offsets"])
    prompt = arrays["rows.prompt_length"]
    _refuse(arrays, "rows.prompt_length", (prompt < 0) | (prompt > lengths), "lies outside the row")
    start, stop = arrays["turns.start"], arrays["turns.stop"]
    row = np.repeat(np.arange(len(lengths)), np.diff(arrays["turn_offsets"]))
    _refuse(arrays, "turns.stop", stop > lengths[row], "lies past the end of the row")
    _refuse(arrays, "turns.stop", stop < start, "comes before the turn's start")
    overlaps = np.zeros(len(start), dtype=bool)
    overlaps[1:] = (start[1:] < stop[:-1]) & (row[1:] == row[:-1])
    _refuse(arrays, "turns.start", overlaps, "comes before the end of the previous turn")


def _check_episodes(arrays: dict[str, Array]) -> None:
    episode = arrays["rows.episode_id"]
    if len(episode) < 2:
        return
    _, first, inverse = np.unique(episode, return_index=True, return_inverse=True)
    for key in ("rows.group_id", "rows.reward"):
        own, shared = arrays[key], arrays[key][first[inverse]]
        differs = (own != shared) & ~(np.isnan(own) & np.isnan(shared))
        _refuse(arrays, key, differs, "differs from that of an earlier row of the same episode")


def _refuse(arrays: dict[str, Array], key: str, wrong: Array, cause: str) -> None:
    if not wrong.any():
        return
    at, part = int(wrong.argmax()), key.partition(".")[0]
    place = f"row {at}"
    if part in RAGGED:
        offsets = arrays[RAGGED[part]]
        row = int(np.searchsorted(offsets, at, side="right")) - 1
        place = f"row {row}, {part[:-1]} {at - offsets[row]}"
    raise ValueError(f"{key}, {place}: {arrays[key][at]!s} {cause}")
