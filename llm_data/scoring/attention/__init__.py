"""Attention over a tree laid out depth first, with one kernel for each kind of device."""
