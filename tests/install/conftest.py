"""Real installs by pip, in new environments outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class Environment:
    """A virtual environment, and an empty folder in which to run its commands."""

    def __init__(self, folder):
        venv.create(folder / "venv", with_pip=True)
        self.bin, self.work = folder / "venv" / "bin", folder / "work"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        self.work.mkdir()
        ours = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "NUMBA_CACHE_DIR")
        self.variables = {name: value for name, value in os.environ.items() if name not in ours}
        self.variables["PATH"] = os.pathsep.join([str(self.bin), os.environ["PATH"]])

    def run(self, *command, status=0, **variables):
        """All that the command printed, once it has ended with ``status``."""
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.work,
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def install(self, *requirements):
        self.run("pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", *requirements)


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """The working tree's source archive, and the wheel that is built from that."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "uv", "build", "--quiet", "--out-dir", folder, ROOT], check=True)
    return folder


@pytest.fixture(scope="session")
def wheel(dist):
    (file,) = dist.glob("*.whl")
    return file


@pytest.fixture(scope="session")
def git_url(dist):
    """A repository that holds the working tree as its one commit."""
    (archive,) = dist.glob("*.tar.gz")
    with tarfile.open(archive) as files:
        files.extractall(dist, filter="data")
    folder = dist / archive.name.removesuffix(".tar.gz")
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Release"]):
        subprocess.run([*git, *arguments], check=True)
    return f"git+file://localhost{folder}"


@pytest.fixture(scope="session")
def required(tmp_path_factory, wheel):
    """Just what the wheel requires. It is installed once, since torch is large."""
    environment = Environment(tmp_path_factory.mktemp("required"))
    environment.install(wheel)
    environment.run("pip", "uninstall", "--yes", "llm-data")
    return environment.site


@pytest.fixture
def fresh(tmp_path, required):
    """A new environment that has the required dependencies, and not llm-data."""
    environment = Environment(tmp_path)
    (environment.site / "required.pth").write_text(f"{required}\n")
    return environment
