import os
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.conftest import MODEL

HERE = Path(__file__).parent
PROGRAM, QUICKSTART = HERE / "program.py", HERE.parents[1] / "docs" / "tutorials" / "quickstart.py"
# Without this capability, root is held to a file's mode like anyone else.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
PACKAGES = ("llm_data", "llm_envs", "llm_replay", "llm_gate")


def test_the_wheel_holds_the_packages_and_nothing_else(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == set(PACKAGES)
    assert {f"{package}/py.typed" for package in PACKAGES} <= set(names)


def test_the_required_dependencies_are_enough_for_the_record_and_the_buffers(fresh, wheel):
    fresh.install(wheel)
    assert "No module named 'transformers'" in fresh.run("python", "-c", "import transformers", status=1)
    assert f"ran from {fresh.site}" in fresh.run("python", PROGRAM, "store")
    assert "2 of 2 rows are intact" in fresh.run("llm-replay", "verify", "store")
    fresh.run("llm-replay", "view", "store", "-o", "page.html")
    assert "<script" in (fresh.work / "page.html").read_text()

    advice = fresh.run("llm-replay", "export", "store", "rows.parquet", status=2)
    assert "pip install '.[files]'" in advice
    fresh.run(*shlex.split(re.search("With no clone, run: (.*)", advice)[1]))
    assert "Wrote 2 rows" in fresh.run("llm-replay", "export", "store", "rows.parquet")


def test_every_module_imports_with_no_extra_and_each_missing_extra_is_named(fresh, wheel):
    fresh.install(wheel)
    errors = fresh.run("python", HERE / "missing_extras.py").split("---")[1:]
    named = [re.search(r"pip install '\.\[(.+)\]'\n.*pip install '\w", error)[1] for error in errors]
    assert named == ["transformers", "files", "math", "vllm", "vllm-client", "ray", "ray"]


@pytest.mark.parametrize("has_home", [True, False], ids=["with a home", "with no writable cache"])
def test_a_read_only_install_works(fresh, wheel, has_home):
    fresh.install(wheel)
    home = fresh.work / "home"
    home.mkdir(mode=0o755 if has_home else 0o555)
    fresh.run("chmod", "-R", "a-w", fresh.site)
    try:
        fresh.run(*AS_A_USER, "touch", fresh.site / "llm_data" / "proof", status=1)
        places = {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")}
        assert f"ran from {fresh.site}" in fresh.run(*AS_A_USER, "python", PROGRAM, "store", **places)
        assert list(fresh.site.rglob("*.nbi")) == []
        assert bool(list(home.rglob("*.nbi"))) == has_home  # the compiled kernels are kept where they can be
    finally:
        fresh.run("chmod", "-R", "u+w", fresh.site)


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_the_quickstart_and_the_command_run_outside_the_checkout(fresh, source, request):
    place = request.getfixturevalue(source)
    fresh.install(f"{place}[transformers]" if source == "wheel" else f"llm-data[transformers] @ {place}")
    shutil.copy(QUICKSTART, fresh.work)
    out = fresh.run("python", "quickstart.py", "--steps", "1", "--device", "cpu")
    assert re.search(r"^held-out reward: \d\.\d\d -> \d\.\d\d$", out, re.M)
    (run,) = (fresh.work / "runs").iterdir()
    assert "Which is a" in fresh.run("llm-replay", "show", run, "--tokenizer", MODEL)
