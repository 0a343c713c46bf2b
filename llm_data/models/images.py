"""From a row's images to a model's pixel inputs, checked against what the row recorded.

A token stands for an image only if it has the placeholder's id and lies in that image's span. The same id
anywhere else, as when a model samples it, is an ordinary token.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llm_data.chat.processor import Placeholders, Processor
from llm_data.record.images import ImageError, PromptImage, decode

CACHE_BYTES = 256 * 2**20
"""Recent pixel inputs are kept up to this size, so that sampling and scoring process an image once."""

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class ProcessedImage(NamedTuple):
    placeholders: Placeholders
    inputs: dict[str, Tensor]
    """The model's keywords for this image alone, such as ``pixel_values``, on the CPU. Do not edit them."""

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self.inputs.values())


_recent: OrderedDict[tuple[Processor, int], ProcessedImage] = OrderedDict()
_lock = threading.Lock()


def image_inputs(processor: Processor, image: PromptImage, ids: Any, place: str) -> dict[str, Tensor]:
    """The model's keywords for one image, on the CPU. They are shared, so do not edit them.

    Args:
        ids: those of the image's whole row, as a list or a tensor.
        place: names the image in an error, as in "Row 3, image 0".

    Raises:
        ImageError: the file is damaged, or the row was not made by a processor with these settings.
    """
    try:
        require_settings(processor, image)
        made = _processed(processor, image)
        require_placeholders(made.placeholders, image, ids)
    except ImageError as error:
        raise ImageError(f"{place}: {error}") from error
    return made.inputs


def row_inputs(
    processor: Processor, images: Sequence[PromptImage], ids: Any, place: str
) -> dict[str, Tensor]:
    """The keywords for all of a row's images, joined as the processor joins them."""
    each = [image_inputs(processor, image, ids, f"{place}, image {n}") for n, image in enumerate(images)]
    if len(each) < 2:
        return each[0] if each else {}
    return _pixel_inputs(processor.run([decode(image.data) for image in images]))


def placeholder_mask(processor: Processor, images: Sequence[PromptImage], ids: Tensor) -> Tensor:
    """True on each of a row's ``ids`` that the model replaces with features. It is also the token type."""
    inside = torch.zeros_like(ids, dtype=torch.bool)
    for image in images:
        inside[image.start : image.stop] = True
    return inside & (ids == processor.placeholder_id)


def require_settings(processor: Processor, image: PromptImage) -> None:
    if image.processor not in (0, processor.settings):
        raise ImageError(
            "the processor's settings differ from those that the image was recorded with, so the model would "
            "see other pixels. Use the processor that made the row, with the same size and normalisation."
        )


def require_placeholders(expected: Placeholders, image: PromptImage, ids: Any) -> None:
    found = ids[image.start : image.stop]
    found = tuple(found.tolist() if hasattr(found, "tolist") else found)
    if found != expected.ids or tuple(image.grid) not in (expected.grid, (-1, -1, -1)):
        raise ImageError(
            f"its {len(found)} placeholder tokens, on a grid of {list(image.grid)}, are not the "
            f"{len(expected.ids)} that the processor gives it, on a grid of {list(expected.grid)}. "
            "The row was edited, or made with a processor whose settings differ."
        )


def require_vision(model: Any, place: str) -> None:
    """Refuse a model that has no vision tower. ``place`` names what holds an image, as in "Row 3"."""
    if not any(hasattr(module, "get_image_features") for module in model.modules()):
        raise ImageError(
            f"{place} holds an image, but {type(model).__name__} is a text-only model. "
            "Load a vision model with AutoModelForImageTextToText."
        )


def _processed(processor: Processor, image: PromptImage) -> ProcessedImage:
    key = processor, image.digest
    with _lock:
        if key in _recent:
            _recent.move_to_end(key)
            return _recent[key]
    output = processor.run([decode(image.data)])
    made = ProcessedImage(processor.read(output), _pixel_inputs(output))
    with _lock:
        _recent[key] = made
        size = sum(held.nbytes for held in _recent.values())
        while size > CACHE_BYTES:
            size -= _recent.popitem(last=False)[1].nbytes
    return made


def _pixel_inputs(output: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: values for key, values in output.items() if key not in _TEXT_INPUTS}
