"""Weights in the object store: put once, and fetched once by each machine."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llm_data.extras import require
from llm_data.shipping import ship, view_tensors
from llm_envs.policies.adapters import save_adapter
from llm_envs.policies.outgoing import Outgoing
from llm_envs.policies.weights import ADAPTER_CONFIG, Weights, safetensors_files


class Broadcast(NamedTuple):
    """One weight update."""

    serial: int
    """Orders the updates. The version cannot, because resuming may set it back."""
    version: int
    parts: tuple[Any, ...]
    """Object references: each to a bucket of tensors, or to the contents of a file."""
    files: tuple[str, ...]
    """The names of the files, if the weights are a folder."""

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.files


def publish(outgoing: Outgoing, serial: int, version: int) -> Broadcast:
    """Copy weights into the object store. A folder goes by its contents, so no disk need be shared."""
    ray, (stream, folder, peft_model) = require("ray", "ray"), outgoing
    if peft_model is not None:
        with tempfile.TemporaryDirectory() as empty:
            return publish(Outgoing(stream, save_adapter(peft_model, stream, Path(empty))), serial, version)
    if folder is None:
        return Broadcast(serial, version, tuple(map(ray.put, map(ship, stream.buckets()))), files=())
    files = [*safetensors_files(folder), *folder.glob("*config.json"), *folder.glob("*.index.json")]
    parts = tuple(ray.put(np.fromfile(file, np.uint8)) for file in files)
    return Broadcast(serial, version, parts, tuple(file.name for file in files))


@contextlib.contextmanager
def unpacked(broadcast: Broadcast, parts: Sequence[Any]) -> Iterator[Weights]:
    """The weights again, as a state dict or a folder, until the block ends."""
    if not broadcast.files:
        yield {name: tensor for part in parts for name, tensor in view_tensors(part).items()}
        return
    with tempfile.TemporaryDirectory(prefix="llm-data-weights-") as folder:
        for name, content in zip(broadcast.files, parts, strict=True):
            content.tofile(Path(folder, name))
        yield folder
