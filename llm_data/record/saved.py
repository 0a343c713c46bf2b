"""Folders in the format of tensordict's ``memmap``, with a file that numbers the record's layout.

tensordict finds a saved class by its module and name, so ``Trajectories`` and its parts cannot move.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from tensordict import TensorDict

from llm_data.record.parts import PARTS

T = TypeVar("T")

_FORMAT, _FORMAT_FILE = 1, "trajectories.json"


def write_saved(batch: Any, path: Path) -> None:
    """Write new files, and move them into place when they are whole.

    tensordict would write through the old ones, and so change every batch that was loaded from them. Its
    own ``atomic=True`` deletes whatever else the folder holds.
    """
    path.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".saving-", dir=path) as scratch:
        new = Path(scratch, "new")
        batch.memmap(new, copy_existing=True)
        (new / _FORMAT_FILE).write_text(json.dumps({"format": _FORMAT}), encoding="utf-8")
        for entry in list(new.iterdir()):
            if (path / entry.name).is_dir():
                (path / entry.name).rename(Path(scratch, entry.name))
            entry.replace(path / entry.name)


def load_saved(cls: type[T], path: Path) -> T:
    """Map the folder copy-on-write, without unpickling. Constructing ``cls`` checks what it holds."""
    if not (path / "meta.json").is_file():
        raise FileNotFoundError(
            f"{path} is not a folder that {cls.__name__}.save wrote: it has no meta.json. ReplayBuffer.open "
            "reads a replay store or checkpoint, and read_trajectories a Parquet or Arrow file"
        )
    try:
        _check_format(path / _FORMAT_FILE)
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
        raise ValueError(f"{path} cannot be loaded as {cls.__name__}: {error}") from error
    return loaded


def _check_format(file: Path) -> None:
    """tensordict's own ``memmap`` writes no such file."""
    if file.exists() and (found := json.loads(file.read_bytes())) != {"format": _FORMAT}:
        raise ValueError(f"{file.name} says {found}, and this version of llm-data reads format {_FORMAT}")
