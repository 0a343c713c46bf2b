"""``Trajectories`` in Parquet and Arrow files."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from llm_data.durable import replacing
from llm_data.extras import require
from llm_data.files.arrow import from_arrow, holds_trajectories, to_arrow
from llm_data.files.writing import Batches, PathLike, each_batch
from llm_data.record.trajectories import Trajectories

TABLE_SUFFIXES = (".parquet", ".arrow", ".feather")
_ROW_GROUP_ROWS = 4096


def write_trajectories(batches: Batches, path: PathLike) -> int:
    """Write every field to a file, which appears whole or not at all, and return the number of rows.

    Args:
        batches: A batch, a replay buffer, or an iterable of batches with the same extra fields.
        path: A name that ends in .parquet or .arrow. A file that is there is replaced.
    """
    path, rows = Path(path), 0
    is_parquet = _is_parquet(path)
    tables = map(to_arrow, each_batch(batches))
    first = next(tables, None)
    if first is None:
        first = to_arrow(Trajectories.from_lists([], []))
    with replacing(path) as draft, _writer(draft, first.schema, is_parquet) as writer:
        for number, table in enumerate(itertools.chain([first], tables)):
            if not table.schema.equals(first.schema, check_metadata=True):
                differing = {field.name for field in set(table.schema) ^ set(first.schema)}
                raise ValueError(
                    f"batch {number} differs from the first in its extra fields {sorted(differing)}"
                )
            if len(table):
                writer.write_table(table, _ROW_GROUP_ROWS)
            rows += len(table)
    return rows


def read_trajectories(path: PathLike) -> Trajectories:
    """All of a file's rows, checked.

    Args:
        path: A .parquet or .arrow file, with the columns that ``from_arrow`` takes.
    """
    with naming(path):
        return from_arrow(open_table(path))


def iter_trajectories(path: PathLike, *, rows: int = 1024) -> Iterator[Trajectories]:
    """A file's rows in order, a batch at a time.

    Args:
        path: A .parquet or .arrow file.
        rows: The size of a batch. One is larger where it would otherwise divide a group.
    """
    if rows < 1:
        raise ValueError(f"rows must be at least 1, got {rows}")
    pa = require("pyarrow", "files")
    with naming(path):
        groups, pieces = _groups_and_pieces(Path(path), rows)
        held: list[Any] = []
        for size in _batch_sizes(groups, rows):
            while sum(map(len, held)) < size:
                held.append(next(pieces))
            table = pa.Table.from_batches(held)
            yield from_arrow(table.slice(0, size))
            held = table.slice(size).to_batches()


def is_trajectory_file(path: Path) -> bool:
    """Whether ``read_trajectories`` is the reader for this file, as opposed to ``read_chats``."""
    if path.suffix.lower() != ".parquet":
        return path.suffix.lower() in TABLE_SUFFIXES
    with naming(path):
        return holds_trajectories(parquet_file(path).schema_arrow)


def count_trajectories(path: Path) -> int:
    """The file's number of rows, without reading them."""
    with naming(path):
        return int(parquet_file(path).metadata.num_rows if _is_parquet(path) else len(open_table(path)))


def open_table(path: PathLike) -> Any:
    """The file as a ``pyarrow.Table``. An Arrow file is memory-mapped, and a Parquet file is read."""
    if _is_parquet(Path(path)):
        return parquet_file(path).read()
    pa = require("pyarrow", "files")
    source = pa.memory_map(str(path))
    # pandas writes Arrow's file format, and `datasets` its stream format, under the same suffix.
    is_file = source.read_at(6, 0) == b"ARROW1"
    table = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source).read_all()
    table.validate(full=True)
    return table


def parquet_file(source: PathLike | IO[bytes]) -> Any:
    """A reader that streams, and verifies the pages' checksums."""
    reader = require("pyarrow.parquet", "files").ParquetFile
    return reader(source, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Put the file's name on whatever is wrong with its contents."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path} is not a file")
    try:
        yield
    except (ValueError, OSError) as error:
        raise ValueError(f"{path}: {error}") from None


def _is_parquet(path: Path) -> bool:
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise ValueError(f"the name {path.name!r} must end in one of {', '.join(TABLE_SUFFIXES)}")
    return path.suffix.lower() == ".parquet"


def _writer(path: Path, schema: Any, is_parquet: bool) -> Any:
    name = str(path.absolute())
    if not is_parquet:
        return require("pyarrow", "files").ipc.new_file(name, schema)
    writer = require("pyarrow.parquet", "files").ParquetWriter
    return writer(name, schema, compression="zstd", write_page_checksum=True)


def _groups_and_pieces(path: Path, rows: int) -> tuple[NDArray[Any], Iterator[Any]]:
    """Each row's group, which is known before any token is read, and the rows as record batches."""
    if _is_parquet(path):
        file = parquet_file(path)
        table, pieces, count = file.read(["group_id"]), file.iter_batches(rows), file.metadata.num_rows
    else:
        table = open_table(path)
        pieces, count = iter(table.to_batches(rows)), len(table)
    return table["group_id"].to_numpy() if "group_id" in table.column_names else np.arange(count), pieces


def _batch_sizes(groups: NDArray[Any], rows: int) -> Iterator[int]:
    _, from_end, group = np.unique(groups[::-1], return_index=True, return_inverse=True)
    # A batch may end where every group seen so far has had its last row.
    reach = np.maximum.accumulate((len(groups) - from_end)[group][::-1])
    stops = reach[reach == np.arange(1, len(groups) + 1)]
    start = 0
    while start < len(groups):
        stop = int(stops[min(int(np.searchsorted(stops, start + rows)), len(stops) - 1)])
        yield stop - start
        start = stop
