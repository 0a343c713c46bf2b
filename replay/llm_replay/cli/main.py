"""Look into stores of rollouts, check them, and move rows in and out."""

import argparse
import importlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Sequence

from llm_replay import cli


def build_parser() -> argparse.ArgumentParser:
    """A subcommand is a module with ``add_parser(subparsers)`` and ``run(args) -> int``."""
    parser = argparse.ArgumentParser(prog="llm-replay", description=__doc__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for _, name, _ in pkgutil.iter_modules(cli.__path__):
        if name != "main" and not name.startswith("_"):
            command, known = importlib.import_module(f"{cli.__name__}.{name}"), set(subparsers.choices)
            command.add_parser(subparsers)
            for added in subparsers.choices.keys() - known:
                subparsers.choices[added].set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 if all is well, 1 if a check found a fault, and 2 if the command could not be run."""
    args = build_parser().parse_args(argv)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # A pager or `head` has seen enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (OSError, ValueError, ImportError) as error:
        print(f"llm-replay: {error}", file=sys.stderr)
        return 2
    except Exception:  # Python's own status for a crash is 1, which a CI job would take for a finding.
        traceback.print_exc()
        return 2
    return status


if __name__ == "__main__":
    sys.exit(main())
