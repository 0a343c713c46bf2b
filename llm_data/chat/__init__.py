"""Conversations as token ids, exact on any chat template."""
