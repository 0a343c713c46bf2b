"""Collect on many machines, with Ray."""

from llm_envs.cluster.collector import RayCollector

__all__ = ["RayCollector"]
