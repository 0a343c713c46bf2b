"""``read_chats``: conversations from users' files and data sets."""

import gzip
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm_data.files.forms import Chat, Form
from llm_data.files.records import TOO_DEEP, Records, as_json, check_depth, file_records, table_records

_ERRORS_KEPT = 20


class ChatFileError(ValueError):
    """A file or a record that cannot be read. The message gives the file, the record and the cause."""


@dataclass
class ChatReader:
    """The chats of one source. Each pass over it reads the source afresh.

    Attributes:
        skipped: How many bad records the latest pass has skipped.
        errors: Why, for the first 20 of them.
        place: The source and record of the chat read last, for a caller's own error messages.
    """

    source: Path | Iterable[Any]
    form: Form
    encoding: str | None
    skip_bad: bool
    skipped: int = 0
    errors: list[ChatFileError] = field(default_factory=list)
    place: str = ""

    def __iter__(self) -> Iterator[Chat]:
        self.skipped, self.errors, self.place = 0, [], ""
        name = str(self.source) if isinstance(self.source, Path) else f"the {type(self.source).__name__}"
        for place, record in self._records():
            self.place = f"{name}, {place}"
            try:
                if isinstance(record, ValueError):
                    raise record
                check_depth(record)
                chat = self.form.read(record)
            except (ValueError, RecursionError) as error:
                self.refuse(self.place, TOO_DEEP if isinstance(error, RecursionError) else error)
            else:
                yield chat
        if not self.place:
            raise ChatFileError(f"{name} holds no records")

    def count(self) -> int:
        """The number of records, bad ones included. It takes a pass over the source."""
        return sum(1 for _ in self._records())

    def refuse(self, place: str, cause: object) -> None:
        """Treat the record at ``place`` as bad: raise, or count it if bad records are being skipped."""
        error = ChatFileError(f"{place}: {cause}")
        if not self.skip_bad:
            raise error from None
        self.skipped += 1
        if len(self.errors) < _ERRORS_KEPT:
            self.errors.append(error)

    def _records(self) -> Records:
        if isinstance(self.source, Path):
            return self._file_records(self.source)
        if hasattr(self.source, "with_format"):
            return table_records(self.source.with_format(None))
        if hasattr(self.source, "iterrows"):  # A pandas frame iterates over its columns' names.
            frame: Any = self.source
            return table_records(frame.astype(object).where(frame.notna(), None).to_dict("records"))
        return ((f"record {number}", as_json(record)) for number, record in enumerate(self.source, 1))

    def _file_records(self, path: Path) -> Records:
        try:
            yield from file_records(path, self.encoding, self.form.count_parts)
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
    source = Path(path).expanduser() if isinstance(path, str | os.PathLike) else path
    if isinstance(source, Path) and not source.is_file():
        raise FileNotFoundError(f"{source} is not a file")
    return ChatReader(source, Form(columns or {}), encoding, skip_bad)
