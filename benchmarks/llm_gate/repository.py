"""Everything the gate asks of git. Nothing here writes to the repository, its index included."""

import os
import shutil
import subprocess
from functools import cached_property
from pathlib import Path

CACHES = {"__pycache__", ".benchmarks", ".hypothesis", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
SUBMODULE_MODE = "160000"


class GateError(Exception):
    """The comparison cannot be made. The message says why, and what to do."""


def _git(directory: Path, *arguments: str, **variables: str) -> str:
    # A git hook sets these for its own repository, and they would misdirect commands in a submodule.
    inherited = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")}
    done = subprocess.run(["git", *arguments], cwd=directory, env=inherited | variables, capture_output=True)
    if done.returncode:
        raise GateError(f"git failed in {directory}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).rstrip("\n")


class Repository:
    """The git repository that holds ``path``."""

    def __init__(self, path: Path) -> None:
        if not shutil.which("git"):
            raise GateError("--benchmark-against needs git, which is not on the PATH")
        self.root = Path(_git(path if path.is_dir() else path.parent, "rev-parse", "--show-toplevel"))

    def resolve(self, ref: str) -> str:
        """The commit that ``ref`` names, or an error that says why there is none."""
        try:
            return _git(self.root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        except GateError:
            raise GateError(f"cannot compare against {ref!r}: {self._why_missing(ref)}") from None

    def _why_missing(self, ref: str) -> str:
        if not _git(self.root, "rev-list", "--all", "--max-count=1"):
            return "the repository has no commits yet, so it has no HEAD. Commit first."
        if _git(self.root, "rev-parse", "--is-shallow-repository") == "true":
            return (
                "this shallow clone does not hold it. Run `git fetch --unshallow`, and fetch the branch "
                "if it is another; with actions/checkout, set `fetch-depth: 0`."
            )
        if remote := _git(self.root, "for-each-ref", "--format=%(refname:short)", f"refs/remotes/*/{ref}"):
            return f"there is no such local branch. Did you mean {remote.split()[0]}?"
        return f"it names no commit, branch or tag in {self.root}. Check the spelling, or fetch it."

    def _list(self, *arguments: str) -> list[str]:
        return _git(self.root, *arguments[:1], "-z", *arguments[1:]).split("\0")[:-1]

    @cached_property
    def files(self) -> list[str]:
        """The working tree's files, tracked or new, less ignored files, caches and virtual environments."""
        new = self._list("ls-files", "--others", "--exclude-standard")
        environments = tuple(name.removesuffix("pyvenv.cfg") for name in new if name.endswith("/pyvenv.cfg"))
        new = [name for name in new if not name.startswith(environments) and not _is_cache(name)]
        files = []
        for name in dict.fromkeys(self._list("ls-files") + new):
            path = self.root / name
            if path.is_symlink() or path.is_file():
                files.append(name)
            elif (path / ".git").exists():
                files += [str(Path(name, inner)) for inner in Repository(path).files]
        return files

    @cached_property
    def ignored(self) -> list[str]:
        """Ignored files and folders, less caches: data, generated modules and build products."""
        names = self._list("ls-files", "--others", "--ignored", "--exclude-standard", "--directory")
        return [name.rstrip("/") for name in names if not _is_cache(name)]

    def copy_working_tree(self, destination: Path) -> None:
        destination.mkdir()
        for name in self.files:
            copy_file(self.root / name, destination / name)

    def export(self, commit: str, destination: Path) -> None:
        """Write out ``commit`` and its submodules. Unlike ``git archive``, this leaves no file out."""
        destination.mkdir(exist_ok=True)
        index = destination / ".benchmark-gate-index"
        for command in (["read-tree", commit], ["checkout-index", "--all", f"--prefix={destination}/"]):
            settings = ["-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false"]
            _git(self.root, *settings, *command, GIT_INDEX_FILE=str(index))
        index.unlink()
        for entry in self._list("ls-tree", "-r", commit):
            details, _, name = entry.partition("\t")
            mode, _, pinned = details.split()
            if mode == SUBMODULE_MODE and (self.root / name / ".git").exists():
                submodule = Repository(self.root / name)
                submodule.export(submodule.resolve(pinned), destination / name)


def copy_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.unlink(missing_ok=True)  # It may be a link, and writing must not follow it.
    shutil.copy2(source, destination, follow_symlinks=False)


def _is_cache(name: str) -> bool:
    return not CACHES.isdisjoint(name.split("/"))
