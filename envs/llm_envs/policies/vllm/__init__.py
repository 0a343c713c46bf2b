"""Policies that sample with vLLM, in this process or from a running server."""
