"""The compact form of a row, which every storage holds. docs/format.md specifies it."""
