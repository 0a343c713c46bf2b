"""``Trajectories`` as an Arrow table with one table row a row. Both are flat values and offsets."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm_data.extras import require
from llm_data.record.fields import DTYPES, FIELDS, OFFSETS, RAGGED, Columns
from llm_data.record.trajectories import Trajectories

# Names without dots, which SQL would read as struct access.
_NAMES = {
    f"{part}.{name}": f"turn_{name}" if part == "turns" else name for part in FIELDS for name in FIELDS[part]
}
_EXTRA_PREFIXES = {"rows.extra.": "extra_", "turns.extra.": "turn_extra_", "tokens.extra.": "token_extra_"}
_ORIGINAL_DTYPE = b"torch_dtype"
_FORMAT_KEY, _FORMAT = b"llm_data_format", b"1"


def to_arrow(batch: Trajectories) -> Any:
    """The batch as a ``pyarrow.Table``, which shares the memory of its numbers.

    Row fields keep their names, and token fields are lists under theirs. Turn fields are lists such as
    ``turn_role``, users' fields begin with ``extra_``, ``turn_extra_`` or ``token_extra_``, and ``info``
    is JSON text.

    Args:
        batch: The rows, on any device.
    """
    pa = require("pyarrow", "files")
    columns = batch.detach().cpu().columns()
    extras = sorted(key for key in columns if key not in DTYPES)
    fields, arrays = [], []
    for key in (*_NAMES, *extras):
        values, part = columns[key], key.partition(".")[0]
        # Few readers know floats narrower than 32 bits. Widening is exact, and reading undoes it.
        is_narrow = values.is_floating_point() and values.itemsize < 4
        array = _nested(pa, values.float() if is_narrow else values, key)
        if part in RAGGED:
            array = pa.LargeListArray.from_arrays(columns[RAGGED[part]].numpy(), array)
        metadata = {_ORIGINAL_DTYPE: str(values.dtype).removeprefix("torch.")} if is_narrow else None
        fields.append(pa.field(_name_of(key), array.type, metadata=metadata))
        arrays.append(array)
    schema = pa.schema([*fields, pa.field("info", pa.large_string())], {_FORMAT_KEY: _FORMAT})
    return pa.Table.from_arrays([*arrays, _info_array(pa, columns)], schema=schema)


def from_arrow(table: Any) -> Trajectories:
    """The checked inverse of ``to_arrow``.

    Args:
        table: A ``pyarrow.Table``, a pandas frame or a DuckDB result. Only the columns ``ids`` and ``mask``
            are required, and those with names that ``to_arrow`` never gives are ignored.
    """
    pa = require("pyarrow", "files")
    table = pa.table(table)
    # Other tools drop the metadata, and what they leave is read as the present format.
    if (found := (table.schema.metadata or {}).get(_FORMAT_KEY, _FORMAT)) != _FORMAT:
        raise ValueError(f"the table has format {found.decode()}, which needs a newer llm-data")
    if not holds_trajectories(table.schema):
        raise ValueError(f"trajectories need the columns 'ids' and 'mask'; these are {table.column_names}")
    columns: Columns = {}
    for field, chunks in zip(table.schema, table.columns, strict=True):
        if key := _key_of(field.name):
            try:
                _read_column(columns, key, field, chunks.combine_chunks())
            except (ValueError, TypeError) as error:
                raise ValueError(f"column {field.name!r}: {error}") from None
    info = _info_columns(pa, table["info"]) if "info" in table.column_names else {}
    if not DTYPES.keys() <= columns.keys() | info.keys() or any(
        columns[key].dtype != DTYPES[key] for key in _NAMES
    ):
        columns = _completed(columns)
    batch = Trajectories.from_columns(columns | info)
    batch.validate()
    return batch


def holds_trajectories(schema: Any) -> bool:
    """Whether a table with this schema is one of trajectories, as opposed to one of conversations."""
    return {"ids", "mask"} <= set(schema.names)


def _name_of(key: str) -> str:
    start, extra, name = key.partition(".extra.")
    return _NAMES.get(key) or _EXTRA_PREFIXES[start + extra] + name


def _key_of(name: str) -> str | None:
    for key, prefix in _EXTRA_PREFIXES.items():
        if name.startswith(prefix):
            return key + name.removeprefix(prefix)
    return next((key for key, known in _NAMES.items() if known == name), None)


def _nested(pa: Any, values: Tensor, key: str) -> Any:
    """[N, a, b] as N lists of a lists of b."""
    if values.is_complex() or 0 in values.shape[1:]:
        raise ValueError(f"{key} is {values.dtype} {list(values.shape)}, which Arrow files cannot hold")
    array = pa.array(values.reshape(-1).numpy())
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _info_array(pa: Any, columns: Columns) -> Any:
    offsets, data = columns["info.offsets"].contiguous().numpy(), columns["info.data"].numpy()
    present = pa.array(np.diff(offsets) > 0).buffers()[1]
    array = pa.LargeStringArray.from_buffers(
        len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data), present
    )
    try:
        array.validate(full=True)
    except pa.ArrowInvalid as error:
        raise ValueError(f"info holds text that is not valid Unicode: {error}") from None
    return array


def _read_column(columns: Columns, key: str, field: Any, array: Any) -> None:
    """Add a column's values to ``columns``, and its offsets if it is the first of its part."""
    if offsets_key := RAGGED.get(key.partition(".")[0]):
        offsets = torch.from_numpy(np.concatenate([[0], _lengths(array).cumsum()]))
        if (differs := columns.setdefault(offsets_key, offsets) != offsets).any():
            raise ValueError(f"row {int(differs.nonzero()[0]) - 1} differs in length from the other columns")
        array = array.flatten()
    shape = [len(array)]
    while hasattr(array, "value_lengths"):
        sizes = np.unique(_lengths(array))
        if len(sizes) > 1:
            raise ValueError("its entries differ in shape")
        shape.append(sizes[0] if len(sizes) else getattr(array.type, "list_size", 0))
        array = array.flatten()
    # Tools that have no NaN write null, which NumPy reads as NaN again. Integers have no such value.
    if array.null_count and str(array.type) not in ("float", "double", "null"):
        raise ValueError("it holds nulls")
    numbers = array.cast("float32") if str(array.type) == "null" else array
    values = torch.from_numpy(numbers.to_numpy(zero_copy_only=False, writable=True)).reshape(shape)
    original = getattr(torch, (field.metadata or {}).get(_ORIGINAL_DTYPE, b"").decode(), None)
    columns[key] = values.to(original) if isinstance(original, torch.dtype) else values


def _lengths(array: Any) -> Any:
    if not hasattr(array, "value_lengths"):
        raise ValueError(f"it must hold lists, not {array.type}")
    return array.value_lengths().fill_null(0).to_numpy().astype(np.int64)


def _info_columns(pa: Any, chunks: Any) -> Columns:
    try:
        array = chunks.cast(pa.large_string()).combine_chunks().fill_null("")
    except pa.ArrowNotImplementedError:
        raise ValueError(f"column 'info': it must hold JSON text, not {chunks.type}") from None
    _, bounds, data = array.buffers()
    offsets = np.frombuffer(bounds, np.int64, len(array) + 1, 8 * array.offset)
    return {
        "info.offsets": torch.from_numpy(offsets - offsets[0]),
        "info.data": torch.from_numpy(np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]].copy()),
    }


def _completed(columns: Columns) -> Columns:
    """Defaults for the columns that another tool dropped, and the right types for those that it widened."""
    parts: dict[str, Columns] = {part: {} for part in FIELDS}
    for key in columns.keys() - OFFSETS:
        part, _, name = key.partition(".")
        parts[part][name] = columns[key]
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
    return columns | batch.columns()
