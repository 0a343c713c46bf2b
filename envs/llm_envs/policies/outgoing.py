"""Any form of weights, made ready to leave the trainer for an engine in vLLM or on Ray."""

from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from llm_envs.policies.adapters import adapter_stream, merged_stream
from llm_envs.policies.weight_stream import WeightStream
from llm_envs.policies.weights import Weights, folder_of, is_peft_model, state_of

PeftForm: TypeAlias = Literal["adapter", "merged", "state dict"]
"""What an engine gets of a PEFT model."""


class Outgoing(NamedTuple):
    stream: WeightStream
    """Empty for a folder."""
    folder: Path | None = None
    peft_model: Any = None
    """Given if the stream holds only its adapter."""

    @classmethod
    def of(cls, weights: Weights, form: PeftForm) -> "Outgoing":
        """Nothing is copied or gathered yet."""
        if (folder := folder_of(weights)) is not None:
            return cls(WeightStream({}), folder)
        if form == "state dict" or not is_peft_model(weights):
            return cls(WeightStream(state_of(weights), weights))
        return (
            cls(merged_stream(weights)) if form == "merged" else cls(adapter_stream(weights), None, weights)
        )
