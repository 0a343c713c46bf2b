"""Folders in the format of tensordict's ``memmap``."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from tensordict import TensorDict

from llm_data.record.parts import PARTS

T = TypeVar("T")


def write_saved(batch: Any, path: Path, options: dict[str, Any]) -> None:
    """Write new files, and move them into place when they are whole.

    tensordict would write through the old ones, and so change every batch that was loaded from them. Its
    own ``atomic=True`` deletes whatever else the folder holds.
    """
    path.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".saving-", dir=path) as scratch:
        batch.memmap(Path(scratch, "new"), **{"copy_existing": True} | options)
        for entry in list(Path(scratch, "new").iterdir()):
            if (path / entry.name).is_dir():
                (path / entry.name).rename(Path(scratch, entry.name))
            entry.replace(path / entry.name)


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
