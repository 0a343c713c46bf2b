"""What ``--benchmark-against`` runs in place of a test session."""

import functools
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from llm_gate import report
from llm_gate.gate import Gate
from llm_gate.repository import GateError
from llm_gate.settings import Settings


def main(config: pytest.Config) -> int:
    settings, option = Settings.from_config(config), config.option
    wanted = [
        (option.benchmark_gate_markdown, report.as_markdown),
        (option.benchmark_gate_json, report.as_json),
    ]
    outputs = [(settings.directory / path, render) for path, render in wanted if path]
    for path, _ in outputs:
        _check_writable(path)
    # A cancelled CI job must still end the workers and remove the copies.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log = functools.partial(print, flush=True) if option.verbose >= 0 else lambda _: None
    try:
        with tempfile.TemporaryDirectory(prefix="benchmark-gate-", ignore_cleanup_errors=True) as scratch:
            outcome = Gate(settings, Path(scratch).resolve(), log).run()
    except GateError as error:
        raise pytest.UsageError(str(error)) from None
    except KeyboardInterrupt:
        print("The benchmark gate was interrupted.", file=sys.stderr)
        return pytest.ExitCode.INTERRUPTED
    if not outcome.results:
        print("No selected test uses the benchmark fixture, so there is nothing to compare.", file=sys.stderr)
        return pytest.ExitCode.NO_TESTS_COLLECTED
    print(f"\n{report.as_text(outcome)}", end="")
    for path, render in outputs:
        path.write_text(render(outcome), encoding="utf-8")
    return pytest.ExitCode.TESTS_FAILED if outcome.failures else pytest.ExitCode.OK


def _check_writable(path: Path) -> None:
    """Find out now, and not after minutes of measuring."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise pytest.UsageError(f"cannot write the report to {path}: {error.strerror}") from None
