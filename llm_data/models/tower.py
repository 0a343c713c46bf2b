"""Giving a vision model the images of one pass.

The model's own forward runs its tower and puts the features in place of the placeholders. We step in at two
points: to hand each placeholder its feature, so that the tower sees an image only once, and to hide the ids
that look like placeholders but stand for no image.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_data.kernels.devices import upload
from llm_data.models.parts import ModelParts
from llm_data.models.swapping import swapped
from llm_data.record.images import ImageError


@dataclass(frozen=True, slots=True)
class ImageInputs:
    """The images of one pass, on any device."""

    keywords: Mapping[str, Tensor]
    """For the model's forward, such as ``pixel_values``."""
    placeholders: Tensor
    """[B, L] True on the slots that take an image's feature."""
    placeholder_id: int
    features: Tensor | None = None
    """For each of those slots in order, the index of its feature in the tower's output. None is one each."""
    feature_count: int = 0
    """With ``features``, how many the tower should give."""


def innermost_with(parts: ModelParts, method: str) -> Any:
    """The innermost module that has this method, or None. The outer ones only pass the call on."""
    return next((m for m in reversed(parts.modules) if hasattr(type(m), method)), None)


def joined(each: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The keywords of several images as one batch, padded with zeros as processors do."""
    return {name: _padded_cat([keywords[name] for keywords in each]) for name in each[0]}


def _padded_cat(tensors: list[Tensor]) -> Tensor:
    largest = [max(sizes) for sizes in zip(*(x.shape[1:] for x in tensors), strict=True)]

    def padded(x: Tensor) -> Tensor:
        missing = [most - size for most, size in zip(largest, x.shape[1:], strict=True)]
        return F.pad(x, [side for count in reversed(missing) for side in (0, count)]) if any(missing) else x

    return torch.cat([padded(x) for x in tensors])


@contextmanager
def showing(parts: ModelParts, images: ImageInputs, ids: Tensor) -> Iterator[dict[str, Tensor]]:
    """The keywords to call the model with inside this context. ``input_ids`` is among them."""
    device, owner = parts.device, innermost_with(parts, "get_image_features")
    stray = (ids == images.placeholder_id) & ~upload(images.placeholders, ids.device)
    with ExitStack() as stack:
        if images.features is not None:
            spread = functools.partial(_spread_features, owner.get_image_features, images)
            stack.enter_context(swapped(owner, "get_image_features", spread))
        if "rope_deltas" in vars(owner):  # Qwen would apply this call's to a later one that has no image
            stack.enter_context(swapped(owner, "rope_deltas", None))
        if stray.any():  # The model is given another id there, and only its embedding gets the true one.
            embedding = parts.core.get_input_embeddings()
            restoring = functools.partial(_embed, embedding.forward, stray, images.placeholder_id)
            stack.enter_context(swapped(embedding, "forward", restoring))
            ids = ids.masked_fill(stray, int(images.placeholder_id == 0))
        yield {name: upload(x, device) for name, x in {**images.keywords, "input_ids": ids}.items()}


def _embed(own: Callable[[Tensor], Tensor], stray: Tensor, placeholder_id: int, ids: Tensor) -> Tensor:
    return own(
        ids.masked_fill(upload(stray, ids.device), placeholder_id) if ids.shape == stray.shape else ids
    )


def _spread_features(own: Callable[..., Any], images: ImageInputs, /, *args: Any, **kwargs: Any) -> Any:
    output = own(*args, **kwargs)
    output.pooler_output = _by_placeholder(output.pooler_output, images)
    if getattr(output, "deepstack_features", None):  # further features, which later layers add
        output.deepstack_features = [_by_placeholder(x, images) for x in output.deepstack_features]
    return output


def _by_placeholder(features: Tensor | Sequence[Tensor], images: ImageInputs) -> Any:
    """One feature for each placeholder, in the form that the tower gave: a tensor, or a list of them."""
    if not isinstance(features, Tensor):
        return [_by_placeholder(torch.cat([x.flatten(0, -2) for x in features]), images)]
    flat = features.flatten(0, -2)
    if len(flat) != images.feature_count or images.features is None:
        raise ImageError(
            f"The model's tower gives {len(flat)} features for {images.feature_count} placeholders. "
            "Is this its own processor?"
        )
    chosen = flat.index_select(0, upload(images.features, flat.device))
    return chosen if features.ndim == 2 else chosen[None]
