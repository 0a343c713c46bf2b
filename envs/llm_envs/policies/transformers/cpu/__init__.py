"""Kernels for decoding on x86 Linux. Sampling is right without them, and elsewhere torch does their work."""
