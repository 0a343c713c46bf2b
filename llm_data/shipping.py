"""Tensors in the form that Ray's object store moves without serialising them.

A pickled tensor is copied into a byte string and out of it again. A NumPy array is written to shared memory
once and read in place, so each tensor travels as an array of its bytes, whatever its dtype.
"""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from llm_data.record.trajectories import Trajectories


class Shipped(NamedTuple):
    """One tensor."""

    data: npt.NDArray[np.uint8]
    dtype: torch.dtype
    shape: tuple[int, ...]


Shipment = dict[str, Shipped]


def ship(tensors: Mapping[str, torch.Tensor]) -> Shipment:
    """The tensors' bytes. Those of a contiguous tensor on the CPU are not copied."""
    return {name: Shipped(_bytes(t), t.dtype, tuple(t.shape)) for name, t in tensors.items()}


def view_tensors(shipment: Shipment) -> dict[str, torch.Tensor]:
    """Tensors over the shipment's own memory. Only read them: the object store's memory is shared."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return {name: _view(*shipped) for name, shipped in shipment.items()}


def receive_batch(shipment: Shipment) -> Trajectories:
    """A batch of the caller's own, from ``ship(batch.columns())``."""
    return Trajectories.from_columns(
        {name: _view(data.copy(), dtype, shape) for name, (data, dtype, shape) in shipment.items()}
    )


def _bytes(tensor: torch.Tensor) -> npt.NDArray[np.uint8]:
    flat = tensor.detach().cpu().contiguous().view(-1)
    # With fewer than two elements, a tensor counts as contiguous whatever its stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def _view(data: npt.NDArray[np.uint8], dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(data).view(dtype).view(shape)
