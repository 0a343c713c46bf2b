"""The records of JSON, JSONL, CSV and Parquet files, each with its place in the file.

A record that cannot be parsed is yielded as a ValueError, so that the caller may skip it and go on.
A fault that leaves the rest of the file unreadable is raised.
"""

import csv
import gzip
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from llm_data.extras import require
from llm_data.files.messages import is_message

MAX_RECORD_SIZE = 64 * 2**20  # characters in a line or a cell: some 16 million tokens
MAX_DOCUMENT_SIZE = 2**30  # characters in a JSON document, which is parsed whole
MAX_DEPTH = 100
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"

_HEADER_SEARCH_LINES = 20
_DELIMITERS = ",;\t|"
_WRAPPERS = ("data", "examples", "records", "rows", "items")
_NOT_SPACE = re.compile(r"\S")

Records = Iterator[tuple[str, Any]]
CountParts = Callable[[list[str]], int]
"""How many parts of a conversation the columns with these names hold."""


def file_records(path: Path, encoding: str | None, parts: CountParts) -> Records:
    """Pairs of a place, such as "record 3 (line 4)", and the record there."""
    name = path.name.lower()
    opener: Callable[..., Any] = gzip.open if name.endswith(".gz") else open
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix == ".parquet":
        with opener(path, "rb") as file:
            yield from table_records(_parquet_rows(file))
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
            yield from _csv_records(file, parts)
        else:
            yield from _json_records(file, suffix, parts)


def table_records(rows: Iterable[dict[str, Any]]) -> Records:
    """Rows of an Arrow table, without the nulls that stand for keys which only other rows have."""
    for number, row in enumerate(rows, 1):
        yield f"record {number}", {name: _without_nulls(value) for name, value in as_json(row).items()}


def as_json(value: Any) -> Any:
    """``value`` with its arrays as lists and its dates and the like as text, which is what ``info`` holds."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return as_json(value.tolist()) if hasattr(value, "tolist") else str(value)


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
    reader = require("pyarrow.parquet", "files").ParquetFile
    table = reader(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    for batch in table.iter_batches(batch_size=256):
        yield from batch.to_pylist()


def _lines(file: IO[str]) -> Iterator[str]:
    for number in itertools.count(1):
        line = file.readline(MAX_RECORD_SIZE + 1)
        if not line:
            return
        if len(line) > MAX_RECORD_SIZE:
            raise ValueError(f"line {number} is longer than the limit of {MAX_RECORD_SIZE:,} characters")
        yield line


def _json_records(file: IO[str], suffix: str, parts: CountParts) -> Records:
    """The first line decides, since many a .json file holds lines, and some .jsonl files an array."""
    starts = iter(lambda: file.readline(MAX_RECORD_SIZE), "")
    first = next((line.strip() for line in starts if not line.isspace()), "")
    file.seek(0)
    ends = first[:1] + first[-1:]
    in_lines = ends == "{}" if suffix == ".json" else not (ends.endswith(("[", "{")) or ends == "[,")
    number = 0
    for line, value in _json_lines(file) if in_lines else _json_document(file):
        if not number and suffix == ".json" and isinstance(value, dict) and not parts(list(value)):
            value = next((value[key] for key in _WRAPPERS if _are_records(value.get(key))), value)
        is_array = isinstance(value, list) and not (value and is_message(value[0]))
        for record in value if is_array else [value]:
            number += 1
            yield f"record {number}{line}", record


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and not is_message(value[0])


def _json_lines(file: IO[str]) -> Records:
    for number, line in enumerate(_lines(file), 1):
        # Joining files that were saved on Windows leaves byte-order marks at the starts of lines.
        if not (line := line.lstrip("\ufeff").rstrip()):
            continue
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            value = ValueError(f"not valid JSON at column {error.colno}{_cause(error)}")
        except RecursionError:
            value = ValueError(TOO_DEEP)
        yield f" (line {number})", value


def _json_document(file: IO[str]) -> Records:
    """The top-level values of a document: an array, as a rule, or several indented objects."""
    text = file.read(MAX_DOCUMENT_SIZE + 1)
    if len(text) > MAX_DOCUMENT_SIZE:
        raise ValueError(f"a JSON document is limited to {MAX_DOCUMENT_SIZE:,} characters; save it as JSONL")
    decoder, position = json.JSONDecoder(), 0
    while start := _NOT_SPACE.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(
                f"not valid JSON at line {error.lineno}, column {error.colno}{_cause(error)}"
            ) from None
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
        yield "", value


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[max(error.pos - 20, 0) : error.pos], error.doc[error.pos : error.pos + 20]
    if before.rstrip().endswith(",") and after.startswith(("]", "}")):
        return f": a trailing comma before {after[0]!r}"
    if after.startswith(("//", "/*", "#", "```")):
        return f": JSON has no comments or code fences, such as {after!r}"
    return f", near {before + after!r}: {error.msg}"


def _csv_records(file: IO[str], parts: CountParts) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE))
    head = list(itertools.islice(_lines(file), _HEADER_SEARCH_LINES))
    above, delimiter = _find_header(head, parts)
    # A space that leads a cell is part of its text, unless the header is typed with such spaces too.
    spaced = any(0 < line.count(delimiter) == line.count(delimiter + " ") for line in head[above : above + 1])
    file.seek(0)
    lines = itertools.islice(_lines(file), above, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header = [name.strip() for name in next(reader, [])]
    if repeated := sorted({name for name in header if name and header.count(name) > 1}):
        raise ValueError(f"the header repeats the columns {repeated}")
    line, number = above + reader.line_num + 1, 0
    try:
        for cells in reader:
            # Files that were joined repeat the header, and any byte-order mark, which hides its first quote.
            cleaned = [cell.strip().removeprefix("\ufeff").strip('"') for cell in cells]
            if any(map(str.strip, cells)) and cleaned != header:
                number += 1
                yield f"record {number} (line {line})", _csv_record(header, cells, delimiter)
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"the row at line {line} is not valid CSV ({error}); check its quotes") from None


def _csv_record(header: list[str], cells: list[str], delimiter: str) -> dict[str, Any] | ValueError:
    if any(header[len(cells) :]) or any(cell.strip() for cell in cells[len(header) :]):
        hint = f"; quote text that holds a {delimiter!r} or a line break"
        return ValueError(f"it has {len(cells)} cells and the header has {len(header)}{hint}")
    named = enumerate(zip(header, cells, strict=False), 1)
    return {name or f"column {i}": cell or None for i, (name, cell) in named if name or cell}


class _Header(NamedTuple):
    """A line that could be the header, with what it counts under one delimiter."""

    above: int
    delimiter: str
    names: int
    cells: int
    parts: int


def _find_header(lines: list[str], parts: CountParts) -> tuple[int, str]:
    """The number of title lines above the header, and the delimiter under which it names a conversation."""
    candidates = []
    for delimiter in _DELIMITERS:
        widest = 0
        for above, line in enumerate(lines):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [name for name in map(str.strip, cells) if name]
            # A row of data may have a cell such as "question", but is no wider than its own header.
            if (count := parts(names)) > 1 or (count and len(names) > widest):
                candidates.append(_Header(above, delimiter, len(names), len(cells), count))
            widest = max(widest, len(names))
    if not candidates:
        # The first record's error then lists the columns, and says how to name them.
        return 0, max(_DELIMITERS, key="".join(lines[:1]).count)
    candidates.sort(key=lambda header: (header.above, -header.names, -header.cells))
    best = candidates[0]
    if best.names == 1:  # A lone word, such as "Conversations", may be a title.
        best = next((header for header in candidates if header.parts > 1), best)
    return best.above, best.delimiter
