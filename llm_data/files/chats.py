"""``read_chats``: conversations from users' files and data sets."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from llm_data.files.forms import Chat, Form
from llm_data.files.jsonl import is_exported
from llm_data.files.lines import TOO_DEEP, Records
from llm_data.files.records import check_depth, file_records, memory_records

_ERRORS_KEPT = 20


class ChatFileError(ValueError):
    """A file or a record that cannot be read. The message gives the file, the record and the cause."""


class ChatReader:
    """What ``read_chats`` returns: an iterable of ``Chat``. Each pass over it reads the source afresh."""

    skipped: int
    """How many bad records the latest pass has skipped."""
    errors: list[ChatFileError]
    """Why, for the first 20 of them."""

    def __init__(self, name: str, records: Callable[[], Records], form: Form, skip_bad: bool) -> None:
        self._name, self._records, self._form, self._skip_bad = name, records, form, skip_bad
        self.skipped, self.errors = 0, []

    def __iter__(self) -> Iterator[Chat]:
        self.skipped, self.errors, place = 0, [], ""
        for within, record in self._records():
            place = f"{self._name}, {within}"
            if is_exported(record):
                raise ChatFileError(
                    f"{self._name} is llm-data's JSONL export, which is for reading and does not load back. "
                    "Parquet does: write it with write_trajectories or `llm-replay export`"
                )
            try:
                if isinstance(record, ValueError):
                    raise record
                check_depth(record)
                chat = self._form.read(record, place)
            except (ValueError, RecursionError) as error:
                refuse(self, f"{place}: {TOO_DEEP if isinstance(error, RecursionError) else error}")
            else:
                yield chat
        if not place:
            raise ChatFileError(f"{self._name} holds no records")


def count_records(reader: ChatReader) -> int:
    """The number of records, bad ones included. It takes a pass over the source."""
    return sum(1 for _ in reader._records())


def refuse(reader: ChatReader, problem: str) -> None:
    """Treat a record as bad: raise, or count it if bad records are being skipped."""
    error = ChatFileError(problem)
    if not reader._skip_bad:
        raise error from None
    reader.skipped += 1
    if len(reader.errors) < _ERRORS_KEPT:
        reader.errors.append(error)


def read_chats(
    path: str | os.PathLike[str] | Iterable[Any],
    *,
    columns: Mapping[str, str | None] | None = None,
    skip_bad: bool = False,
    encoding: str | None = None,
) -> ChatReader:
    """Read conversations, whatever their form, as an iterable of ``Chat``.

    The forms are OpenAI messages, ShareGPT, Alpaca, prompt/completion, question/answer and preference
    pairs. All but a JSON array is streamed, so memory does not grow with the file.

    Args:
        path: A JSON, JSONL, CSV or Parquet file, gzipped or not; or a ``datasets`` data set, a pandas
            frame, or any other iterable of records.
        columns: Where the names are unusual, the column of each part, such as
            ``{"prompt": "task", "completion": "gold"}``. The parts are messages, system, history, prompt,
            input, completion, chosen, rejected and tools. None leaves a part's usual column in ``info``.
        skip_bad: Skip bad records and count them in the result's ``skipped``, instead of raising.
        encoding: That of a text file which is not UTF-8 and has no byte-order mark.

    Raises:
        ChatFileError: While iterating, for a bad record or an unreadable file.
    """
    if isinstance(path, Mapping):
        raise TypeError(f"read_chats takes a file or records, not a mapping; pick one of {list(path)}")
    form = Form(columns or {})
    if not isinstance(path, str | os.PathLike):
        return ChatReader(f"the {type(path).__name__}", partial(memory_records, path), form, skip_bad)
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"{file} is not a file")
    return ChatReader(str(file), partial(_file_records, file, encoding, form), form, skip_bad)


def _file_records(path: Path, encoding: str | None, form: Form) -> Records:
    try:
        yield from file_records(path, encoding, form.count_parts)
    except UnicodeDecodeError as error:
        context = error.object[max(error.start - 20, 0) : error.end + 20]
        raise ChatFileError(
            f"{path}: the text is not {error.encoding} near {context!r}; save it as UTF-8, or give its "
            "encoding, such as encoding='cp1252' for a file from Excel"
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ChatFileError(f"{path}: not a whole gzip file: {error}") from None
    except (ValueError, LookupError, OSError) as error:
        raise ChatFileError(f"{path}: {error}") from None
