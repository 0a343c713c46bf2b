"""To and from verl's ``DataProto``, in the layout that its agent loop hands to the trainer."""

from collections.abc import Mapping, Sequence
from math import nan
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from llm_data.chat.messages import plain
from llm_data.interop.prompt_response import (
    CARRIED,
    Layout,
    at_temperature,
    carry,
    restore,
    unpadded,
    widened,
)
from llm_data.interop.verl_images import image_fields, with_verls_images
from llm_data.record.building import row_fields
from llm_data.record.info import info_columns
from llm_data.record.refusals import refuse_tokens
from llm_data.record.trajectories import Trajectories, require_batch

# verl's names for per-token results that have another in `tokens.extra`.
_RENAMED = {"advantages": "advantage", "ref_log_prob": "ref_log_probs"}
_LOG_PROBS = ("rollout_log_probs", "old_log_probs", "ref_log_prob")
# The entries that become built-in fields, or that follow from them.
_BUILT_IN = (
    *("prompts", "responses", "input_ids", "attention_mask", "position_ids", "response_mask", "loss_mask"),
    *("rollout_log_probs", "rm_scores", "token_level_scores"),
    *("uid", "__num_turns__", "num_turns", "multi_modal_inputs", "multi_modal_data"),
)


def to_verl(
    batch: Trajectories,
    pad_id: int,
    *,
    prompt_length: int | None = None,
    response_length: int | None = None,
    uid: Sequence[str] | None = None,
    processor: Any = None,
) -> Any:
    """The batch as a ``DataProto``, in the layout that verl's agent loop gives its trainer.

    Groups become ``uid``, log-probs ``rollout_log_probs``, and rewards ``rm_scores``. The last two are
    left out if the batch has none. ``tokens.routes`` or ``tokens.extra["routed_experts"]`` becomes
    ``routed_experts``. A batch that verl would misread is refused.

    Args:
        batch: The rows, one an episode.
        pad_id: The id to pad with.
        prompt_length: The width that verl is configured to pad prompts to. By default, the longest one's.
        response_length: The same for responses. Nothing is ever truncated.
        uid: Each row's group, where verl's trainer has named the groups. By default, ``rows.group_id``.
        processor: A vision model's, from ``verl.utils.hf_processor``. It gives the rows'
            ``multi_modal_inputs``, and their positions where those have several axes.
    """
    from verl import DataProto

    layout = Layout.of(require_batch(batch), prompt_length, response_length)
    continued = False if batch.rows.continued is None else batch.rows.continued
    _refuse(batch.rows.segment > 0, "continues an episode, and verl would count it as an episode of its own")
    _refuse((batch.rows.segment == 0) & continued, "is only the start of its episode")
    _refuse(batch.lengths == batch.rows.prompt_length, "has no response")
    ids, attention = layout.pad(batch.tokens.ids, pad_id), layout.real.long()
    prompts, responses = layout.split(ids)
    prompt_mask, response_mask = layout.split(layout.pad(batch.tokens.mask))
    _refuse(prompt_mask.any(1), "has a policy token within its prompt_length")
    tensors, objects = carry(batch, layout)
    pixels, positions = image_fields(batch, processor, ids, attention)
    if (routes := tensors.pop(f"{CARRIED}.tokens.extra.routed_experts", None)) is not None:
        tensors["routed_experts"] = routes
    elif batch.tokens.routes is not None:
        tensors["routed_experts"] = layout.pad(_routes(batch, batch.tokens.routes))
    tensors |= _recorded(batch, layout) | {
        "prompts": prompts,
        "responses": responses,
        "response_mask": response_mask.long(),
        "input_ids": ids,
        "attention_mask": attention,
        "position_ids": positions,
    }
    others = {
        "uid": np.array(_labels(batch.rows.group_id) if uid is None else list(uid), dtype=object),
        "__num_turns__": batch.turn_offsets.diff().int().numpy(force=True),
        "multi_modal_inputs": np.array(pixels, dtype=object),
        CARRIED: np.array(objects, dtype=object),
    }
    if others["uid"].shape != (len(batch),):
        raise ValueError(f"uid needs one label for each of the {len(batch)} rows")
    meta: dict[str, Any] = {"timing": {}}
    temperatures = batch.rows.log_prob_temperature.unique()
    if "rollout_log_probs" in tensors and len(temperatures) == 1 and not temperatures.isnan():
        # verl's trainer compares this with its own setting, so undo the rounding to float32.
        meta["temperature"] = float(str(temperatures.numpy(force=True)[0]))
    return DataProto(TensorDict(tensors, [len(batch)]), others, meta)


def from_verl(
    data: Any,
    *,
    log_prob_temperature: float | None = None,
    processor: Any = None,
    images: Sequence[Sequence[Any]] | None = None,
) -> Trajectories:
    """A ``DataProto`` as a batch. What ``to_verl`` made comes back exactly.

    ``uid`` gives the groups, and the sum of ``token_level_scores`` or ``rm_scores`` the reward. Other
    per-token tensors go to ``tokens.extra``, where ``advantages`` becomes ``advantage`` and ``ref_log_prob``
    becomes ``ref_log_probs``. Columns with one value a row go to ``info``. If a row's own info is not a dict,
    it then moves under the key ``"info"``.

    Args:
        data: A ``DataProto`` from after the rollout.
        log_prob_temperature: The temperature that its log-probs reflect. By default, the one that
            ``to_verl`` or verl's trainer recorded. If neither did, it is unknown, and a ratio is refused.
        processor: For rows with images that verl made itself, the model's processor.
        images: Those rows' images, a list for each, if ``multi_modal_data`` does not hold them. They must
            give the pixels in ``multi_modal_inputs``.
    """
    tensors, others = dict(data.batch.items()), data.non_tensor_batch
    if missing := sorted({"input_ids", "attention_mask", "responses"} - tensors.keys()):
        raise ValueError(f"the DataProto has no {missing}; it must come from after the rollout")
    batch = read_columns(tensors, others, data.meta_info, log_prob_temperature, {})
    return batch if CARRIED in others else with_verls_images(batch, others, processor, images)


def read_columns(
    tensors: dict[str, Tensor],
    others: Mapping[str, Any],
    meta: Mapping[str, Any],
    temperature: float | None,
    row_values: Mapping[str, Any],
) -> Trajectories:
    """A batch from the three parts of a ``DataProto``. ``row_values`` replace the row fields read there."""
    ids, real = tensors["input_ids"], tensors["attention_mask"].bool()
    width, response_width = ids.shape[1], tensors["responses"].shape[1]
    mask = widened(tensors.get("response_mask", real[:, width - response_width :]).bool(), width) & real
    scores = tensors.get("token_level_scores", tensors.get("rm_scores"))
    rows = row_fields(None if scores is None else scores.sum(1), others.get("uid"), len(ids))
    rows |= {"prompt_length": real[:, : width - response_width].sum(1), **row_values}
    log_probs = widened(tensors["rollout_log_probs"], width) if "rollout_log_probs" in tensors else None
    batch = unpadded(ids, real, mask, log_probs, rows=rows)
    if CARRIED in others:
        batch = restore(batch, _without_stale_groups(tensors, others), others[CARRIED], real)
    are_ours = CARRIED in others and log_probs is not None
    if temperature is None and not are_ours and not tensors.keys().isdisjoint(_LOG_PROBS):
        temperature = meta.get("temperature", nan) or 1.0  # 0 is greedy
    if temperature is not None:
        batch = at_temperature(batch, temperature)
    return _with_other_columns(batch, {**tensors, **others}, real, response_width)


def _with_other_columns(
    batch: Trajectories, columns: Mapping[str, Any], real: Tensor, response_width: int
) -> Trajectories:
    """Keep what has no built-in field: per-token tensors in ``tokens.extra``, and the rest in ``info``."""
    added, per_row = {}, {}
    for name, values in columns.items():
        is_our_routes = name == "routed_experts" and batch.tokens.routes is not None
        if name in _BUILT_IN or name.partition(".")[0] == CARRIED or is_our_routes:
            continue
        if isinstance(values, Tensor) and values.shape[1:2] in ((response_width,), real.shape[1:]):
            added[f"tokens.extra.{_RENAMED.get(name, name)}"] = widened(values, real.shape[1])[real]
        else:
            per_row[name] = plain(values)
    if per_row:
        own = [info if isinstance(info, dict | None) else {"info": info} for info in batch.info]
        info = [
            (kept or {}) | {name: values[row] for name, values in per_row.items()}
            for row, kept in enumerate(own)
        ]
        added |= info_columns(info, len(batch))
    return batch.with_columns(added)


def _refuse(wrong: Tensor, cause: str) -> None:
    if wrong.any():
        raise ValueError(f"row {int(wrong.nonzero()[0])} {cause}")


def _labels(group_ids: Tensor) -> list[str]:
    return [str(group) for group in group_ids.tolist()]


def _routes(batch: Trajectories, routes: Tensor) -> Tensor:
    """``routes`` with 0 for unknown, which verl allows only where they cannot affect a trained token."""
    trained = batch.tokens.mask.cumsum(0)
    in_row = torch.nn.functional.pad(trained, (1, 0))[batch.offsets[1:]]
    needed = trained < batch.per_token(in_row)  # a later token of the row is trained
    unknown = (routes < 0).flatten(1).any(1)
    refuse_tokens(needed & unknown, batch.offsets, "its route is unknown, and verl would replay expert 0.")
    return routes.clamp(min=0)


def _recorded(batch: Trajectories, layout: Layout) -> dict[str, Tensor]:
    """The log-probs and rewards. verl cannot mark some of them absent, and a NaN would reach its loss."""
    tensors = {}
    _, log_probs = layout.split(layout.pad(batch.tokens.log_probs))
    if not batch.tokens.log_probs[batch.tokens.mask].isnan().all():
        _refuse(log_probs.isnan().any(1), "lacks log-probs that other tokens have")
        tensors["rollout_log_probs"] = log_probs
    if not (unscored := batch.rows.reward.isnan()).all():
        _refuse(unscored, "is unscored while others are scored; give it a reward or leave it out")
        last = batch.lengths - batch.rows.prompt_length - 1
        tensors["rm_scores"] = torch.zeros_like(log_probs).scatter_(
            1, last[:, None], batch.rows.reward[:, None]
        )
    return tensors


def _without_stale_groups(tensors: dict[str, Tensor], others: Mapping[str, Any]) -> dict[str, Tensor]:
    """Where verl has assigned new ``uid``s, those say what the groups are."""
    ours = _labels(tensors[f"{CARRIED}.rows.group_id"])
    if list(others.get("uid", ours)) == ours:
        return tensors
    stale = [f"{CARRIED}.rows.{name}" for name in ("group_id", "group_size", "episode_id")]
    return {name: values for name, values in tensors.items() if name not in stale}
