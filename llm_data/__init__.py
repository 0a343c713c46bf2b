"""The record of a rollout, and what is computed from it."""

from llm_data.record import Finish, LLMData, LLMInput, LLMOutput, Role, Rows, Tokens, Trajectories, Turns
