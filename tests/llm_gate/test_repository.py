import os
import shutil
import subprocess
from pathlib import Path

import pytest

from llm_gate.repository import GateError, Repository
from tests.llm_gate.outside import Outside


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_a_missing_revision_is_explained(outside, tmp_path):
    with pytest.raises(GateError, match="not a git repository"):
        Repository(tmp_path)
    repo = outside()
    with pytest.raises(GateError, match="no commits yet"):
        Repository(repo.root).resolve("HEAD")
    repo.commit({"a": "1"})
    for ref in ("HEAD~1", "--help", "", "0" * 40):
        with pytest.raises(GateError, match="names no commit"):
            Repository(repo.root).resolve(ref)
    repo.git("branch", "release")
    repo.commit({"a": "2"})
    repo.git("clone", "-q", "--depth=1", repo.root.as_uri(), tmp_path / "shallow")
    with pytest.raises(GateError, match=r"shallow clone.*fetch-depth: 0"):
        Repository(tmp_path / "shallow").resolve("HEAD~1")
    repo.git("clone", "-q", repo.root, tmp_path / "full")
    with pytest.raises(GateError, match="Did you mean origin/release"):
        Repository(tmp_path / "full").resolve("release")


def test_both_copies_are_whole_with_submodules_and_odd_names(outside, tmp_path):
    inner = Outside(tmp_path / "inner", {"lib.py": "old"})
    repo = outside({".gitattributes": "é b.py export-ignore", "é b.py": "old", "gone.py": "old"})
    repo.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", inner.root, "vendor")
    commit = repo.commit({})
    repo.write({"é b.py": "new", "gone.py": None, "fresh.py": "new", "vendor/lib.py": "new"})
    before, repository = repo.snapshot(), Repository(repo.root)
    repository.export(commit, tmp_path / "orig")
    repository.copy_working_tree(tmp_path / "work")
    assert repo.snapshot() == before
    for tree, text, other in [("orig", "old", "gone.py"), ("work", "new", "fresh.py")]:
        code = {name: body for name, body in contents(tmp_path / tree).items() if name.endswith(".py")}
        assert code == dict.fromkeys(["é b.py", "vendor/lib.py", other], text)


def test_the_script_finds_where_the_change_started(outside):
    repo = outside()
    script = repo.root / "scripts/gate.sh"
    script.parent.mkdir()
    shutil.copy(Path(__file__).parents[2] / "scripts/gate.sh", script)

    def base(**variables):
        env = {**os.environ, "PYTHON": "echo", "BASE": "", **variables}
        return subprocess.check_output(["bash", script], env=env, text=True).split("against=")[1].strip()

    repo.commit({"a": "1"})
    assert base() == "HEAD"
    fork = repo.commit({"a": "2"})
    assert base() == "HEAD~1"
    repo.write({"a": "uncommitted"})
    assert base() == "HEAD"
    repo.git("switch", "-qc", "topic")
    repo.commit({"a": "3"})
    repo.commit({"a": "4"})
    assert base() == fork
    assert base(BASE="v1") == "v1"
    repo.git("update-ref", "refs/remotes/origin/main", "HEAD")
    assert base() == "HEAD~1", "the local main is stale"
    repo.write({".venv/bin/python": '#!/bin/sh\necho "$@"\n'})
    (repo.root / ".venv/bin/python").chmod(0o755)
    assert base(PYTHON="false") == "HEAD~1", "make passes on the PYTHON that built .venv"
