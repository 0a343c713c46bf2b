"""Maths answers, compared by math-verify.

math-verify bounds its time with signals, which work only on a main thread, and an answer like 9^9^9^9 can
hold the interpreter for good. So it runs in a process of its own, which is killed if it overruns.
"""

import contextlib
import functools
import json
import selectors
import subprocess
import sys
import threading
import weakref
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from llm_data.chat.messages import Message
from llm_data.extras import require
from llm_envs.rewards.text import final_answer, reference

_START_SECONDS = 120.0


@dataclass(frozen=True)
class MathAnswer:
    """1 if the reply's answer equals ``info[column]`` as mathematics, so that 0.5 is 1/2, and otherwise 0.

    The reference may be bare (42, ``\\frac{1}{2}``) or a worked solution that ends in "#### 42" or
    ``\\boxed{42}``. One that cannot be read is a failure.

    Attributes:
        column: where the prompt keeps the reference.
        timeout: an answer that takes more seconds than this to compare is wrong.
    """

    column: str = "answer"
    _: KW_ONLY
    timeout: float = 5.0

    def __post_init__(self) -> None:
        if not self.timeout > 0:
            raise ValueError(f"timeout must be positive, got {self.timeout}")
        require("math_verify", "math")

    def __call__(self, messages: list[Message], info: dict[str, Any]) -> float:
        right = str(reference(info, self.column)).rpartition("####")[2].strip()
        verdict = _verifier().compare(right, final_answer(messages), self.timeout)
        if verdict is None:
            raise ValueError(f"math-verify finds no answer in the reference {right!r:.80}")
        return float(verdict)


class _Verifier:
    """The child process. It starts at the first question, and exits when its input closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: Any = None

    def compare(self, right: str, answer: str, seconds: float) -> bool | None:
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self._start()
            self._child.stdin.write(json.dumps([right, answer]) + "\n")
            self._child.stdin.flush()
            verdict: bool | None = json.loads(self._read(seconds) or "false")
            return verdict

    def _start(self) -> None:
        # Run by its path, so that the child imports neither this package nor torch.
        command = [sys.executable, "-P", str(Path(__file__).with_name("maths_child.py"))]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._stop = weakref.finalize(self, _kill, self._child)
        if not self._read(_START_SECONDS):
            raise RuntimeError("The process that runs math-verify did not start")

    def _read(self, seconds: float) -> str:
        """The child's next line, or "" once it has been stopped for giving none."""
        with selectors.DefaultSelector() as selector:  # select() fails once 1,024 files are open
            selector.register(self._child.stdout, selectors.EVENT_READ)
            ready = selector.select(seconds)
        line: str = self._child.stdout.readline() if ready else ""
        if not line:
            self._stop()
        return line


def _kill(child: subprocess.Popen[str]) -> None:
    with contextlib.suppress(BrokenPipeError), child:
        child.kill()


_verifier = functools.cache(_Verifier)
