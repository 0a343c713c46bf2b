"""The actor: one policy and one copy of the environment, playing many groups at once."""

import asyncio
import contextlib
import copyreg
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llm_data.extras import require
from llm_data.shipping import Shipment, ship
from llm_data.timing import StageTimer, stage
from llm_envs.cluster.broadcast import Broadcast, unpacked
from llm_envs.collectors.player import Job
from llm_envs.environments.env import Env
from llm_envs.environments.rollout import play_group
from llm_envs.policies.outgoing import PeftForm
from llm_envs.policies.protocol import Policy, Sampling, SupportsAdapters, SupportsClose
from llm_envs.policies.vllm.policy import VLLMPolicy, VLLMServerPolicy

_FIELDS = ("busy", "tokens", "calls")


class Worker:
    """Each job names the weights to play it with, so a new worker can take any lost worker's place."""

    async def start(self, env: Env, make_policy: Callable[[], Policy]) -> tuple[PeftForm, Sampling | None]:
        """Build the policy, and give what it takes of a PEFT model, and its sampling settings.

        This is not ``__init__``, where an error in the user's code would look like a lost worker.
        """
        with _picklable_errors():
            self._env, self._policy = env, make_policy()
        self._serial = 0
        self._reported = env.failures.copy()
        self._loading = asyncio.Lock()
        self._timer, self._started = StageTimer(max_spans=1).__enter__(), time.monotonic()
        sampling = getattr(self._policy, "sampling", None)
        return _peft_form(self._policy), sampling if isinstance(sampling, Sampling) else None

    async def catch_up(self, broadcasts: Sequence[Broadcast]) -> None:
        """Load those that are new to this worker."""
        for broadcast in broadcasts:
            if broadcast.serial > self._serial:
                # A cancelled job must not remove files that the policy is still reading.
                await asyncio.shield(self._load(broadcast))

    async def play(self, job: Job, broadcasts: Sequence[Broadcast]) -> tuple[Shipment, Counter[str]]:
        """The group, and the failures that this worker has yet to report."""
        await self.catch_up(broadcasts)
        with _picklable_errors():
            group = await play_group(self._env, self._policy, job.prompt, job.seeds, job.sampling)
        failures, self._reported = self._env.failures - self._reported, self._env.failures.copy()
        return ship(group.columns()), failures

    async def timings(self) -> dict[str, float]:
        """Each stage's own figures. The timer's shares of a trainer's time mean nothing in a worker."""
        stages = {name.replace(" ", "_"): line for name, line in self._timer.totals().items() if line.calls}
        flat = {f"{name}/{field}": getattr(line, field) for name, line in stages.items() for field in _FIELDS}
        return flat | {"uptime": time.monotonic() - self._started}

    async def close(self) -> None:
        """Let the policy remove its files, which killing the process would not."""
        if isinstance(self._policy, SupportsClose):
            await self._policy.close()

    async def _load(self, broadcast: Broadcast) -> None:
        async with self._loading:
            if broadcast.serial > self._serial:
                with (
                    stage("weight sync"),
                    unpacked(broadcast, await asyncio.gather(*broadcast.parts)) as weights,
                    _picklable_errors(),
                ):
                    await self._policy.update_weights(weights, broadcast.version)
                self._serial = broadcast.serial


def _peft_form(policy: object) -> PeftForm:
    if isinstance(policy, SupportsAdapters) and policy.takes_adapters:
        return "adapter"
    return "merged" if isinstance(policy, VLLMPolicy | VLLMServerPolicy) else "state dict"


@contextlib.contextmanager
def _picklable_errors() -> Iterator[None]:
    """Let an error reach the driver as its own type.

    Unpickling calls an exception's constructor with its ``args``, which fails if the constructor requires
    others, as those of most HTTP clients' errors do. Such a class is then pickled without its constructor.
    """
    try:
        yield
    except Exception as error:
        if not _survives_pickling(error):
            copyreg.pickle(type(error), _reduce)
        raise


def _survives_pickling(value: object) -> bool:
    pickle = require("ray.cloudpickle", "ray")
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def _reduce(error: Exception) -> tuple[Any, ...]:
    args = error.args if _survives_pickling(error.args) else (str(error),)
    return _rebuild, (type(error), args, {k: v for k, v in vars(error).items() if _survives_pickling(v)})


def _rebuild(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error
