"""Tools: typed Python functions that a model calls."""

from llm_envs.tools.arithmetic import calculator
from llm_envs.tools.toolbox import Toolbox

__all__ = ["Toolbox", "calculator"]
