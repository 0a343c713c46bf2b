"""Collectors: they play an environment's prompts against a policy, and hand over batches of groups."""
