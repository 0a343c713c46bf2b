"""Environments: prompts, the episodes that are played on them, and their limits."""
