"""The records of a file or a data set, each with its place there.

A record that cannot be parsed is yielded as a ValueError, so that the caller may skip it and go on.
A fault that leaves the rest of the file unreadable is raised.
"""

import gzip
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from llm_data.chat.messages import plain
from llm_data.files.csv_records import csv_records
from llm_data.files.json_records import json_records
from llm_data.files.lines import MAX_DEPTH, TOO_DEEP, CountParts, Records
from llm_data.files.spellings import is_message
from llm_data.files.tables import parquet_file


def file_records(path: Path, encoding: str | None, parts: CountParts) -> Records:
    """The records of a file, whose name gives its format."""
    name = path.name.lower()
    opener: Callable[..., Any] = gzip.open if name.endswith(".gz") else open
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix == ".parquet":
        with opener(path, "rb") as file:
            yield from _numbered(_parquet_rows(file), _table_record)
        return
    if suffix not in (".json", ".jsonl", ".ndjson", ".csv", ".tsv"):
        raise ValueError(
            "the name must end in .json, .jsonl, .ndjson, .csv, .tsv or .parquet, then maybe .gz"
        )
    with opener(path, "rb") as file:
        marked = json.detect_encoding(file.read(4))
    # A byte-order mark is surer than the caller, who may have given one encoding for several files.
    with opener(path, "rt", encoding=encoding if encoding and marked == "utf-8" else marked) as file:
        if suffix in (".csv", ".tsv"):
            yield from csv_records(file, parts)
        else:
            yield from json_records(file, suffix, parts)


def memory_records(source: Any) -> Records:
    """The records of a ``datasets`` data set, a pandas frame or any other iterable."""
    if hasattr(source, "with_format"):
        return _numbered(source.with_format(None), _table_record)
    if hasattr(source, "iterrows"):  # A pandas frame iterates over its columns' names.
        return _numbered(source.astype(object).where(source.notna(), None).to_dict("records"), _table_record)
    return _numbered(source, plain)


def _numbered(rows: Iterable[Any], convert: Callable[[Any], Any]) -> Records:
    for number, row in enumerate(rows, 1):
        try:
            record = convert(row)
        except RecursionError:
            record = ValueError(TOO_DEEP)
        yield f"record {number}", record


def _table_record(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row of an Arrow table, without the nulls that stand for keys which only other rows have."""
    return {name: _without_nulls(value) for name, value in plain(row).items()}


def check_depth(record: Any) -> None:
    """Refuse a record whose nesting would overflow the stack of whatever walks it next."""
    level = [record]
    for _ in range(MAX_DEPTH + 1):
        level = [value for value in level if isinstance(value, dict | list)]
        if not level:
            return
        level = [inner for value in level for inner in (value.values() if isinstance(value, dict) else value)]
    raise ValueError(TOO_DEEP)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        # A message's null content is real, and tells it from a message whose content is misnamed.
        kept = "content" if is_message(value) else None
        return {k: _without_nulls(v) for k, v in value.items() if v is not None or k == kept}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _parquet_rows(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    for batch in parquet_file(file).iter_batches(batch_size=256):
        yield from batch.to_pylist()
