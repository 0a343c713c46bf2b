"""The entry point. Every pytest run loads this module, so it imports the gate only when asked to."""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest


def positive(text: str) -> float:
    value = float(text.removesuffix("%"))
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("benchmark-gate", "comparing benchmarks with a git revision")
    group.addoption(
        "--benchmark-against",
        metavar="REF",
        help="Run the benchmarks on REF's code and on the working tree, in turns, "
        "and fail on a confirmed slowdown or growth in peak memory.",
    )
    for name, kind, metavar, default, text in [
        ("threshold", positive, "PERCENT", 5, "The slowdown that fails. Default: 5."),
        ("memory", positive, "PERCENT", 10, "The growth in peak memory that fails. Default: 10."),
        ("time", positive, "SECONDS", 1, "How long to time each benchmark for. Default: 1."),
        ("timeout", positive, "SECONDS", 120, "How long a set-up or call may take. Default: 120."),
        ("build", str, "COMMAND", None, "A shell command that builds each side's copy of the code."),
        ("markdown", Path, "PATH", None, "Write the report there as Markdown."),
        ("json", Path, "PATH", None, "Write the report there as JSON."),
    ]:
        group.addoption(f"--benchmark-gate-{name}", type=kind, metavar=metavar, default=default, help=text)


def _asked(config: pytest.Config, options: argparse.Namespace) -> bool:
    # A worker inherits the option when it comes from addopts, and must not start a gate of its own.
    in_worker = config.pluginmanager.has_plugin("llm_gate.worker")
    return getattr(options, "benchmark_against", None) is not None and not in_worker


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Iterator[None]:
    options = early_config.known_args_namespace
    if _asked(early_config, options):
        sys.dont_write_bytecode = True  # Not even a __pycache__ appears in the working tree.
        options.cov_source = []  # pytest-cov would start here, and could trace the workers too.
    yield


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if not _asked(config, config.option) or config.option.help or config.option.collectonly:
        return None
    if not hasattr(config.option, "benchmark_only"):
        raise pytest.UsageError("--benchmark-against needs pytest-benchmark: pip install pytest-benchmark")
    if os.name != "posix":
        raise pytest.UsageError("--benchmark-against needs Linux or macOS")
    from llm_gate.command import main

    return main(config)
