"""Import every module of the library, then print what a use of each missing extra says."""

import importlib
import pkgutil

from llm_data import Trajectories
from llm_data.files import to_arrow
from llm_envs import VLLMPolicy, VLLMServerPolicy
from llm_envs.cluster import RayCollector
from llm_envs.rewards import MathAnswer
from llm_envs.tasks import guessing_game
from llm_envs.tools import Toolbox, calculator
from llm_replay.cluster import RayBuffer

for name in ("llm_data", "llm_envs", "llm_replay"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        importlib.import_module(module.name)

uses = [
    lambda: Toolbox([calculator]),
    lambda: to_arrow(Trajectories.from_lists([], [])),
    MathAnswer,
    lambda: VLLMPolicy(None, None),
    lambda: VLLMServerPolicy("http://127.0.0.1:1", None),
    lambda: RayCollector(guessing_game(1), [dict]),
    lambda: RayBuffer(dict),
]
for use in uses:
    try:
        use()
    except ModuleNotFoundError as error:
        print(f"---\n{error}")
