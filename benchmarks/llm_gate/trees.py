"""The copies of the code that benchmarks run in, so that nothing runs in the working tree.

There are up to three, with names of one length, since even a path's length can shift a timing:

- ``work``: the working tree as it stands.
- ``orig``: the revision as committed. It tells which benchmarks are new, and which were removed.
- ``base``: the revision's code under the working tree's benchmarks, where those differ from its own.
"""

import filecmp
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from llm_gate.repository import GateError, Repository, copy_file

SUITE_FOLDER = re.compile(r"bench(es|marks?)?|perf|tests?")


def make_trees(repository: Repository, commit: str, scratch: Path, build: str | None) -> tuple[Path, Path]:
    """Make ``work`` and ``orig``, and build each, or else link in what the working tree has built."""
    work, orig = scratch / "work", scratch / "orig"
    repository.copy_working_tree(work)
    repository.export(commit, orig)
    for tree, label in [(work, "the working tree"), (orig, commit[:12])]:
        if build:
            _build(build, tree, label)
        _link_ignored(repository, tree)
    return work, orig


def _build(command: str, tree: Path, label: str) -> None:
    done = subprocess.run(command, shell=True, cwd=tree, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        output = done.stdout.decode(errors="replace")[-2000:]
        raise GateError(f"`{command}` exited with {done.returncode} on {label}:\n{output}")


def _link_ignored(repository: Repository, tree: Path) -> None:
    """Code often needs files that git ignores, such as data or a generated ``_version.py``."""
    for name in repository.ignored:
        source, link = repository.root / name, tree / name
        if not link.parent.is_dir() or link.is_symlink() or link.exists():
            continue
        if source.is_file() and source.stat().st_size < 2**20:
            shutil.copy2(source, link)  # It may be a log or a report, which a run would write through a link.
        else:
            link.symlink_to(source)


def suite_files(files: Iterable[str], modules: Iterable[str]) -> list[str]:
    """Those of ``files`` that make up the benchmarks in ``modules``, and are not the code under test.

    They are the modules, the conftest files above them, and all of a folder above them whose name says
    that it holds tests or benchmarks.
    """
    paths = {Path(module) for module in modules}
    above = {folder for path in paths for folder in path.parents}
    paths |= {folder / "conftest.py" for folder in above}
    suites = tuple(f"{folder}/" for folder in above if SUITE_FOLDER.fullmatch(folder.name))
    return [name for name in files if name.startswith(suites) or Path(name) in paths]


def overlay(work: Path, orig: Path, suite: list[str]) -> Path:
    """Make ``base``. Where the suite is the same on both sides, ``orig`` serves."""
    _, changed, missing = filecmp.cmpfiles(work, orig, suite, shallow=False)
    if not changed and not missing:
        return orig
    base = orig.with_name("base")
    shutil.copytree(orig, base, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in changed + missing:
        copy_file(work / name, base / name)
    return base
