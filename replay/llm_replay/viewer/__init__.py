"""Rollouts as a page that needs no network, and as text for a terminal."""
