"""The record of a rollout, and what is computed from it."""
