"""The compiled loops. These modules import numba, so the rest of the package imports them on first use."""
