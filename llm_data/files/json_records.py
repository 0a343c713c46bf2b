"""The records of a JSON document, or of JSON lines."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from llm_data.chat.messages import is_message
from llm_data.files.lines import MAX_DEPTH, MAX_RECORD_SIZE, TOO_DEEP, CountParts, Records, read_lines

MAX_DOCUMENT_SIZE = 2**30  # characters in a JSON document, which is parsed whole

_WRAPPERS = ("data", "examples", "records", "rows", "items")
_SHARED = ("system", "system_prompt", "system_message", "tools")
_NOT_SPACE = re.compile(r"\S")


def json_records(file: IO[str], suffix: str, parts: CountParts) -> Records:
    """The first line decides, since many a .json file holds lines, and some .jsonl files an array."""
    starts = iter(lambda: file.readline(MAX_RECORD_SIZE), "")
    first = next((line.strip() for line in starts if not line.isspace()), "")
    file.seek(0)
    ends = first[:1] + first[-1:]
    in_lines = ends == "{}" if suffix == ".json" else not (ends.endswith(("[", "{")) or ends == "[,")
    for number, (line, value, text) in enumerate(_json_lines(file) if in_lines else _json_document(file)):
        if not number and suffix == ".json" and isinstance(value, dict) and not parts(list(value)):
            value = _unwrapped(value)
        is_array = isinstance(value, list) and not (value and is_message(value[0]))
        may_be_deep = not in_lines or text.count("[") + text.count("{") > MAX_DEPTH
        for record in value if is_array else [value]:
            yield line, ValueError(TOO_DEEP) if may_be_deep and _is_too_deep(record) else record


def _is_too_deep(record: Any) -> bool:
    """Whether its nesting could overflow the stack of whatever walks it next."""
    level = [record]
    for _ in range(MAX_DEPTH + 1):
        level = [value for value in level if isinstance(value, (dict, list))]
        if not level:
            return False
        level = [inner for value in level for inner in (value.values() if isinstance(value, dict) else value)]
    return True


def _unwrapped(document: dict[str, Any]) -> Any:
    """The array that a document holds under a key. A system message or tools beside it apply to all."""
    records = next((document[key] for key in _WRAPPERS if _are_records(document.get(key))), None)
    if records is None:
        return document
    shared = {key: document[key] for key in _SHARED if key in document}
    return [shared | record if isinstance(record, dict) else record for record in records]


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and not is_message(value[0])


def _json_lines(file: IO[str]) -> Iterator[tuple[str, Any, str]]:
    for number, line in enumerate(read_lines(file), 1):
        if not (line := line.rstrip()):
            continue
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            value = ValueError(f"not valid JSON at column {error.colno}{_cause(error)}")
        except RecursionError:
            value = ValueError(TOO_DEEP)
        yield f" (line {number})", value, line


def _json_document(file: IO[str]) -> Iterator[tuple[str, Any, str]]:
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
        yield "", value, text


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[max(error.pos - 20, 0) : error.pos], error.doc[error.pos : error.pos + 20]
    if before.rstrip().endswith(",") and after.startswith(("]", "}")):
        return f": a trailing comma before {after[0]!r}"
    if after.startswith(("//", "/*", "#", "```")):
        return f": JSON has no comments or code fences, such as {after!r}"
    return f", near {before + after!r}: {error.msg}"
