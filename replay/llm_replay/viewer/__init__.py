"""Rollouts as a page that needs no network, and as text for a terminal."""

from llm_replay.viewer.page import view

__all__ = ["view"]
