"""Sampling from a transformers model in this process. Start reading at ``policy.py``."""
