"""``Trajectories`` in Parquet and Arrow files."""

import base64
import contextlib
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_data.durable import replacing
from llm_data.extras import require
from llm_data.files.arrow import FORMAT_KEY, column_name, format_of, from_arrow, holds_trajectories, table_of
from llm_data.files.writing import Batches, PathLike, each_batch
from llm_data.record.checks import check
from llm_data.record.columns import stored_columns
from llm_data.record.fields import Columns
from llm_data.record.joining import fill_absent
from llm_data.record.selection import select
from llm_data.record.table import AXES, is_extra
from llm_data.record.trajectories import Trajectories

TABLE_SUFFIXES = (".parquet", ".arrow", ".feather")
_ROW_GROUP_ROWS = 4096


def write_trajectories(batches: Batches, path: PathLike) -> int:
    """Write every field to a file, which appears whole or not at all, and return the number of rows.

    Args:
        batches: A batch, a replay buffer, or an iterable of batches with the same extra fields. An optional
            column that some of them lack is absent on their rows.
        path: A name that ends in .parquet or .arrow. A file that is there is replaced.
    """
    path = Path(path)
    is_parquet = _is_parquet(path)
    parts: Iterator[Columns] = _row_groups(batches)
    with replacing(path) as draft:
        first = next(parts)
        parts, layout = itertools.chain([first], parts), _Layout(first, format_of(first))
        for attempt in itertools.count():
            rows, unfit = _write(parts, draft, layout, is_parquet)
            if unfit is None:
                break
            # A file has one schema, so an optional column that first appears now means writing it again.
            written = draft.rename(draft.with_name(f"{attempt}-{path.name}"))
            earlier = map(stored_columns, iter_trajectories(written, rows=_rows_in_a_group(unfit)))
            parts, layout = itertools.chain(earlier, [unfit], parts), _Layout(layout.like | unfit, 2)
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
    if path.suffix.lower() not in TABLE_SUFFIXES:
        return False
    with naming(path):
        return holds_trajectories(
            parquet_file(path).schema_arrow if _is_parquet(path) else open_table(path).schema
        )


def count_trajectories(path: Path) -> int:
    """The file's number of rows, without reading them."""
    with naming(path):
        return int(parquet_file(path).metadata.num_rows if _is_parquet(path) else len(open_table(path)))


def open_table(path: PathLike) -> Any:
    """The file as a ``pyarrow.Table``. An Arrow file is memory-mapped, and a Parquet file is read."""
    pa = require("pyarrow", "files")
    if _is_parquet(Path(path)):
        schema, batches = _parquet_batches(path, _ROW_GROUP_ROWS)
        return pa.Table.from_batches(batches, schema)
    source = pa.memory_map(str(path))
    # pandas writes Arrow's file format, and `datasets` its stream format, under the same suffix.
    is_file = source.read_at(6, 0) == b"ARROW1"
    table = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source).read_all()
    table.validate(full=True)
    return table


def parquet_file(source: PathLike | IO[bytes], **options: Any) -> Any:
    """A reader that streams, and verifies the pages' checksums."""
    reader = require("pyarrow.parquet", "files").ParquetFile
    return reader(source, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True, **options)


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


class _Layout(NamedTuple):
    """What a file's schema is made for."""

    like: Columns
    format: int


def _rows_in_a_group(columns: Columns) -> int:
    """Files are kept once a row group, in a Parquet page, which holds under 2 GiB."""
    return 256 if any(axis.named_by in columns for axis in AXES.values()) else _ROW_GROUP_ROWS


def _row_groups(batches: Batches) -> Iterator[Columns]:
    """The batches in checked pieces, so that no file is written which would be refused."""
    expected, empty = None, None
    for number, batch in enumerate(each_batch(batches)):
        columns = stored_columns(batch)
        if not len(batch):
            empty = columns
            continue
        extras = {(column_name(key), v.dtype, v.shape[1:]) for key, v in columns.items() if is_extra(key)}
        expected = extras if expected is None else expected
        if differing := sorted({name for name, _, _ in extras ^ expected}):
            raise ValueError(f"batch {number} differs from the first in its extra fields {differing}")
        check(columns, format=format_of(columns))
        size = _rows_in_a_group(columns)
        yield from (select(columns, slice(start, start + size)) for start in range(0, len(batch), size))
    if expected is None:
        yield empty or Trajectories.from_lists([], []).columns()


def _write(
    parts: Iterator[Columns], path: Path, layout: _Layout, is_parquet: bool
) -> tuple[int, Columns | None]:
    """Write parts until one needs more than ``layout`` has. Give the number of rows, and that part."""
    schema, rows = table_of(select(layout.like, slice(0, 0))).schema, 0
    schema = schema.with_metadata({FORMAT_KEY: str(layout.format)})
    with _writer(str(path.absolute()), schema, is_parquet) as writer:
        for columns in parts:
            if format_of(columns) > layout.format or not columns.keys() <= layout.like.keys():
                return rows, columns
            table = table_of(fill_absent(columns, layout.like))
            if differing := sorted(field.name for field in set(table.schema) - set(schema)):
                raise ValueError(f"the batches differ in the shape of {differing}")
            if len(table):
                writer.write_table(table)
            rows += len(table)
    return rows, None


def _writer(path: str, schema: Any, is_parquet: bool) -> Any:
    pa = require("pyarrow", "files")
    decoded = pa.schema([field.with_type(_decoded(pa, field.type)) for field in schema], schema.metadata)
    if not is_parquet:
        # Only Arrow's stream format lets each batch have a dictionary of its own.
        return (pa.ipc.new_file if decoded == schema else pa.ipc.new_stream)(path, schema)
    parquet = require("pyarrow.parquet", "files")
    writer = functools.partial(
        parquet.ParquetWriter, path, schema, compression="zstd", write_page_checksum=True
    )
    if decoded == schema:
        return writer()
    # Parquet keeps the dictionary. Readers are told of plain bytes, as few can join lists of dictionaries.
    file = writer(store_schema=False, dictionary_pagesize_limit=2**31 - 1)
    file.add_key_value_metadata({**schema.metadata, "ARROW:schema": base64.b64encode(decoded.serialize())})
    return file


def _decoded(pa: Any, kind: Any) -> Any:
    """The type without dictionary encoding."""
    if pa.types.is_large_list(kind):
        return pa.large_list(_decoded(pa, kind.value_type))
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _parquet_batches(path: PathLike, rows: int) -> tuple[Any, Iterator[Any]]:
    """The file's schema and record batches. Bytes inside lists stay encoded, so each image is read once."""
    leaves = parquet_file(path).schema
    shared = [
        leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY" and leaf.max_repetition_level
    ]
    file = parquet_file(path, read_dictionary=shared)
    if not shared:
        return file.schema_arrow, file.iter_batches(rows)
    groups = (file.iter_batches(rows, [group]) for group in range(file.num_row_groups))
    return file.schema_arrow, itertools.chain.from_iterable(groups)


def _groups_and_pieces(path: Path, rows: int) -> tuple[NDArray[Any], Iterator[Any]]:
    """Each row's group, which is known before any token is read, and the rows as record batches."""
    if _is_parquet(path):
        file = parquet_file(path)
        table, count = file.read(["group_id"]), file.metadata.num_rows
        pieces = _parquet_batches(path, rows)[1]
    else:
        table = open_table(path)
        pieces, count = iter(table.to_batches(rows)), len(table)
    return table["group_id"].to_numpy() if "group_id" in table.column_names else np.arange(count), pieces


def _batch_sizes(groups: NDArray[Any], rows: int) -> Iterator[int]:
    _, from_end, group = np.unique(groups[::-1], return_index=True, return_inverse=True)
    # A batch may end where every group seen so far has had its last row.
    last = np.maximum.accumulate((len(groups) - from_end)[group][::-1])
    stops = last[last == np.arange(1, len(groups) + 1)]
    start = 0
    while start < len(groups):
        stop = int(stops[min(int(np.searchsorted(stops, start + rows)), len(stops) - 1)])
        yield stop - start
        start = stop
