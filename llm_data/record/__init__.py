"""The record: ``Trajectories``, its three parts, and the padded forms that it converts to."""

from llm_data.record.fields import Finish, Role, new_ids
from llm_data.record.padded import LLMData, LLMInput, LLMOutput
from llm_data.record.parts import Rows, Tokens, Turns
from llm_data.record.trajectories import Trajectories

__all__ = [
    "Finish",
    "LLMData",
    "LLMInput",
    "LLMOutput",
    "Role",
    "Rows",
    "Tokens",
    "Trajectories",
    "Turns",
    "new_ids",
]
