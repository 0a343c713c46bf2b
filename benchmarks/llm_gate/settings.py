"""What the user asked for, and the pytest command line that each side gets from it."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

# Plugins that would distort a timing or cut it short, by one of their options, and how to quieten each.
DISTURBANCES = {
    "numprocesses": "-n0",
    "no_cov": "--no-cov",
    "timeout_method": "--timeout=0",
    "randomly_seed": "--randomly-seed=1",
}


@dataclass(frozen=True)
class Settings:
    """The gate's options. Thresholds are fractions, and times are seconds."""

    ref: str
    threshold: float
    memory_threshold: float
    seconds: float
    timeout: float
    build: str | None
    directory: Path
    targets: list[str]
    """The files, folders and test ids to run, with absolute paths."""
    arguments: list[str]
    """The rest of the command line, such as ``-k``."""

    @classmethod
    def from_config(cls, config: pytest.Config) -> "Settings":
        option, directory = config.option, config.invocation_params.dir.resolve()
        quieting = [flag for name, flag in DISTURBANCES.items() if hasattr(option, name)]
        return cls(
            ref=option.benchmark_against,
            threshold=option.benchmark_gate_threshold / 100,
            memory_threshold=option.benchmark_gate_memory / 100,
            seconds=option.benchmark_gate_time,
            timeout=option.benchmark_gate_timeout,
            build=option.benchmark_gate_build,
            directory=directory,
            targets=[_absolute(target, directory) for target in config.args],
            arguments=[*_foreign_arguments(config), *quieting, "--benchmark-enable", "--benchmark-only"],
        )


def file_of(name: str) -> str:
    """The path in a test id."""
    return name.partition("::")[0]


def _absolute(target: str, directory: Path) -> str:
    path, separator, test = target.partition("::")
    if not (directory / path).exists():
        raise pytest.UsageError(f"file or directory not found: {path}")
    return f"{(directory / path).resolve()}{separator}{test}"


def _foreign_arguments(config: pytest.Config) -> list[str]:
    """The command line without the gate's own options and without the targets."""
    kept: list[str] = []
    arguments = map(os.fspath, config.invocation_params.args)
    for argument in arguments:
        if argument.startswith(("--benchmark-against", "--benchmark-gate-")):
            if "=" not in argument:
                next(arguments)
        elif argument in ("-k", "-m"):  # The expression may be spelt like a target.
            kept += [argument, next(arguments)]
        elif argument != "--" and argument not in config.option.file_or_dir:
            kept.append(argument)
    return kept
