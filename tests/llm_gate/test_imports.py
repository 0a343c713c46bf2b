"""However the repository is installed, each side must get its own code."""

import json
import shutil
import site
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.llm_gate.outside import BENCHMARK, FAST, QUICK, SLOW

# Each process that imports the package notes which version it got. No timing is needed to tell them apart.
WITNESS = "open({log!r}, 'a').write({version!r} + '\\n')\n" + FAST
FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {init!r}) if name == "kit" else None
sys.meta_path.append(Finder)
"""


def environment(repo):
    """Give the repository a virtual environment inside it, which git does not ignore."""
    folder = repo.root / "env"
    venv.create(folder, symlinks=True)
    repo.python = str(folder / "bin/python")
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(folder)}))
    (packages / "outer.pth").write_text("\n".join(site.getsitepackages()))
    return packages


def editable_by_path(packages, package):
    (packages / "kit.pth").write_text(str(package.parent))


def editable_by_finder(packages, package):
    (packages / "kit_finder.py").write_text(FINDER.format(init=str(package / "__init__.py")))
    (packages / "kit.pth").write_text("import kit_finder")


def from_a_wheel(packages, package):
    shutil.copytree(package, packages / "kit")
    info = packages / "kit-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: kit\nVersion: 1.0\n")
    (info / "RECORD").write_text("kit/__init__.py,,\n")
    (info / "direct_url.json").write_text(json.dumps({"url": package.parent.as_uri(), "dir_info": {}}))


@pytest.mark.parametrize(
    ("folder", "install"),
    [("src/kit", editable_by_path), ("library", editable_by_finder), ("python/kit", from_a_wheel)],
)
def test_an_installed_repository_gives_each_side_its_own_code(outside, tmp_path, folder, install):
    log, init = tmp_path / "log", f"{folder}/__init__.py"
    repo = outside({init: WITNESS.format(log=str(log), version="old"), "benchmarks/test_kit.py": BENCHMARK})
    repo.write({init: WITNESS.format(log=str(log), version="new")})
    install(environment(repo), repo.root / folder)
    run = repo.gate("benchmarks")
    assert set(log.read_text().split()) == {"old", "new"}
    assert run.report["imported"] == {"change": [init], "base": [init]}


def test_a_module_that_the_revision_lacks_is_not_borrowed_from_the_working_tree(outside):
    repo = outside({"src/other.py": "", "benchmarks/test_kit.py": BENCHMARK})
    repo.write({"src/kit/__init__.py": FAST})
    editable_by_path(environment(repo), repo.root / "src/kit")
    run = repo.gate("benchmarks")
    assert (run.returncode, run.statuses) == (0, {"test_work": "not compared"})
    assert "No module named 'kit'" in run.results["test_work"]["detail"]
    assert "could not be compared" in run.stdout


def test_a_repository_that_holds_the_gate_compares_with_a_revision_from_before_it(outside):
    repo = outside({"kit.py": FAST, "test_kit.py": BENCHMARK})
    shutil.copytree(Path(repo.env["PYTHONPATH"], "llm_gate"), repo.root / "tools/llm_gate")
    repo.env["PYTHONPATH"] = str(repo.root / "tools")
    assert repo.gate().results["test_work"]["ops_on_head"] > 0


def test_a_process_that_a_benchmark_starts_gets_that_sides_code(outside, tmp_path):
    log = tmp_path / "log"
    suite = """
        import subprocess, sys
        def test_child(benchmark):
            subprocess.run([sys.executable, "-c", "import kit"], check=True)
            benchmark(sum, range(999))
    """
    repo = outside({"src/kit.py": WITNESS.format(log=str(log), version="old"), "test_kit.py": suite})
    repo.write({"src/kit.py": WITNESS.format(log=str(log), version="new")})
    editable_by_path(environment(repo), repo.root / "src/kit")
    repo.gate("test_kit.py")
    assert set(log.read_text().split()) == {"old", "new"}


def test_code_that_escapes_the_redirection_voids_the_comparison(outside):
    repo = outside({"src/kit.py": FAST, "test_kit.py": BENCHMARK})
    repo.write({"src/kit.py": SLOW})
    early = f"import sys; sys.path.insert(0, {str(repo.root / 'src')!r}); import kit"
    (environment(repo) / "kit.pth").write_text(early)
    run = repo.pytest("test_kit.py", "--benchmark-against=HEAD", *QUICK)
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "src/kit.py" in run.stderr and "void" in run.stderr


def test_ignored_files_reach_both_sides_and_the_build_runs_in_each(outside, tmp_path):
    log = tmp_path / "log"
    repo = outside(
        {
            ".gitignore": "_version.py\nbuilt.py\ndata/\n",
            "kit/__init__.py": "from kit import _version\nfrom kit.built import work\nopen('data/x').close()",
            "kit/built.in": WITNESS.format(log=str(log), version="old"),
            "test_kit.py": BENCHMARK,
        }
    )
    new = WITNESS.format(log=str(log), version="new")
    repo.write({"kit/_version.py": "", "data/x": "", "kit/built.in": new, "kit/built.py": "stale"})
    run = repo.gate("--benchmark-gate-build", "cp kit/built.in kit/built.py")
    assert run.statuses == {"test_work": "unchanged"}
    assert set(log.read_text().split()) == {"old", "new"}
