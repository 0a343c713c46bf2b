"""Optional dependencies, imported only when they are used."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import ``module``, or say which extra of llm-data provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module} ({error}). In a clone of llm-data, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
