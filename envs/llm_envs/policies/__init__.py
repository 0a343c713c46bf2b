"""Policies: token ids in, token ids out."""
