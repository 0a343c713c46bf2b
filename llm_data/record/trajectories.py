"""``Trajectories``: rollouts as flat values and offsets, with no padding.

The invariants:

1. The ids are the record. A row is exactly what the model saw and sampled; text is derived from it.
2. Slot i describes token i: ``log_probs[i]`` belongs to ``ids[i]``, given the row's earlier ids.
3. The mask says who wrote the token. It is true for the policy's tokens, a sampled stop token included,
   and only an explicit selection narrows it. Lengths come from offsets, never from a pad id.
4. Absent is not zero. Log-probs are 0 where the mask is false. A policy token with no recorded log-prob,
   and an unscored reward, are NaN.
5. Log-probs say what they mean. A row records how it was sampled and, apart from that, the temperature
   and truncation that its log-probs reflect.
6. An episode may be several rows. They are ordered and share one reward, and each token that the episode
   sampled is masked true in exactly one of them. A branch is an episode of its own, with a parent.
7. Only the chosen token's log-prob is kept, never the vocabulary's.
8. Groups never merge or split by accident: ids are unique across calls, workers and restarts.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import entry_points
from itertools import accumulate, pairwise
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from tensordict import TensorClass, TensorDict
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from llm_data.arguments import require_type
from llm_data.kernels.ragged import row_index
from llm_data.record import building, checks, inherited, padded, selection
from llm_data.record.fields import DTYPES, Columns, coerce
from llm_data.record.info import Info, info_columns
from llm_data.record.padded import LLMData, LLMInput, LLMOutput, Side
from llm_data.record.parts import (
    PARTS,
    Rows,
    Tokens,
    Turns,
    entries_of,
    is_castable,
    part_columns,
    plain,
    wrap,
)
from llm_data.record.saved import load_saved, write_saved
from llm_data.record.summary import summarize

_SCALAR = torch.Size([])
_OWN_COLUMNS = {
    "offsets": "offsets",
    "turn_offsets": "turn_offsets",
    "info_data": "info.data",
    "info_offsets": "info.offsets",
}


class Trajectories(TensorClass, tensor_only=True, skip_post_init_on_rebuild=True, cast_filter=is_castable):
    """A batch of rows of any length. Make one with ``from_lists`` or ``from_flat``."""

    offsets: Tensor
    """[B + 1]: row b is ``tokens[offsets[b] : offsets[b + 1]]``."""
    turn_offsets: Tensor
    """[B + 1]: the same for ``turns``."""
    rows: Rows
    turns: Turns
    tokens: Tokens
    info_data: Tensor
    """The bytes behind ``info``."""
    info_offsets: Tensor
    totals: TensorDict
    """On a micro-batch, the whole batch's loss denominators. Indexing and ``cat`` drop them."""

    def __post_init__(self) -> None:
        self.validate()
        vars(self).update(vars(self.copy()))  # gives each part its length and its ``extra``

    # Making a batch

    @classmethod
    def from_lists(
        cls,
        ids: Sequence[Sequence[int]],
        mask: Sequence[Sequence[bool]],
        log_probs: Sequence[Sequence[float] | None] | None = None,
        reward: Sequence[float | None] | None = None,
        group: Sequence[Hashable] | None = None,
        *,
        info: Iterable[Any] | None = None,
    ) -> Self:
        """A batch from one entry a row. Each row is an episode, and each run of its mask is a turn.

        Rows with the same ``group`` label form a group. Labels mean nothing outside this call, so two
        batches never share a group by chance. Without labels, each row is a group of its own.
        """
        offsets, tokens = building.flatten_rows(ids, mask, log_probs)
        rows = building.row_fields(reward, group, len(ids))
        return cls.from_flat(
            tokens["ids"], offsets, tokens["mask"], tokens.get("log_probs"), rows=rows, info=info
        )

    @classmethod
    def from_flat(
        cls,
        ids: Any,
        offsets: Any,
        mask: Any,
        log_probs: Any = None,
        version: Any = None,
        *,
        rows: Mapping[str, Any] | None = None,
        turns: Mapping[str, Any] | None = None,
        turn_offsets: Any = None,
        info: Iterable[Any] | None = None,
    ) -> Self:
        """A batch from flat lists, arrays or tensors, on the device of ``ids``.

        ``rows`` and ``turns`` give fields by name, users' own as "extra.name". A scalar fills its column.
        """
        tokens = {"ids": ids, "mask": mask, "log_probs": log_probs, "version": version}
        columns = building.flat_columns(offsets, tokens, rows or {}, turns, turn_offsets, info)
        checks.check(columns)
        device = ids.device if isinstance(ids, Tensor) else "cpu"
        return cls.from_columns({key: values.to(device) for key, values in columns.items()})

    @classmethod
    def from_padded(
        cls,
        data: LLMInput | LLMOutput,
        reward: Sequence[float | None] | None = None,
        group: Sequence[Hashable] | None = None,
    ) -> Self:
        """A batch from padded tensors. Their masks or unpadded lists say where rows end."""
        rows = building.row_fields(reward, group, len(data.tokens))
        fields: dict[str, Any] = padded.unpadded_fields(data)
        return cls.from_flat(**fields, rows=rows)

    @classmethod
    def from_jagged(
        cls,
        ids: Tensor,
        mask: Tensor,
        log_probs: Tensor | None = None,
        reward: Sequence[float | None] | None = None,
        group: Sequence[Hashable] | None = None,
    ) -> Self:
        """A batch from nested tensors."""
        split = None if log_probs is None else log_probs.unbind()
        rows: Any = (ids.unbind(), mask.unbind(), split)
        return cls.from_lists(rows[0], rows[1], rows[2], reward, group).to(ids.device)

    @classmethod
    def from_columns(cls, columns: Columns, totals: Mapping[str, Tensor] | None = None) -> Self:
        """The inverse of ``columns``. It copies and checks nothing: call ``validate`` on outside data."""
        device = columns["offsets"].device
        fields: dict[str, dict[str, Any]] = {"rows": {}, "turns": {}, "tokens": {}}
        extras: dict[str, Columns] = {"rows": {}, "turns": {}, "tokens": {}}
        for key, values in columns.items():
            part, _, name = key.partition(".")
            if part in fields:
                (fields if key in DTYPES else extras)[part][name.removeprefix("extra.")] = values
        entries: dict[str, Any] = {name: columns[key] for name, key in _OWN_COLUMNS.items()}
        for part, first in (("rows", "reward"), ("turns", "role"), ("tokens", "ids")):
            size = fields[part][first].shape
            fields[part]["extra"] = plain(extras[part], size, device)
            entries[part] = wrap(PARTS[part], fields[part], size, device)
        entries["totals"] = plain(dict(totals or {}), _SCALAR, device)
        return wrap(cls, entries, _SCALAR, device)

    @classmethod
    def cat(cls, batches: Iterable["Trajectories"], dim: int = 0) -> Self:
        """The batches' rows, in order. They must have the same extra fields."""
        _check_dim(dim)
        return cls.from_columns(selection.concatenate([batch.columns() for batch in batches]))

    @classmethod
    def load(cls, path: str | PathLike[str], device: torch.device | str | None = None) -> Self:
        """Open what ``save`` or ``memmap`` wrote. Nothing is unpickled, and no edit reaches the files."""
        return load_saved(cls, Path(path))._map(lambda key, values: values.as_subclass(Tensor).to(device))

    load_memmap = load  # type: ignore[assignment]

    def save(self, prefix: str | PathLike[str], **options: Any) -> Self:
        """Write a folder, and give the batch as loaded from it. ``options`` are those of ``memmap``.

        An earlier save there is replaced only once this one is whole. What was loaded from it stays as it is.
        """
        write_saved(self, Path(prefix), options)
        return self.load(prefix)

    # Reading it

    def columns(self) -> Columns:
        """Every field in one flat dict, with keys such as "rows.reward" and "tokens.extra.values"."""
        entries = entries_of(self)
        columns = {key: entries[name] for name, key in _OWN_COLUMNS.items() if name in entries}
        for part in PARTS:
            columns |= part_columns(part, entries[part]) if part in entries else {}
        return columns

    def validate(self) -> None:
        """Raise ValueError, naming the field and the row, if an edit has broken an invariant."""
        checks.check(self.columns())

    @property
    def lengths(self) -> Tensor:
        """[B]: each row's number of tokens."""
        return self.offsets.diff()

    @property
    def info(self) -> Info:
        """One string or JSON value a row, None by default. Assign a list to set them."""
        return Info(self.info_data, self.info_offsets)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "info":
            data, offsets = info_columns(value, len(self)).values()
            vars(self)["_tensordict"].update({"info_data": data, "info_offsets": offsets})
        elif name.startswith("_"):
            object.__setattr__(self, name, value)
        elif name == "totals" or name in Trajectories.__annotations__.keys() - entries_of(self):  # __init__
            vars(self)["_tensordict"].set(name, value)
        else:
            raise AttributeError(
                f"Cannot set {name} on Trajectories. Set a part's field (batch.rows.advantage = ...), "
                "one of your own (batch.tokens.extra['name'] = ...), or batch.info."
            )

    def to_lists(self) -> dict[str, list[Any]]:
        """The five arguments of ``from_lists``, as plain lists. ``group`` holds the groups' ids."""
        return building.row_lists(self.columns())

    def per_token(self, values: Tensor) -> Tensor:
        """Spread one value a row, [B, ...], over the rows' tokens, [T, ...]."""
        _check_length("per_token", values, len(self), "row")
        return values.index_select(0, row_index(self.offsets, len(self.tokens.ids)))

    def pad(self, values: Tensor, fill: float = 0, side: Side = "right") -> Tensor:
        """Lay one value a token, [T, ...], out as [B, longest, ...]. Differentiable."""
        _check_length("pad", values, len(self.tokens.ids), "token")
        return padded.spread(values, padded.real_slots(self.lengths, side), fill)

    def unpad(self, values: Tensor, side: Side = "right") -> Tensor:
        """The inverse of ``pad``."""
        real = padded.real_slots(self.lengths, side)
        if values.shape[:2] != real.shape:
            raise ValueError(f"unpad needs shape {list(real.shape)}, not {list(values.shape)}")
        return values[real]

    def to_padded(self, pad_id: int, side: Side = "right") -> LLMData:
        """Whole rows as ``tokens``, with ``attention_mask``, ``response_mask`` and ``log_probs``."""
        if pad_id is None:
            raise ValueError("pad_id is None. Any id will do, such as the tokenizer's eos_token_id.")
        real = padded.real_slots(self.lengths, side)
        return LLMData(
            tokens=padded.spread(self.tokens.ids, real, pad_id),
            attention_mask=real,
            response_mask=padded.spread(self.tokens.mask, real, False),
            log_probs=padded.spread(self.tokens.log_probs, real, 0.0),
            batch_size=[len(self)],
        )

    def to_jagged(self, values: Tensor | None = None) -> Tensor:
        """One value a token (the ids by default) as a jagged tensor, with no copy."""
        values = self.tokens.ids if values is None else values
        _check_length("to_jagged", values, len(self.tokens.ids), "token")
        # Without the longest length, torch would later pad such a tensor to the total token count.
        longest = int(self.lengths.max()) if len(self) else 0
        return torch.nested.nested_tensor_from_jagged(values, self.offsets, max_seqlen=longest)

    def __repr__(self) -> str:
        return summarize(self.columns())

    def _repr_html_(self) -> str | None:
        """The viewer, for notebooks. It is a plugin, because its package is built on this one."""
        plugin = next(iter(entry_points(group="llm_data", name="view")), None)
        return str(plugin.load()(self)._repr_html_()) if plugin and self else None

    def __eq__(self, other: object) -> bool:
        """True if every field is the same, ids included. NaN equals NaN."""
        if not isinstance(other, Trajectories):
            return False
        ours, theirs = self.columns(), other.columns()
        return ours.keys() == theirs.keys() and all(_same(ours[key], theirs[key]) for key in ours)

    def __ne__(self, other: object) -> bool:
        return not self == other

    # Choosing rows

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __bool__(self) -> bool:
        return len(self) > 0

    def __getitem__(self, index: Any) -> Self:
        """The chosen rows, as a batch. An integer or a plain slice gives a view that copies no tokens."""
        return self.from_columns(selection.select(self.columns(), index))

    __getitems__ = __getitem__

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Views of ``sizes`` rows each, as ``torch.split`` gives."""
        _check_dim(dim)
        counts = map(len, self.rows.reward.split(sizes))
        return tuple(self[start:stop] for start, stop in pairwise(accumulate(counts, initial=0)))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """At most ``chunks`` views, as ``torch.chunk`` gives."""
        return self.split([len(rows) for rows in self.rows.reward.chunk(chunks)], dim)

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        _check_dim(dim)
        return tuple(self[row] for row in range(len(self)))

    def micro_batches(self, max_tokens: int, **options: Any) -> list["Trajectories"]:
        """Cut the batch into pieces of at most ``max_tokens``, counting each shared prefix once.

        Each piece carries the whole batch's loss denominators, so their gradients add up to the batch's.
        """
        from llm_data.scoring.micro_batches import micro_batches

        return micro_batches(self, max_tokens, **options)

    def with_mask(self, keep: Tensor) -> Self:
        """The same rows, training only the policy's tokens where ``keep``, [T], is true."""
        keep = coerce(keep, torch.bool, "keep").to(self.offsets.device)
        _check_length("with_mask", keep, len(self.tokens.ids), "token")
        columns, mask = self.columns(), self.tokens.mask & keep
        columns["tokens.mask"] = mask
        columns["tokens.log_probs"] = torch.where(mask, self.tokens.log_probs, 0.0)
        columns["tokens.version"] = torch.where(mask, self.tokens.version, -1)
        return self.from_columns(columns)

    # Copying and moving

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move to a device, as ``Tensor.to`` does. A dtype applies only to floating-point extra fields."""
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)

        def move(key: str, values: Tensor) -> Tensor:
            cast = dtype if ".extra." in key and values.is_floating_point() else None
            return values.to(device, cast, non_blocking)

        return self._map(move)

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: int | None = None) -> Self:
        return self.to("cuda" if device is None else device)

    def pin_memory(self) -> Self:
        return self._map(lambda key, values: values.pin_memory())

    def clone(self, recurse: bool = True) -> Self:
        """A copy. With ``recurse=False`` it shares the tensors, but takes assignments of its own."""
        return self._map(lambda key, values: values.clone() if recurse else values)

    def copy(self) -> Self:
        return self.clone(recurse=False)

    def detach(self) -> Self:
        return self._map(lambda key, values: values.detach())

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling a view would take the whole tensor that it looks into.
        own = self._map(lambda key, v: v.clone() if v.untyped_storage().nbytes() > v.nbytes else v)
        return _rebuild, (own.columns(), entries_of(own.totals))

    def _map(self, change: Callable[[str, Tensor], Tensor]) -> Self:
        totals = {} if self.totals is None else entries_of(self.totals)
        return self.from_columns(
            {key: change(key, values) for key, values in self.columns().items()},
            {key: change("totals", values) for key, values in totals.items()},
        )

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = {"concat": "cat", "concatenate": "cat"}.get(func.__name__, func.__name__)
        if name not in ("cat", "split", "chunk", "unbind", "clone"):
            inherited.refuse(f"torch.{name}")
        return getattr(cls, name)(*args, **(kwargs or {}))


def require_batch(batch: object) -> None:
    require_type("batch", batch, Trajectories, "Trajectories, as from a collector or Trajectories.from_lists")


def _rebuild(columns: Columns, totals: Columns) -> Trajectories:
    return Trajectories.from_columns(columns, totals)


def _collate(batch: Any, *, collate_fn_map: Any = None) -> Trajectories:
    return batch if isinstance(batch, Trajectories) else Trajectories.cat(batch)


def _same(a: Tensor, b: Tensor) -> bool:
    alike = (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device)
    return alike and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _check_dim(dim: int) -> None:
    if dim != 0:
        raise ValueError(f"Trajectories have only rows, dim 0, and no dim {dim}")


def _check_length(method: str, values: Tensor, length: int, unit: str) -> None:
    if values.shape[:1] != (length,):
        raise ValueError(f"{method} needs one value a {unit}, [{length}, ...], not {list(values.shape)}")


inherited.forbid_unsafe(Trajectories, inherited.defined_in(Trajectories, __name__))
default_collate_fn_map[Trajectories] = _collate
