"""Checking new weights against the model that vLLM runs.

vLLM only logs a tensor that is missing, and one that it cannot place leaves the model half loaded. So
weights are compared with the model's architecture before the engine hears of them.
"""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

from llm_data.extras import require
from llm_data.models.saved_names import as_saved, empty_model, tied_names
from llm_envs.policies.weight_stream import WeightStream
from llm_envs.policies.weights import Tensors, safetensors_files

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

_EXTRA = "vllm-client"


def read_shapes(folder: Path) -> Shapes:
    """The tensors of a folder, from the headers of its files."""
    safetensors = require("safetensors", _EXTRA)
    shapes: dict[str, tuple[int, ...]] = {}
    for file in safetensors_files(folder):
        try:
            with safetensors.safe_open(file, "pt") as tensors:
                names = tensors.keys()
                shapes |= {name: tuple(tensors.get_slice(name).get_shape()) for name in names}
        except safetensors.SafetensorError as error:
            raise ValueError(f"{file} is damaged or cut short: {error}") from error
    return shapes


class ExpectedWeights:
    """The names and shapes of one architecture's weights. Where its config does not give them, all pass."""

    def __init__(self, read_config: Callable[[], dict[str, Any]]) -> None:
        self._read_config = read_config

    def convert(self, stream: WeightStream) -> None:
        """Check a model's tensors, and have the stream give them the names on disk, which vLLM reads."""
        if self._model is not None:
            self._compare(_shapes(stream.outline()), _shapes(self._model.state_dict()), "The weights")
            stream.steps.append(partial(as_saved, self._model))

    def check(self, folder: Path) -> None:
        """Refuse a folder that is not a whole checkpoint of this architecture."""
        found = read_shapes(folder)
        if self._model is not None:
            expected = _shapes(as_saved(self._model, self._model.state_dict()))
            self._compare(found, expected, f"The weights in {folder}")

    @cached_property
    def _model(self) -> Any:
        return empty_model(self._read_config())

    def _compare(self, found: Shapes, expected: Shapes, subject: str) -> None:
        tied = tied_names(self._model)
        faults = {
            "missing": sorted(expected.keys() - found.keys() - tied),
            "unknown": sorted(found.keys() - expected.keys() - tied),
            "of the wrong shape": [
                f"{name} is {list(shape)}, not {list(expected[name])}"
                for name, shape in found.items()
                if expected.get(name, shape) != shape
            ],
        }
        if report := [f"{len(names)} {kind} (first: {names[0]})" for kind, names in faults.items() if names]:
            model = type(self._model).__name__
            raise ValueError(f"{subject} do not fit vLLM's {model}. Tensors: {'; '.join(report)}")


def _shapes(tensors: Tensors) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
