"""The record as other libraries' containers, and back."""

from llm_data.interop.torchrl import from_torchrl, to_torchrl
from llm_data.interop.verl import from_verl, to_verl

__all__ = ["from_torchrl", "from_verl", "to_torchrl", "to_verl"]
