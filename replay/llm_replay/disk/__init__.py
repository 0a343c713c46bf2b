"""Stores and checkpoints on disk. docs/format.md specifies them."""
