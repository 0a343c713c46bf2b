"""The gate's handle on one worker process: starting it, giving it turns, and surviving its death."""

import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm_gate.imports import Proof
from llm_gate.repository import GateError
from llm_gate.settings import Settings, file_of
from llm_gate.turns import Message

# The worker must run this very gate, even where the repository under test holds another version of it.
BOOT = (
    "import sys; sys.path.insert(0, sys.argv[1]); import llm_gate; del sys.path[0]; "
    "from llm_gate.worker import main; sys.exit(main(int(sys.argv[2])))"
)


@dataclass
class Project:
    """What every worker needs to know, and what each tree's workers were seen to import."""

    settings: Settings
    root: Path
    files: list[str]
    source_folders: list[str]
    proofs: dict[Path, Proof] = field(default_factory=dict)

    def record(self, tree: Path, proof: Proof) -> None:
        if proof["strays"]:
            raise GateError(
                f"a side imported {', '.join(proof['strays'][:5])} from {self.root}, and not from its own "
                "copy, so the comparison would be void. Something loads it by an absolute path, "
                "or before pytest starts."
            )
        total = self.proofs.setdefault(tree, Proof(own=[], strays=[], extensions=[]))
        total["own"] += proof["own"]
        total["extensions"] += proof["extensions"]


class Stopped(Exception):
    """A benchmark ended early on ``side``: it failed, crashed or hung, or else was skipped."""

    def __init__(self, side: "Side", detail: str, skipped: bool = False) -> None:
        self.side, self.detail, self.skipped = side, detail, skipped


def _above(name: str, notes: dict[str, str]) -> str | None:
    """The note on the file of benchmark ``name``, or on a folder that holds it."""
    file = Path(file_of(name))
    return next((text for place, text in notes.items() if file.is_relative_to(file_of(place))), None)


class Side:
    """A worker in ``tree`` that collects ``targets``. It starts when first needed, and again if it dies."""

    def __init__(self, project: Project, tree: Path, targets: list[str], seed: int) -> None:
        self.tree = tree
        self._project, self._seed = project, seed
        self._targets = [f"{tree}/{target}" for target in targets if (tree / file_of(target)).exists()]
        self._process: subprocess.Popen[bytes] | None = None
        self._collected: Message | None = None if self._targets else {"names": [], "errors": {}}
        self._in_benchmark = self._answered = False

    def start(self) -> None:
        """Launch the worker without waiting for it, so that two can start at once."""
        if self._process or not self._targets:
            return
        project, settings = self._project, self._project.settings
        folder = Path(tempfile.mkdtemp(dir=self.tree.parent))
        self._log, self._log_start, self._collected = folder / "log", 0, None
        self._connection, theirs = multiprocessing.Pipe()
        directory = self.tree / os.path.relpath(settings.directory, project.root)
        inside = settings.directory.is_relative_to(project.root) and directory.is_dir()
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", BOOT, str(Path(__file__).parents[1]), str(theirs.fileno())],
                cwd=directory if inside else self.tree,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        root = re.compile(re.escape(str(project.root)) + "(?=/|$)")
        arguments = [root.sub(lambda _: str(self.tree), argument) for argument in settings.arguments]
        arguments += [f"--basetemp={folder}/tmp", "--maxfail=0", "--no-header", *self._targets]
        self.send(root=project.root, tree=self.tree, files=project.files, arguments=arguments)

    def _environment(self) -> dict[str, str]:
        # PYTHONPATH, unlike the import hook, also reaches the processes that a benchmark starts.
        path = [str(self.tree / folder) for folder in self._project.source_folders]
        path += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        return {"PYTHONHASHSEED": str(self._seed), **os.environ, "PYTHONPATH": os.pathsep.join(path)}

    def collect(self) -> tuple[list[str], dict[str, str]]:
        """The names of the benchmarks, and the errors of the files that could not be collected."""
        if self._collected is None:
            self.start()
            try:
                self._collected = self.receive()
            except Stopped as stopped:
                if missing := re.search(r"^ERROR: not found: (.*)", stopped.detail, re.MULTILINE):
                    raise GateError(f"no such test: {missing[1].removeprefix(f'{self.tree}/')}") from None
                self._collected, self._targets = {"names": [], "errors": {".": stopped.detail}}, []
        return self._collected["names"], self._collected["errors"]

    def why_not(self, name: str) -> str | None:
        """The collection error that hides benchmark ``name``, if one does."""
        return _above(name, self.collect()[1])

    def why_skipped(self, name: str) -> str | None:
        """The reason that the file or folder of benchmark ``name`` gave, if it skipped itself whole."""
        self.collect()
        return _above(name, (self._collected or {}).get("skips", {}))

    def prepare(self, name: str) -> None:
        """Make sure that a worker is running, and that it has collected benchmark ``name``."""
        self.start()
        if name not in self.collect()[0]:
            raise Stopped(self, self.why_not(name) or "It was not collected again. Is its id random?")
        self._log_start = self._log.stat().st_size  # What came before is about other benchmarks.

    def send(self, **message: Any) -> None:
        self._answered = False
        with contextlib.suppress(OSError):  # The next receive reports a dead worker.
            self._connection.send(message)
        self._signal(signal.SIGCONT)

    def receive(self) -> Message:
        """The worker's next message. The worker is then frozen, so that its threads take no one's turn."""
        message = self._wait()
        self._signal(signal.SIGSTOP)
        self._answered, self._in_benchmark = True, message["event"] == "waiting"
        if "proof" in message:
            self._project.record(self.tree, message["proof"])
        if message["event"] in ("failed", "skipped"):
            raise Stopped(self, message["detail"], message["event"] == "skipped")
        return message

    def _wait(self) -> Message:
        assert self._process
        timeout = self._project.settings.timeout
        deadline = time.monotonic() + timeout
        # A worker's children may hold the connection open after it has died, so watch the process too.
        while not self._connection.poll(0.1) and self._process.poll() is None:
            if time.monotonic() > deadline:
                self._process.send_signal(signal.SIGABRT)  # pytest's fault handler logs the stack.
                self._end(grace=2)
                raise self._death(f"It hung: no answer in {timeout:g} s (--benchmark-gate-timeout)")
        with contextlib.suppress(EOFError, OSError):
            if self._connection.poll():
                return dict(self._connection.recv())
        code = self._end(grace=2)
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        raise self._death(f"Its process {cause}")

    def _death(self, cause: str) -> Stopped:
        lines = self._log.read_bytes()[self._log_start :].decode(errors="replace").splitlines()
        ours = ("/_pytest/", "/pluggy/", "/llm_gate/", "/pytest_benchmark/", "Extension modules:")
        tail = "\n".join([line for line in lines if not any(part in line for part in ours)][-30:])
        return Stopped(self, f"{tail}\n{cause}.".lstrip())

    def abandon(self) -> None:
        """Leave the current benchmark, if any, because it stopped on the other side."""
        if self._in_benchmark:
            self.send(do="finish")
            with contextlib.suppress(Stopped):
                self.receive()

    def close(self) -> None:
        """End the worker and all that it started. An idle one first gets to tear its fixtures down."""
        if self._process:
            idle = self._answered and not self._in_benchmark
            self.send()
            self._end(grace=10 if idle else 0)

    def _end(self, grace: float) -> int:
        assert self._process
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._signal(signal.SIGKILL)
        self._connection.close()
        code, self._process, self._in_benchmark = self._process.wait(), None, False
        return code

    def _signal(self, number: int) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)
