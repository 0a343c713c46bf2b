"""Seeds and ids that are the same in every process and release. Saved runs depend on their values."""

import xxhash


def stable_hash(*parts: int | str, seed: int = 0) -> int:
    """A number in ``[0, 2**63)``. Unlike a sum, it gives neighbouring run seeds no stream in common."""
    return xxhash.xxh3_64_intdigest(",".join(map(str, parts)).encode(), seed=seed) >> 1
