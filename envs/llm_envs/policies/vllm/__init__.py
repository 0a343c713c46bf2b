"""Policies that sample with vLLM, in this process or from a running server."""

from llm_envs.policies.vllm.policy import VLLMPolicy, VLLMServerPolicy

__all__ = ["VLLMPolicy", "VLLMServerPolicy"]
