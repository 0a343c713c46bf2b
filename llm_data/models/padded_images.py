"""Images for a call of the model's own forward on padded rows, as other trainers and the audit make."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llm_data.chat.processor import Processor
from llm_data.models.images import placeholder_mask, require_placeholders, require_settings
from llm_data.record.images import ImageError, PromptImage, decode, digest_of

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def check_images(processor: Processor, images: Sequence[PromptImage], ids: Tensor, place: str) -> None:
    """Refuse a row whose placeholders this processor would not write."""
    for number, image in enumerate(images):
        try:
            require_settings(processor, image)
            require_placeholders(processor.placeholders(decode(image.data).size), image, ids)
        except ImageError as error:
            raise ImageError(f"{place}, image {number}: {error}") from error


def first_stray(processor: Processor, images: Sequence[PromptImage], ids: Tensor) -> int | None:
    """Where a row first has the placeholder's id outside its images. A model's own forward raises on that."""
    strays = ((ids == processor.placeholder_id) & ~placeholder_mask(processor, images, ids)).nonzero()
    return int(strays[0]) if len(strays) else None


def forward_inputs(
    processor: Processor, images: Sequence[PromptImage], input_ids: Tensor
) -> dict[str, Tensor]:
    """The model's keywords for padded ``input_ids``, which hold these ``images`` in order, and no stray."""
    if not images:
        return {}
    inputs = processor.run([decode(image.data) for image in images])
    types = (input_ids == processor.placeholder_id).long()
    return {
        key: (types if key in TOKEN_TYPES else values).to(input_ids.device)
        for key, values in inputs.items()
        if key not in ("input_ids", "attention_mask")
    }


def padded_inputs(
    processor: Processor, rows: Sequence[Sequence[PromptImage]], ids: Tensor
) -> dict[str, Tensor]:
    """``forward_inputs`` for right-padded ``ids``, [B, longest], after every check."""
    for row, (images, own) in enumerate(zip(rows, ids, strict=True)):
        if first_stray(processor, images, own) is not None:
            raise ImageError(
                f"Row {row} holds a placeholder that stands for no image, which the model's own forward "
                "refuses. score and backward take such rows."
            )
        check_images(processor, images, own, f"Row {row}")
    return forward_inputs(processor, [image for images in rows for image in images], ids)


def located(processor: Processor, files: Sequence[bytes], ids: Tensor, place: str) -> list[PromptImage]:
    """The images of a row that another library made, found by their placeholders."""
    images, starts, stop = [], torch.nonzero(ids == processor.placeholder_id)[:, 0], 0
    for number, data in enumerate(files):
        made, later = processor.placeholders(decode(data).size), starts[starts >= stop]
        if not len(later):
            raise ImageError(f"{place} has placeholders for {number} images, and was given {len(files)}")
        start, stop = int(later[0]), int(later[0]) + len(made.ids)
        images.append(PromptImage(start, stop, digest_of(data), made.grid, data, processor.settings))
    check_images(processor, images, ids, place)
    return images
