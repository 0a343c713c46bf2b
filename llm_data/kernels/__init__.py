"""Compiled routines on flat values and offsets. Internal to the library."""
