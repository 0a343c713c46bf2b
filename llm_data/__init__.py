"""The record of a rollout, and what is computed from it."""

from llm_data.auditing import *  # noqa: F403
from llm_data.chat import *  # noqa: F403
from llm_data.files import *  # noqa: F403
from llm_data.objectives import *  # noqa: F403
from llm_data.record import *  # noqa: F403
from llm_data.scoring import *  # noqa: F403
from llm_data.timing import StageTimer, stage  # noqa: F401
