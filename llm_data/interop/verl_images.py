"""Images as verl's agent loop gives them to its trainer: pixels for each row, and positions on four axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from llm_data.chat.images import image_part, read_image
from llm_data.chat.processor import processor_for
from llm_data.models.padded_images import TOKEN_TYPES, check_images, first_stray, forward_inputs, located
from llm_data.record.images import ImageError, image_columns, row_images
from llm_data.record.trajectories import Trajectories


def image_fields(
    batch: Trajectories, processor: Any, ids: Tensor, attention: Tensor
) -> tuple[list[dict[str, Tensor]], Tensor]:
    """Each row's ``multi_modal_inputs``, and the ``position_ids``. Rows with the same images share pixels."""
    positions = (attention.cumsum(1) - 1).clamp_(min=0)
    rows = row_images(batch.columns())
    if processor is None:
        if any(rows):
            row = next(number for number, images in enumerate(rows) if images)
            raise ImageError(
                f"Row {row} has images, and verl needs their pixels. Pass the model's processor=."
            )
        return [{} for _ in rows], positions
    ours, has_axes = processor_for(processor), hasattr(processor, "get_rope_index")
    made: dict[Any, dict[str, Tensor]] = {}
    inputs, axes = [], []
    for row, images in enumerate(rows):
        own = ids[row][attention[row].bool()]
        if any(rows) and (stray := first_stray(ours, images, own)) is not None:
            raise ImageError(
                f"Row {row}, token {stray}: it is an image's placeholder with no image, as when a model"
                " samples one, and verl's model would raise on it. Leave that episode out."
            )
        key = tuple(images), tuple(own[: images[-1].stop].tolist()) if images else ()
        if key not in made:
            check_images(ours, images, own, f"Row {row}")
            made[key] = forward_inputs(ours, images, ids[row, None].cpu())
        types = (ids[row, None] == ours.placeholder_id).long() * bool(images)
        fields = {name: values for name, values in made[key].items() if name not in TOKEN_TYPES}
        if (grid := fields.get("image_grid_thw")) is not None:
            if not has_axes:
                raise ImageError(
                    "This model's images take positions on several axes, which verl gets from"
                    " processor.get_rope_index. Load the processor with verl.utils.hf_processor."
                )
            fields["images_seqlens"] = (grid[:, 1] * grid[:, 2]).repeat_interleave(grid[:, 0])
        if has_axes:
            given = {
                "attention_mask": attention[row, None],
                "mm_token_type_ids": types,
                "image_grid_thw": grid,
            }
            spatial = processor.get_rope_index(input_ids=ids[row, None], **given)[0][:, 0]
            axes.append(torch.cat([positions[row, None], spatial]))
        else:
            fields |= dict.fromkeys(made[key].keys() & TOKEN_TYPES, types.cpu())
        inputs.append(fields)
    # verl joins each key over the rows, so a row with no image needs its token types too.
    for name in {name for fields in inputs for name in fields} & {*TOKEN_TYPES}:
        inputs = [{name: torch.zeros_like(ids[:1], device="cpu")} | fields for fields in inputs]
    return inputs, torch.stack(axes) if axes else positions


def with_verls_images(
    batch: Trajectories, others: Mapping[str, Any], processor: Any, images: Sequence[Sequence[Any]] | None
) -> Trajectories:
    """Rows that verl made, with the images whose pixels are in ``multi_modal_inputs``."""
    inputs = [row or {} for row in others.get("multi_modal_inputs", ())]
    pixels = [row.get("pixel_values") for row in inputs]
    if any(key.endswith("_videos") or "audio" in key or "features" in key for row in inputs for key in row):
        raise ImageError("verl's multi_modal_inputs hold video or audio, and a batch holds only images")
    if all(values is None for values in pixels):
        return batch
    if images is None and "multi_modal_data" in others:
        images = [
            (data or {}).get("images") or (data or {}).get("image") or ()
            for data in others["multi_modal_data"]
        ]
    if images is None or processor is None or len(images) != len(batch):
        raise ImageError(
            "verl's multi_modal_inputs hold processed pixels, and a batch needs the images' files. Pass"
            " processor=, and images= with a list for each row."
        )
    ours, rows = processor_for(processor), []
    for row, (sources, expected) in enumerate(zip(images, pixels, strict=True)):
        urls = [image_part(source)["image_url"]["url"] for source in sources]
        files = [read_image(url, None, f"Row {row}, image {n}").data for n, url in enumerate(urls)]
        ids = batch[row].tokens.ids.cpu()
        rows.append(located(ours, files, ids, f"Row {row}"))
        found = forward_inputs(ours, rows[-1], ids[None]).get("pixel_values")
        if not _same_pixels(found, expected):
            raise ImageError(
                f"Row {row}: its images do not give the pixels in verl's multi_modal_inputs. Pass them as"
                " verl gave them to the processor, after any resizing of its own."
            )
    return batch.with_columns(image_columns(rows))


def _same_pixels(found: Tensor | None, expected: Tensor | None) -> bool:
    if found is None or expected is None:
        return found is expected
    return found.shape == expected.shape and found.allclose(expected.to(found), atol=0.02)  # bfloat16 passes
