"""Our environments inside other libraries' trainers."""

from llm_envs.interop.trl import TRLRollouts

__all__ = ["TRLRollouts"]
