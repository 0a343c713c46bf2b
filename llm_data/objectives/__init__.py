"""Advantages, returns and losses on flat rows."""
