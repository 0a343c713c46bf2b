"""The few things a policy asks of vLLM, wherever it runs.

vLLM keeps a *label* for its weights and reports which label sampled each token. Every update sets a new
one, so a reply proves which weights made it, even after a restart that the policy never saw.
"""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from llm_envs.policies.vllm.prompts import EnginePrompt
from llm_envs.policies.weight_stream import WeightStream

FRESH_LABEL = "default"
"""The label of an engine that has the weights it started with."""

ADAPTER_NAME = "llm-data"

CACHE_KEPT = "vLLM could not drop the keys and values that the old weights computed"

NO_ROOM = (
    "vLLM's cache has taken all the free memory of its GPU, which leaves none for {}. Start the engine with "
    "gpu_memory_utilization: about 0.3 if it shares the trainer's GPU, and 0.9 if it has its own."
)

NOT_A_LOG_PROB = -9999.0
"""What vLLM reports in place of NaN and minus infinity."""


class EngineInfo(NamedTuple):
    """The settings that an engine was started with."""

    identity: str
    """The same for all the policies that sample from this engine."""
    context_length: int
    log_probs_mode: str
    has_lora: bool
    label: str
    reads_images: bool
    returns_support: bool
    returns_routes: bool
    fills_our_gpu: bool = False
    """Whether its cache has taken all that was free on a GPU which this process sees."""


class Completion(NamedTuple):
    """One finished request. ``labels`` has an entry for each token."""

    ids: list[int]
    log_probs: list[float]
    labels: list[str]
    finish_reason: str
    prompt_ids: list[int] | None = None
    """What vLLM read, if the prompt has images."""
    support: list[list[int]] | None = None
    routes: NDArray[Any] | None = None


INTERRUPTED = Completion([], [], [], "abort")


class Engine(Protocol):
    """Any method may raise ``ConnectionError``, which means that trying again could help."""

    info: EngineInfo

    @property
    def takes_tensors(self) -> bool:
        """Whether ``load_tensors`` works. If not, weights go through a folder."""

    def hf_config(self) -> dict[str, Any]:
        """What the model's config.json holds."""

    async def sample(self, prompt: EnginePrompt, params: dict[str, Any], adapted: bool) -> Completion:
        """Sample with vLLM's ``SamplingParams(**params)``, through the adapter if ``adapted``."""

    async def label(self) -> str:
        """The label of the weights that the engine now holds."""

    async def pause(self) -> None:
        """Freeze the replies under way. The three ``load`` methods need a paused engine."""

    async def load_tensors(self, stream: WeightStream) -> None: ...

    async def assist(self, stream: WeightStream) -> None:
        """Do this rank's part of ``load_tensors``, which another rank of the trainer calls."""

    async def load_folder(self, folder: Path) -> None: ...

    async def load_adapter(self, folder: Path) -> None:
        """Put this adapter in the place of the last one. ``folder`` is the same in every call."""

    async def resume(self, label: str) -> None:
        """Drop every cached key and value, those of frozen replies too, and go on under a new label."""

    async def interrupt(self) -> None:
        """End the replies under way, and stay paused."""
