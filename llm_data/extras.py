"""Optional dependencies, imported only when they are used."""

import importlib
import importlib.metadata
import shlex
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import ``module``, or say how to install the extra of llm-data that provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        advice = f"In a clone of llm-data, run: pip install '.[{extra}]'"
        if needs := _requirements(extra):
            advice += f"\nWith no clone, run: pip install {shlex.join(needs)}"
        raise ModuleNotFoundError(f"This needs {module} ({error}). {advice}", name=error.name) from error


def _requirements(extra: str) -> list[str]:
    """What the installed llm-data lists for ``extra``."""
    installed = importlib.metadata.distributions(name="llm-data")
    lines = [line.partition(";") for package in installed for line in package.requires or ()]
    return sorted({need.strip() for need, _, marker in lines if f"'{extra}'" in marker.replace('"', "'")})
