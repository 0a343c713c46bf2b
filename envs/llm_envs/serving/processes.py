"""Running an agent that is a command, and ending the processes that an agent started."""

import atexit
import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import IO, Any

from llm_data.chat.messages import plain, text_of
from llm_data.extras import require
from llm_data.unicode import utf8, valid_text
from llm_envs.environments.protocol import Prompt
from llm_envs.threads.calling import call

MARK = "LLM_ENVS_EPISODE"
"""The variable that names a process's episode. Children inherit it, even those that leave the group."""

_PLACEHOLDER = re.compile(r"(-[\w-]+=)?\{(prompt|messages|seed|info\.([^{}]+))\}")
_SECRET_NAME = re.compile(
    r"(KEYS?|TOKEN|SECRETS?|PASS(WORD|WD)|_PWD|CREDENTIALS?|(^|_)(PASS|AUTH|PAT|HEADERS))\d*(_|$)"
    r"|^GIT_CONFIG_(COUNT|VALUE_\d+)$",  # Git fails if these come without their GIT_CONFIG_KEY_n.
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(r"(sk-|hf_|gsk_|xai-|AIza|ghp_|github_pat_)[\w-]{8,}|.*://[^/\s:@]*:[^/\s]+@.*")
"""A provider's key, or a URL with a password."""
_MOST_OUTPUT = 2**20
_EXIT_SECONDS = 2.0


def command_environ(own: Mapping[str, str], host: str) -> dict[str, str]:
    """This process's variables without its secrets, and then ``own``."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not _SECRET_NAME.search(name) and not _SECRET_VALUE.fullmatch(value)
    }
    direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), host]))
    # openai-agents would upload each conversation to OpenAI, with the episode's key.
    return inherited | {"NO_PROXY": direct, "no_proxy": direct, "OPENAI_AGENTS_DISABLE_TRACING": "1", **own}


def arguments(command: Sequence[str], prompt: Prompt) -> list[str]:
    """Only a whole argument, or a whole option's value, is filled in. So no text ever enters a script."""
    filled, whole = [], _placeholders(command)
    for argument in command:
        if found := _PLACEHOLDER.fullmatch(argument):
            option, name, column = found.groups()
            if column and column not in prompt.info:
                raise ValueError(
                    f"The command has {argument}, but the prompt's columns are {list(prompt.info)}"
                )
            known = {"prompt": _text(prompt), "messages": prompt.messages, "seed": prompt.seed}
            value = prompt.info[column] if column else known[name]
            argument = (option or "") + valid_text(
                value if isinstance(value, str) else json.dumps(plain(value))
            )
        elif inside := [part[2] for part in _PLACEHOLDER.finditer(argument) if part[2] not in whole]:
            raise ValueError(
                f"The command has {{{inside[0]}}} inside {argument!r:.80}, where it would stay as it is. "
                "Make it a whole argument, or the whole value of an --option="
            )
        filled.append(argument)
    return filled


def _placeholders(command: Sequence[str]) -> set[str]:
    """The names of those that are filled in."""
    return {found[2] for found in map(_PLACEHOLDER.fullmatch, command) if found}


def _text(prompt: Prompt) -> str:
    return next((text_of(m) for m in reversed(prompt.messages) if m["role"] == "user"), "")


class Processes:
    """Those of one episode."""

    def __init__(self, mark: str) -> None:
        self._mark = mark
        self._leader: subprocess.Popen[bytes] | None = None

    async def run(self, command: Sequence[str], prompt: Prompt, environ: Mapping[str, str]) -> str:
        """The end of what the command prints. It prints to files, as a child may hold a pipe open."""
        with (
            tempfile.TemporaryFile() as given,
            tempfile.TemporaryFile() as out,
            tempfile.TemporaryFile() as err,
        ):
            if not _placeholders(command) & {"prompt", "messages"}:
                given.write(utf8(_text(prompt)))
                given.seek(0)
            self._leader = subprocess.Popen(
                arguments(command, prompt),
                stdin=given,
                stdout=out,
                stderr=err,
                env=environ,
                start_new_session=True,
            )
            _running.add(self)
            if status := await call(self._leader.wait):
                raise ChildProcessError(
                    f"{command[0]} exited with {status}: {_tail(err, 2000) or _tail(out, 2000)}"
                )
            return _tail(out, _MOST_OUTPUT)

    def end(self) -> None:
        """Ask them all to exit, and kill those that do not. This blocks."""
        psutil = require("psutil", "agents")
        for sent in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):  # A process may start one as it ends.
            if not (found := self._find(psutil)):
                break
            for process in found:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(sent)
            _wait(psutil, found)
        _running.discard(self)

    def _find(self, psutil: Any) -> set[Any]:
        """Those in the command's session or with the episode's mark, and their descendants."""
        this, found = psutil.Process(), set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if (
                    process == this
                    or process.create_time() < this.create_time()
                    or not _lives(psutil, process)
                ):
                    continue
                in_session = self._leader is not None and os.getsid(process.pid) == self._leader.pid
                if in_session or process.environ().get(MARK) == self._mark:
                    found |= {process, *process.children(recursive=True)}
        return found


def _lives(psutil: Any, process: Any) -> bool:
    """An orphan stays a zombie where nothing reaps it, as in many containers."""
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _wait(psutil: Any, processes: set[Any]) -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    while time.monotonic() < deadline and any(_lives(psutil, process) for process in processes):
        time.sleep(0.01)


def _tail(file: IO[bytes], size: int) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - size))
    return file.read(size).decode(errors="backslashreplace").strip()


_running: set[Processes] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)


@atexit.register
def _end_all() -> None:
    """A command has a session of its own, so the Ctrl-C that ends this program does not reach it."""
    for processes in list(_running):
        processes.end()
