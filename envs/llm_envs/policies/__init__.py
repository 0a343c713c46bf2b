"""Policies: token ids in, token ids out."""

from llm_envs.policies.protocol import Distribution, Policy, Reply, Request, Sampling
from llm_envs.policies.transformers.policy import TransformersPolicy

__all__ = ["Distribution", "Policy", "Reply", "Request", "Sampling", "TransformersPolicy"]
