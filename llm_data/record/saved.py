"""Opening a folder that tensordict's ``save`` or ``memmap`` wrote."""

import json
from pathlib import Path
from typing import TypeVar

from tensordict import TensorDict

from llm_data.record.parts import PARTS

T = TypeVar("T")


def load_saved(cls: type[T], path: Path) -> T:
    """Map the folder copy-on-write, without unpickling. Constructing ``cls`` checks what it holds."""
    try:
        loaded = TensorDict.load_memmap(path, mode="r", allow_pickle=False)
        if not isinstance(loaded, cls):
            raise ValueError(f"it holds a {type(loaded).__name__}")
        for part in PARTS:
            # tensordict passes over a field whose file is gone.
            listing = json.loads((path / "_tensordict" / part / "_tensordict/extra/meta.json").read_bytes())
            listed = {name for name, entry in listing.items() if isinstance(entry, dict) and "shape" in entry}
            if missing := listed - set(getattr(loaded, part).extra.keys()):
                raise ValueError(f"{part}.extra.{min(missing)} is missing")
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{path} does not hold whole {cls.__name__}: {error}") from error
    return loaded
