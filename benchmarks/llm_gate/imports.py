"""Making each side import its own copy of the code, and proving that it did.

An editable install, an installed wheel or a ``PYTHONPATH`` would otherwise give both sides the same code,
and the gate would pass whatever had changed.
"""

import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TypedDict


def source_folders(root: Path, files: list[str]) -> list[str]:
    """The folders of the repository, relative to it, from which this environment imports its code."""
    tracked = {folder for name in files for folder in Path(name).parents}
    on_path = [Path(entry).resolve() for entry in sys.path]
    folders = [path.relative_to(root) for path in on_path if path.is_relative_to(root)]
    packages = {Path(name).parent for name in files if name.endswith("/__init__.py")}
    installed = _installed_from_disk()
    for package in sorted(packages):
        if package.parent not in packages and (package.name in installed or _found_in(package.name, root)):
            folders.append(package.parent)
    folders += [Path()] if Path("src") in packages else [Path("src"), Path()]
    return [str(folder) for folder in dict.fromkeys(folders) if folder in tracked]


def _installed_from_disk() -> set[str]:
    """Top-level names of what was installed from a local folder or wheel, and not from an index."""
    return {
        file.parts[0]
        for distribution in importlib.metadata.distributions()
        if '"file:' in (distribution.read_text("direct_url.json") or "")
        for file in distribution.files or []
    }


def _found_in(name: str, root: Path) -> bool:
    spec = importlib.util.find_spec(name) if name.isidentifier() and name not in sys.modules else None
    origin = spec.origin if spec else getattr(sys.modules.get(name), "__file__", None)
    path = Path(origin or "/").resolve()
    return path.is_relative_to(root) and "site-packages" not in path.parts


class Proof(TypedDict):
    """Where a side's modules came from, as paths within the repository."""

    own: list[str]
    """From its own copy."""
    strays: list[str]
    """From the working tree itself, which voids the comparison."""
    extensions: list[str]
    """Compiled in the working tree, and so the same on both sides."""


class Redirect:
    """An import hook: a module that would come from the working tree comes from ``tree`` instead."""

    def __init__(self, root: Path, tree: Path, files: list[str]) -> None:
        self._root, self._tree = root, tree
        self._sources = {str(root / name): name for name in files}
        self._seen: set[str] = set()

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] == __package__:  # Both sides run this gate, wherever it lives.
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        source = self._sources.get(os.path.realpath(spec.origin)) if spec and spec.origin else None
        if source is None:
            return spec
        if not (self._tree / source).exists():
            raise ModuleNotFoundError(f"No module named {name!r} in this revision", name=name)
        return importlib.util.spec_from_file_location(name, self._tree / source)

    def proof(self) -> Proof:
        """Account for the modules that were loaded since the last call."""
        proof = Proof(own=[], strays=[], extensions=[])
        for name, module in list(sys.modules.items()):
            if name in self._seen or name.partition(".")[0] == __package__:
                continue
            self._seen.add(name)
            # Plain attribute access would make a lazy module load itself.
            members = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
            if isinstance(file := members.get("__file__"), str):
                self._account(Path(file), proof)
        return proof

    def _account(self, file: Path, proof: Proof) -> None:
        if source := self._sources.get(os.path.realpath(file)):
            proof["strays"].append(source)
        elif file.is_relative_to(self._tree):
            source = str(file.relative_to(self._tree))
            prebuilt = self._root / source
            shared = (
                file.name.endswith(tuple(EXTENSION_SUFFIXES))
                and prebuilt.exists()
                and prebuilt.stat().st_mtime_ns == file.stat().st_mtime_ns
            )
            (proof["extensions"] if shared else proof["own"]).append(source)
