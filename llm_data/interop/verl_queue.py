"""To and from the TransferQueue through which verl's default trainer passes its rollouts.

The queue holds a row unpadded, under the key ``{uid}_{episode}_{segment}``. A prompt has an entry of its own
under its ``uid``, and the trainer draws its rows once that entry is tagged as finished.
"""

import importlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict
from torch import Tensor

from llm_data.interop.prompt_response import CARRIED
from llm_data.interop.verl import read_columns, to_verl
from llm_data.interop.verl_images import with_verls_images
from llm_data.models.padded_images import TOKEN_TYPES
from llm_data.record.fields import new_ids
from llm_data.record.padded import spread
from llm_data.record.refusals import refuse_rows
from llm_data.record.selection import rows_by
from llm_data.record.trajectories import Trajectories

_TENSORS = "tensors"  # in a row's carried object, the tensors that a DataProto has as entries of its own


def to_verl_queue(batch: Trajectories, prompts: Any, *, processor: Any = None) -> Any:
    """Put the batch in verl's TransferQueue as the rollouts of ``prompts``, and give their ``KVBatchMeta``.

    Call it from the ``generate_sequences`` of your ``agent_loop_manager_class``. It refuses what ``to_verl``
    does, and unscored rows.

    Args:
        batch: One group for each of ``prompts``, in their order.
        prompts: What verl passed to ``generate_sequences``. Each row gets its prompt's columns.
        processor: As in ``to_verl``.
    """
    queue = importlib.import_module("transfer_queue")
    data, groups = to_verl(batch, pad_id=0, processor=processor), rows_by(batch.rows.group_id)
    refuse_rows(batch.rows.reward.isnan(), "it is unscored, and verl's trainer needs a reward for each row.")
    if len(groups) != len(prompts):
        raise ValueError(f"verl sent {len(prompts)} prompts, and the batch has {len(groups)} groups")
    columns = {name: _values(prompts.get(name), len(prompts)) for name in prompts.keys()}  # noqa: SIM118
    partition = "val" if any(columns.pop("validate", ())) else "train"
    keys, rows, tags = [], [], []
    for at, group in enumerate(groups):
        prompt = {name: values[at] for name, values in columns.items()}
        for episode, row in enumerate(group):
            keys.append(f"{prompt['uid']}_{episode}_0")
            rows.append(_unpadded_row(data, row) | {"session_id": episode} | prompt)
            tags.append(_tag(batch[row], int(prompt["global_steps"])))
    fields = TensorDict({name: _column([row[name] for row in rows]) for name in rows[0]}, [len(rows)])
    written = queue.kv_batch_put(keys=keys, partition_id=partition, fields=fields, tags=tags)
    queue.kv_batch_put(
        keys=columns["uid"], partition_id=partition, tags=[{"status": "finished"}] * len(groups)
    )
    return written


def from_verl_queue(
    meta: Any,
    *,
    log_prob_temperature: float | None = None,
    processor: Any = None,
    images: Sequence[Sequence[Any]] | None = None,
) -> Trajectories:
    """The rows that a ``KVBatchMeta`` names, less the padding rows that verl adds, as a batch.

    Its fields are read as ``from_verl`` reads a ``DataProto``'s. One agent loop's outputs are one episode.

    Args:
        meta: What the steps of verl's trainer pass to each other.
        log_prob_temperature: As in ``from_verl``.
        processor: As in ``from_verl``.
        images: As in ``from_verl``, for the rows that are not padding.
    """
    keys = [key for key, tag in zip(meta.keys, meta.tags, strict=True) if not tag.get("is_padding")]
    data = importlib.import_module("transfer_queue").kv_batch_get(keys=keys, partition_id=meta.partition_id)
    columns = {name: _values(data.get(name), len(keys)) for name in data.keys()}  # noqa: SIM118
    carried = [row[_TENSORS] for row in columns.get(CARRIED, ())]
    if carried:
        columns |= {name: [row[name] for row in carried] for name in carried[0]}
        columns[CARRIED] = [{k: v for k, v in row.items() if k != _TENSORS} for row in columns[CARRIED]]
    prompts, responses = ([len(row) for row in columns[name]] for name in ("prompts", "responses"))
    places = torch.arange(-max(prompts), max(responses))
    real = (places >= -torch.tensor(prompts)[:, None]) & (places < torch.tensor(responses)[:, None])
    layouts = {tuple(responses): real[:, max(prompts) :], tuple(real.sum(1).tolist()): real}
    tensors, others = {"attention_mask": real}, {}
    columns.pop("position_ids", None)
    for name, rows in columns.items():
        lengths = tuple(len(row) if isinstance(row, Tensor) and row.ndim else -1 for row in rows)
        if name.startswith(f"{CARRIED}.rows."):
            tensors[name] = torch.stack(rows)
        elif lengths in layouts:
            tensors[name] = spread(torch.cat(rows), layouts[lengths], 0)
        else:
            others[name] = rows
    batch = read_columns(tensors, others, meta.extra_info or {}, log_prob_temperature, _episodes(keys))
    return batch if carried else with_verls_images(batch, others, processor, images)


def _values(column: Any, count: int) -> list[Any]:
    """One value a row, from an entry of a TensorDict."""
    if isinstance(column, Tensor):
        return list(column.unbind())
    return [column.data] * count if isinstance(column, NonTensorData) else list(column.tolist())


def _column(values: list[Any]) -> Any:
    """The inverse of ``_values``."""
    if not isinstance(values[0], Tensor):
        return NonTensorStack(*map(NonTensorData, values))
    if values[0].ndim:
        return torch.nested.as_nested_tensor(values, layout=torch.jagged)
    return torch.stack(values)


def _unpadded_row(data: Any, row: int) -> dict[str, Any]:
    """One row of ``to_verl``'s result, with the fields that verl's own agent loop puts in the queue."""
    real, width = data.batch["attention_mask"][row].bool().cpu(), data.batch["prompts"].shape[1]
    parts = dict.fromkeys(("responses", "response_mask", "rollout_log_probs", "rm_scores"), real[width:])
    parts["prompts"] = real[:width]
    fields: dict[str, Tensor] = {}
    carried: dict[str, Tensor] = {}
    for name, values in data.batch.exclude("attention_mask", "position_ids").items():
        value = values[row].cpu()
        value = value.clone() if name.startswith(f"{CARRIED}.rows.") else value[parts.get(name, real)]
        (carried if name.startswith(CARRIED) else fields)[name] = value
    pixels = data.non_tensor_batch["multi_modal_inputs"][row]
    return fields | {
        "position_ids": data.batch["position_ids"][row].cpu()[..., real],
        "loss_mask": fields["response_mask"],
        "num_turns": int(data.non_tensor_batch["__num_turns__"][row]),
        "multi_modal_inputs": {k: v[:, real] if k in TOKEN_TYPES else v for k, v in pixels.items()},
        "extra_fields": {},
        CARRIED: data.non_tensor_batch[CARRIED][row] | {_TENSORS: carried},
    }


def _tag(row: Trajectories, step: int) -> dict[str, Any]:
    """verl balances ranks and measures staleness by this tag. At ``step``, its version is ``step - 1``."""
    versions = row.tokens.version[row.tokens.version >= 0].tolist() or [step - 1]
    prompt, length = int(row.rows.prompt_length), int(row.lengths)
    return {
        "status": "success",
        "prompt_len": prompt,
        "response_len": length - prompt,
        "seq_len": length,
        "global_steps": step,
        "min_global_steps": min(versions),
        "max_global_steps": max(versions),
    }


def _episodes(keys: list[str]) -> dict[str, Any]:
    """The row fields that the keys give."""
    places = [key.rsplit("_", 2) for key in keys]
    episodes = dict.fromkeys((uid, session) for uid, session, _ in places)
    ids = dict(zip(episodes, new_ids(len(episodes)).tolist(), strict=True))
    sizes = Counter(uid for uid, _ in episodes)
    return {
        "episode_id": [ids[uid, session] for uid, session, _ in places],
        "segment": [int(segment) for *_, segment in places],
        "group_size": [sizes[uid] for uid, *_ in places],
    }
