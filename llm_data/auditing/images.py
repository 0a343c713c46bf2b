"""Placeholders that disagree with their image."""

from collections import defaultdict
from functools import cache

import numpy as np

from llm_data.auditing.arrays import AuditArrays
from llm_data.chat.processor import Processor
from llm_data.kernels.arrays import Array
from llm_data.models.images import require_placeholders, require_settings
from llm_data.record.fields import Role
from llm_data.record.images import ImageError, PromptImage, decode, digest_of


def check_images(arrays: AuditArrays, processor: Processor | None) -> Array:
    """Report what is wrong with the images, and return [B] the rows that a model can be run on."""
    if processor is None and not any(arrays.images):
        return np.ones(len(arrays.batch), bool)
    faults: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
    inside, size_of = np.zeros_like(arrays.mask), cache(_size)
    first_seen: dict[tuple[int, int], tuple[int, bytes]] = {}
    for row, images in enumerate(arrays.images):
        base, ids = arrays.offsets[row], arrays.ids[arrays.offsets[row] : arrays.offsets[row + 1]]
        for number, image in enumerate(images):
            start, stop = base + image.start, base + image.stop
            inside[start:stop] = True
            form = ids[image.start : image.stop].tobytes() + bytes(np.array(image.grid))
            other, other_form = first_seen.setdefault((image.digest, image.processor), (row, form))
            fault = None
            if isinstance(size := size_of(image.digest, image.data), str):
                fault = "damaged_image", size
            elif processor is not None:
                fault = _processor_fault(processor, image, size, ids)
            elif form != other_form:
                fault = "image_placeholders", f"row {other} has other placeholders for the same file"
            if fault:
                faults[fault[0]].append((start, stop, f"Row {row}, image {number}: {fault[1].rstrip('.')}."))
    if processor is None:
        arrays.skipped.append(
            "Images against their placeholders, and their rows against the model: no processor was given."
        )
    else:
        for start, stop in zip(*arrays.runs(_without_image(arrays, processor, inside)), strict=True):
            faults["missing_image"].append(
                (start, stop, f"Row {arrays.row[start]} has placeholders and no image for them.")
            )
    sound = np.ones(len(arrays.batch), bool)
    sound[arrays.row[inside]] = processor is not None
    for name, places in faults.items():
        starts, stops, problems = map(np.array, zip(*places, strict=True))
        evidence = problems[0] + f" It is one of {len(places):,}." * (len(places) > 1)
        arrays.findings.append(arrays.on_tokens(name, arrays.cover(starts, stops), evidence))
        sound[arrays.row[starts]] = False
    return sound


def _size(digest: int, data: bytes) -> tuple[int, int] | str:
    """An image's size, or why it has none."""
    if digest_of(data) != digest:
        return "its bytes are not those that its digest names"
    try:
        width, height = decode(data).size
    except ImageError as error:
        return str(error)
    return width, height


def _processor_fault(
    processor: Processor, image: PromptImage, size: tuple[int, int], ids: Array
) -> tuple[str, str] | None:
    """A fault and its description, or None if the image is as this processor would record it."""
    fault = "image_settings"
    try:
        require_settings(processor, image)
        fault = "image_placeholders"
        require_placeholders(processor.placeholders(size), image, ids)
    except ImageError as error:
        return fault, str(error)
    return None


def _without_image(arrays: AuditArrays, processor: Processor, inside: Array) -> Array:
    """[T]: the placeholders in no image's span. One that the model sampled is an ordinary token."""
    replies = arrays.mask | arrays.in_turns(arrays.batch.turns.role.numpy() == int(Role.ASSISTANT))
    strays: Array = (arrays.ids == processor.placeholder_id) & ~inside & ~replies
    return strays
