"""``Trajectories`` as an Arrow table with one table row a row. Both are flat values and offsets.

Each column of the record's table is one Arrow column, inside a list for each axis between it and the rows.
What a batch holds once by digest, such as an image's file, is given with each item that names it, so that any
choice of rows is whole. Dictionary encoding keeps one copy of the bytes.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm_data.extras import require
from llm_data.record.checks import check
from llm_data.record.columns import stored_columns
from llm_data.record.fields import Columns, coerce
from llm_data.record.info import Info, info_columns
from llm_data.record.table import AXES, COLUMNS, OFFSETS, PARTS, axis_of, is_extra, is_optional
from llm_data.record.trajectories import Trajectories

_EXTRA_PREFIXES = {"rows.extra.": "extra_", "turns.extra.": "turn_extra_", "tokens.extra.": "token_extra_"}
_ORIGINAL_DTYPE = b"torch_dtype"
FORMAT_KEY = b"llm_data_format"
_INFO = "info.data"

Chunks = list[Any]
"""An Arrow column's arrays. They are never joined in Arrow, whose plain lists end at 2**31 values."""


def to_arrow(batch: Trajectories) -> Any:
    """The batch as a ``pyarrow.Table``, which shares the memory of its numbers.

    Row fields keep their names, and token fields are lists under theirs. Turn fields are lists such as
    ``turn_role``, users' fields begin with ``extra_``, ``turn_extra_`` or ``token_extra_``, and ``info``
    is JSON text. An optional column begins with its axis, as ``token_routes`` and ``support_ids`` do.

    Args:
        batch: The rows, on any device.
    """
    return table_of({key: values.detach().cpu() for key, values in stored_columns(batch).items()})


def table_of(columns: Columns) -> Any:
    """``to_arrow``, of columns on the CPU."""
    pa = require("pyarrow", "files")
    declared = [key for key in COLUMNS if key in columns and key != _INFO and not _is_digest(key)]
    fields, arrays = [], []
    for key in (*declared, *sorted(key for key in columns if key not in COLUMNS and key not in OFFSETS)):
        values = columns[key]
        # Few readers know floats narrower than 32 bits. Widening is exact, and reading undoes it.
        is_narrow = values.is_floating_point() and values.itemsize < 4
        arrays.append(_by_row(pa, columns, key, values.float() if is_narrow else values))
        metadata = {_ORIGINAL_DTYPE: str(values.dtype).removeprefix("torch.")} if is_narrow else None
        fields.append(pa.field(column_name(key), arrays[-1].type, metadata=metadata))
    schema = pa.schema([*fields, pa.field("info", pa.large_string())], {FORMAT_KEY: str(format_of(columns))})
    return pa.Table.from_arrays([*arrays, _info_array(pa, columns)], schema=schema)


def format_of(columns: Columns) -> int:
    """The lowest format that holds these columns. Format 1 has no optional column or NaN temperature."""
    if any(key in COLUMNS and is_optional(key) for key in columns):
        return 2
    return 2 if np.isnan(columns["rows.log_prob_temperature"].numpy()).any() else 1


def from_arrow(table: Any) -> Trajectories:
    """The checked inverse of ``to_arrow``.

    Args:
        table: A ``pyarrow.Table``, a pandas frame or a DuckDB result. Only the columns ``ids`` and ``mask``
            are required, and those with names that ``to_arrow`` never gives are ignored.
    """
    pa = require("pyarrow", "files")
    table = pa.table(table)
    # Other tools drop the metadata, and what they leave is read as the present format.
    if (version := (table.schema.metadata or {}).get(FORMAT_KEY, b"2")) not in (b"1", b"2"):
        raise ValueError(f"the table has format {version.decode()}, which needs a newer llm-data")
    if not holds_trajectories(table.schema):
        raise ValueError(f"trajectories need the columns 'ids' and 'mask'; these are {table.column_names}")
    columns = _read_table(pa, table)
    if any(key not in columns and not is_optional(key) for key in COLUMNS):
        columns = _completed(columns)
    check(columns, format=int(version))
    return Trajectories.from_columns(columns)


def holds_trajectories(schema: Any) -> bool:
    """Whether a table with this schema is one of trajectories, as opposed to one of conversations."""
    return {"ids", "mask"} <= set(schema.names)


def column_name(key: str) -> str:
    """A column's name in a table. It has no dot, which SQL would read as struct access."""
    axis, _, name = key.partition(".")
    if key not in COLUMNS:
        return _EXTRA_PREFIXES[f"{axis}.extra."] + name.removeprefix("extra.")
    if axis in ("rows", "tokens") and not COLUMNS[key].optional:
        return name
    return "info" if key == _INFO else f"{axis.removesuffix('s')}_{name}"


def _is_digest(key: str) -> bool:
    """Whether this is the digest of an axis by digest, which the column that names its items gives too."""
    return key.endswith(".digest") and bool(AXES[axis_of(key)].named_by)


def _is_bytes(key: str) -> bool:
    """Whether this column is the content of files."""
    parent = AXES[axis_of(key)].parent
    is_file = bool(parent and AXES[parent].named_by)
    return is_file and COLUMNS[key].dtype == torch.uint8 and COLUMNS[key].shape == ()


def _by_row(pa: Any, columns: Columns, key: str, values: Tensor) -> Any:
    """One entry a row: ``values`` inside a list for each axis above it."""
    if values.is_complex() or 0 in values.shape[1:]:
        raise ValueError(f"{key} is {values.dtype} {list(values.shape)}, which Arrow files cannot hold")
    array = pa.array(values.reshape(-1).numpy())
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    name = axis_of(key)
    while name != "rows":
        axis = AXES[name]
        if not axis.named_by:
            array, name = pa.LargeListArray.from_arrays(columns[axis.offsets].numpy(), array), axis.parent
            continue
        items = np.searchsorted(columns[f"{name}.digest"].numpy(), columns[axis.named_by].numpy())
        if _is_bytes(key):
            buffers = [None, array.buffers()[1], array.values.buffers()[1]]
            files = pa.Array.from_buffers(pa.large_binary(), len(array), buffers)
            array = pa.DictionaryArray.from_arrays(items.astype(np.int32), files)
        else:
            array = array.take(items)
        name = axis_of(axis.named_by)
    return array


def _info_array(pa: Any, columns: Columns) -> Any:
    offsets, data = columns["info.offsets"].contiguous().numpy(), columns[_INFO].numpy()
    present = pa.array(np.diff(offsets) > 0).buffers()[1]
    array = pa.LargeStringArray.from_buffers(
        len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data), present
    )
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:  # stores of format 1 may hold lone surrogates unescaped
        return _info_array(pa, info_columns(Info(columns[_INFO], columns["info.offsets"]), len(array)))
    return array


def _read_table(pa: Any, table: Any) -> Columns:
    declared = {column_name(key): key for key, column in COLUMNS.items() if column.stored}
    found = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        if key := declared.get(field.name) or _extra_key(field.name):
            found[key] = field, column.chunks or [pa.array([], field.type)]
    columns: Columns = {}
    # In the table's order, since reading files needs the digests that name them.
    for key in [key for key in COLUMNS if key in found] + [key for key in found if key not in COLUMNS]:
        field, chunks = found[key]
        try:
            if key == _INFO:
                columns |= _read_info(pa, chunks)
            elif not _is_digest(key):
                _read_column(pa, columns, key, field, chunks)
        except (ValueError, TypeError) as error:
            raise ValueError(f"column {field.name!r}: {error}") from None
    return columns


def _extra_key(name: str) -> str | None:
    prefixes = _EXTRA_PREFIXES.items()
    return next((key + name.removeprefix(start) for key, start in prefixes if name.startswith(start)), None)


def _read_column(pa: Any, columns: Columns, key: str, field: Any, chunks: Chunks) -> None:
    """Add a column's values to ``columns``, with the offsets of its axes."""
    chunks = _items(pa, columns, axis_of(key), chunks, key)
    column = COLUMNS.get(key)
    shape = [sum(map(len, chunks))]
    while hasattr(chunks[0], "value_lengths"):
        sizes = np.unique(_lengths(chunks))
        if len(sizes) > 1:
            raise ValueError("its entries differ in shape")
        shape.append(sizes[0] if len(sizes) else getattr(chunks[0].type, "list_size", 0))
        chunks = [chunk.flatten() for chunk in chunks]
    if column and not shape[0] and not (len(shape) == len(column.shape) + 1 and all(shape[1:])):
        shape = [0, *(size or 1 for size in column.shape)]  # other tools keep no shape for an empty column
    values = torch.from_numpy(_numbers(pa, chunks)).reshape(shape)
    if column:
        columns[key] = coerce(values, column.dtype, "it")
    else:
        original = getattr(torch, (field.metadata or {}).get(_ORIGINAL_DTYPE, b"").decode(), None)
        columns[key] = values.to(original) if isinstance(original, torch.dtype) else values


def _items(pa: Any, columns: Columns, name: str, chunks: Chunks, key: str) -> Chunks:
    """From one entry a row to one for each item of the axis ``name``, which is recorded in ``columns``."""
    if name == "rows":
        return chunks
    axis = AXES[name]
    chunks = _items(pa, columns, axis.parent or axis_of(axis.named_by), chunks, key)
    if axis.named_by:
        if axis.named_by not in columns or len(columns[axis.named_by]) != sum(map(len, chunks)):
            raise ValueError(f"it needs the column {column_name(axis.named_by)!r}")
        digests, firsts = np.unique(columns[axis.named_by].numpy(), return_index=True)
        columns[f"{name}.digest"] = torch.from_numpy(digests)
        named = pa.chunked_array(chunks)
        if _is_bytes(key):
            files = [np.frombuffer(named[first].as_py() or b"", np.uint8) for first in firsts.tolist()]
            return [pa.array(files, pa.large_list(pa.uint8()))]
        return named.take(firsts).chunks or [chunks[0][:0]]
    offsets = np.concatenate([[0], _lengths(chunks).cumsum()])
    known = columns.setdefault(axis.offsets, torch.from_numpy(offsets)).numpy()
    if (differs := known != offsets).any():
        item = AXES[axis.parent].item
        raise ValueError(f"{item} {differs.argmax() - 1} differs in length from the other columns")
    return [chunk.flatten() if hasattr(chunk, "value_lengths") else chunk[:0] for chunk in chunks]


def _lengths(chunks: Chunks) -> NDArray[np.int64]:
    if not hasattr(chunks[0], "value_lengths"):
        if any(chunk.null_count < len(chunk) for chunk in chunks):
            raise ValueError(f"it must hold lists, not {chunks[0].type}")
        return np.zeros(sum(map(len, chunks)), np.int64)
    lengths = [chunk.value_lengths() for chunk in chunks]
    return np.concatenate(
        [(n.fill_null(0) if n.null_count else n).to_numpy() for n in lengths], dtype=np.int64
    )


def _numbers(pa: Any, chunks: Chunks) -> NDArray[Any]:
    kind = chunks[0].type
    if pa.types.is_null(kind):
        return np.full(sum(map(len, chunks)), np.nan, np.float32)
    # Tools that have no NaN write null, which NumPy reads as NaN again. Integers have no such value.
    if any(chunk.null_count for chunk in chunks) and not pa.types.is_floating(kind):
        raise ValueError("it holds nulls")
    if len(chunks) == 1:
        array: NDArray[Any] = chunks[0].to_numpy(zero_copy_only=False, writable=True)
        return array
    return np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in chunks])


def _read_info(pa: Any, chunks: Chunks) -> Columns:
    try:
        array = pa.chunked_array(chunks).cast(pa.large_string()).combine_chunks().fill_null("")
    except pa.ArrowNotImplementedError:
        raise ValueError(f"it must hold JSON text, not {chunks[0].type}") from None
    _, bounds, data = array.buffers()
    offsets = np.frombuffer(bounds, np.int64, len(array) + 1, 8 * array.offset)
    return {
        "info.offsets": torch.from_numpy(offsets - offsets[0]),
        _INFO: torch.from_numpy(np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]].copy()),
    }


def _completed(columns: Columns) -> Columns:
    """Defaults for the columns that another tool dropped."""
    parts: dict[str, Columns] = {part: {} for part in PARTS}
    for key, values in columns.items():
        part, _, name = key.partition(".")
        if part in parts and (is_extra(key) or not is_optional(key)):
            parts[part][name] = values
    tokens = parts["tokens"]
    batch = Trajectories.from_flat(
        tokens["ids"],
        columns["offsets"],
        tokens["mask"],
        tokens.get("log_probs"),
        version=tokens.get("version"),
        rows=parts["rows"],
        turns=parts["turns"] or None,
        turn_offsets=columns.get("turn_offsets"),
    )
    return batch.columns() | columns
