"""Weights in files, where vLLM can read them."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

from llm_data.extras import require
from llm_envs.policies.weights import ADAPTER_CONFIG, Tensors


class Staging:
    """The policy's own copies of weights, which go when the policy does."""

    def __init__(self, parent: str | os.PathLike[str] | None) -> None:
        self._root = Path(tempfile.mkdtemp(prefix="llm-data-weights-", dir=parent)).resolve()
        self.remove = weakref.finalize(self, shutil.rmtree, self._root, ignore_errors=True)
        self.live_adapter = self._root / "adapter"
        """Replies under way remember their adapter's path, so every adapter is served from this one."""

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="update-", dir=self._root))

    def save(self, buckets: Iterable[Tensors]) -> Path:
        """Write a file for each bucket."""
        folder, save_file = self.new_folder(), require("safetensors.torch", "vllm-client").save_file
        for number, bucket in enumerate(map(_on_host, buckets)):
            if bucket:
                save_file(bucket, folder / f"model-{number:05}.safetensors")
        return folder

    def copy(self, source: Path) -> Path:
        """Copy the weights of a folder, and not the optimizer state that may lie beside them."""
        folder = self.new_folder()
        for pattern in ("*.safetensors", "*.safetensors.index.json", ADAPTER_CONFIG):
            for file in source.glob(pattern):
                shutil.copy(file, folder)
        return folder

    def keep_only(self, needed: Iterable[Path]) -> None:
        kept = {path.relative_to(self._root).parts[0] for path in needed}
        for folder in self._root.glob("update-*"):
            if folder.name not in kept:
                shutil.rmtree(folder)


def _on_host(tensors: Tensors) -> Tensors:
    on_host, places = {}, set()
    for name, tensor in tensors.items():
        # safetensors refuses tensors that share memory, as tied ones of an unknown architecture do.
        place = tensor.untyped_storage().data_ptr()
        on_host[name] = tensor.contiguous().to("cpu", copy=place in places)
        places.add(place)
    return on_host
