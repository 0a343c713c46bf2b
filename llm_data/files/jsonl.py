"""``Trajectories`` as JSON lines with their text, for people and for tools that read no Arrow."""

import gzip
import json
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor

from llm_data.arguments import require_tokenizer
from llm_data.durable import replacing
from llm_data.files.writing import Batches, PathLike, each_batch
from llm_data.record.fields import OFFSETS, Finish, Role
from llm_data.record.trajectories import Trajectories

_LABELS = {"rows.finish": Finish, "turns.finish": Finish, "turns.role": Role}
_SUFFIXES = (".jsonl", ".ndjson")
_TELLTALE_COLUMNS = {"text", "turns", "ids", "mask", "episode_id"}


def write_jsonl(batches: Batches, path: PathLike, tokenizer: Any) -> int:
    """Write one JSON object a row, and return the number of rows.

    An object has the row's ``text`` with its special tokens, its ``turns`` each with a role and text, its
    ``info``, and every row and token field. What is absent or infinite is null, since JSON has no NaN.

    Args:
        batches: A batch, a replay buffer, or an iterable of batches.
        path: A name that ends in .jsonl or .ndjson, then .gz to gzip it. It appears whole or not at all.
        tokenizer: Decodes the ids.
    """
    path, rows = Path(path), 0
    if not path.name.lower().removesuffix(".gz").endswith(_SUFFIXES):
        raise ValueError(
            f"the name {path.name!r} must end in {' or '.join(_SUFFIXES)}, then maybe .gz; "
            "write_trajectories writes Parquet and Arrow"
        )
    require_tokenizer(tokenizer)
    opener: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else open
    # A lone surrogate in `info` cannot be UTF-8, and its backslash form happens to be its JSON escape.
    with replacing(path) as draft, opener(draft, "wt", encoding="utf-8", errors="backslashreplace") as file:
        for batch in each_batch(batches):
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in _objects(batch, tokenizer))
            rows += len(batch)
    return rows


def is_exported(record: Any) -> bool:
    """Whether ``write_jsonl`` wrote this record. Its turns pass for messages, but hold template markers."""
    return isinstance(record, Mapping) and record.keys() >= _TELLTALE_COLUMNS


def _objects(batch: Trajectories, tokenizer: Any) -> Iterator[dict[str, Any]]:
    if len(batch.tokens.ids) and (highest := int(batch.tokens.ids.max())) >= len(tokenizer):
        raise ValueError(
            f"token id {highest} is not among the tokenizer's {len(tokenizer)}: is it the right one?"
        )

    def decode(ids: list[int]) -> Any:
        return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    parts: dict[str, dict[str, list[Any]]] = {"rows": {}, "turns": {}, "tokens": {}}
    for key, values in batch.columns().items():
        part, _, name = key.partition(".")
        if part in parts and key not in OFFSETS:
            parts[part]["token_" + name if key.startswith("tokens.extra.") else name] = _plain(key, values)
    spans = zip(
        pairwise(batch.offsets.tolist()), pairwise(batch.turn_offsets.tolist()), batch.info, strict=True
    )
    for row, ((start, stop), turn_span, info) in enumerate(spans):
        tokens = {name: values[start:stop] for name, values in parts["tokens"].items()}
        turns = [
            {name: values[turn] for name, values in parts["turns"].items()} for turn in range(*turn_span)
        ]
        yield {
            "text": decode(tokens["ids"]),
            "turns": [turn | {"text": decode(tokens["ids"][turn["start"] : turn["stop"]])} for turn in turns],
            "info": _finite(info),
            **{name: values[row] for name, values in parts["rows"].items()},
            **tokens,
        }


def _plain(key: str, values: Tensor) -> Any:
    if key in _LABELS:
        return [_LABELS[key](value).name.lower() for value in values.tolist()]
    is_finite = not values.is_floating_point() or values.float().isfinite().all()
    return values.tolist() if is_finite else _finite(values.tolist())


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
