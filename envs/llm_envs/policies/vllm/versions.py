"""The releases of vLLM whose calls have been checked. The ``vllm`` extra allows the same."""

import re
from typing import Any

from llm_data.extras import require

OLDEST, NEWEST = (0, 32), (0, 36)


def require_vllm() -> Any:
    """The installed vLLM."""
    vllm = require("vllm", "vllm")
    require_checked(vllm.__version__, "The installed vLLM")
    return vllm


def require_checked(version: str, subject: str) -> None:
    """Refuse other releases. The calls for training change in most, and some such changes fail silently."""
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        (major, oldest), (_, newest) = OLDEST, NEWEST
        raise RuntimeError(
            f"{subject} is version {version}, but llm-data works with {major}.{oldest} to {major}.{newest}. "
            f"Run: pip install 'vllm>={major}.{oldest},<{major}.{newest + 1}'"
        )
