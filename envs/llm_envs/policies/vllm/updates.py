"""Change an engine's weights, and know at all times which ones it holds.

1. An update is all or nothing to whoever samples. Bad weights are refused before the engine is touched.
   If the engine itself fails to load them, nothing is sampled until a later update succeeds.
2. A token counts only if its label is one that was current while its request was under way.
3. A server that restarts gets the latest weights again.
4. Nothing is sampled from a whole model that an earlier policy left in the engine.
5. An update from a sharded model succeeds on all its ranks or on none. Where several of them sample from one
   server, the lowest *leads*: it alone loads the weights, and the others take the label that it chose.
"""

import asyncio
import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from llm_envs.policies.adapters import save_adapter
from llm_envs.policies.outgoing import Outgoing
from llm_envs.policies.retry import Retry
from llm_envs.policies.staging import Staging
from llm_envs.policies.vllm.engine import FRESH_LABEL, NO_ROOM, Engine
from llm_envs.policies.weight_shapes import ExpectedWeights, read_shapes
from llm_envs.policies.weight_stream import WeightStream
from llm_envs.policies.weights import ADAPTER_CONFIG, Weights, changes_base_weights

_INTERRUPT_SECONDS = 5

# A label is "<version>-<process>-<unique>". This ends it while only adapters have been loaded.
_AS_STARTED = "-as-started"
_PROCESS = uuid.uuid4().hex[:8]


@dataclass(eq=False)
class Revision:
    """One state of the engine's weights. A request holds the one it began with, which leads to later ones."""

    label: str
    version: int
    adapted: bool
    next: "Revision | None" = None

    def versions(self) -> dict[str, int]:
        """The version of each label that a request begun at this revision may carry.

        A request uses the adapter or not for all its life, so a switch between the two ends its run.
        """
        versions = {}
        revision: Revision | None = self
        while revision is not None and revision.adapted == self.adapted:
            versions[revision.label] = revision.version
            revision = revision.next
        return versions


class _Update(NamedTuple):
    """Checked weights: a whole model or an adapter, or both when a server has to catch up."""

    model: WeightStream | Path | None = None
    adapter: Path | None = None


class _Team(NamedTuple):
    """This rank's place in an update."""

    stream: WeightStream
    unique: str
    """The end of the new label."""
    leads: bool = True
    shares_engine: bool = False


class Updater:
    """Runs updates one at a time, each to its end even if its caller is cancelled."""

    def __init__(self, engine: Engine, retry: Retry, folder: str | os.PathLike[str] | None) -> None:
        self._engine, self._retry = engine, retry
        self._expected, self._staging = ExpectedWeights(engine.hf_config), Staging(folder)
        self.latest = Revision(engine.info.label, version=0, adapted=False)
        self._kept = _Update()
        label = engine.info.label
        self._as_started = label == FRESH_LABEL or label.endswith(_AS_STARTED)
        """Whether the model's own weights are the ones that a restart brings back."""
        self._stale = not self._as_started and not label.startswith(f"0-{_PROCESS}-")
        """Whether they are an earlier run's. What this process loaded as version 0 is where a run starts."""
        self._shares_engine = False
        self._task: asyncio.Task[None] | None = None
        self._failure: Exception | None = None
        self._closed = False

    async def settled(self) -> Revision:
        """The revision that a request sent now begins with."""
        await self._idle()
        self._check_open()
        if self._failure is not None:
            raise RuntimeError(
                f"vLLM's last weight update failed, so it cannot sample until one succeeds: {self._failure}"
            ) from self._failure
        await self._check_not_stale()
        return self.latest

    async def update(self, weights: Weights, version: int) -> None:
        await self._exclusively(lambda: self._update(weights, version))

    async def repair(self, revision: Revision) -> None:
        """Called when a request begun at ``revision`` came back unusable, as it does after a restart."""
        await self._exclusively(lambda: self._repair(revision))

    async def close(self) -> None:
        await self._idle()
        self._closed = True
        await asyncio.to_thread(self._staging.remove)

    async def _check_not_stale(self) -> None:
        if not self._stale:
            return
        if await self._engine.label() != FRESH_LABEL:
            raise RuntimeError(
                "vLLM holds weights that an earlier run or another policy loaded, which are not version 0 of "
                "this one. Send the whole model first, with Collector(..., weights=model) or update_weights, "
                "or restart vLLM. To evaluate during a run, use its policy: evaluate(..., sampling=...)."
            )
        self._stale, self._as_started = False, True  # It has restarted since.
        self.latest = replace(self.latest, label=FRESH_LABEL)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("The policy is closed")

    async def _idle(self) -> None:
        while self._task is not None and not self._task.done():
            await asyncio.wait([self._task])

    async def _exclusively(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        await self._idle()
        self._check_open()
        self._task = asyncio.create_task(work())
        await asyncio.shield(self._task)

    async def _update(self, weights: Weights, version: int) -> None:
        try:
            outgoing, team = await asyncio.to_thread(self._meet, weights)
            takes_stream = outgoing.peft_model is None and self._engine.takes_tensors
            async with outgoing.stream.on_all_ranks("preparing weights", gathers=not takes_stream):
                update = await asyncio.to_thread(self._prepare, outgoing, team.leads)
                if update.model is None:
                    await self._retry.run("A weight update", self._check_not_stale)
                elif team.shares_engine:  # Once a transfer has begun, the ranks cannot wait for the server.
                    await self._retry.run("A weight update", self._engine.label)
            self._shares_engine = team.shares_engine
            await self._apply(update, version, team)
        finally:
            needed = [path for path in self._kept if isinstance(path, Path)]
            await asyncio.to_thread(self._staging.keep_only, needed)

    async def _repair(self, revision: Revision) -> None:
        if revision is not self.latest or self._failure is not None:
            return
        label = await self._engine.label()
        if label == revision.label:
            return
        if label != FRESH_LABEL:
            raise RuntimeError(
                f"Something else set vLLM's weights to {label!r}. Give each policy an engine of its own."
            )
        if self._shares_engine:
            raise RuntimeError(
                "The server has restarted. Call update_weights on all the ranks that share it."
            )
        update = self._kept._replace(model=self._model_after_restart(label))
        await self._apply(update, revision.version, _Team(WeightStream({}), _unique()))

    def _meet(self, weights: Weights) -> tuple[Outgoing, _Team]:
        engine = self._engine
        outgoing = Outgoing.of(weights, "adapter" if engine.info.has_lora else "merged")
        stream, route = outgoing.stream, "directly" if engine.takes_tensors else "through files"
        doing = f"sending {stream.size} tensors to vLLM {route}"
        said = stream.peers.exchange(doing, (engine.info.identity, _unique()))
        sharing = [rank for rank, (identity, _) in said.items() if identity == engine.info.identity]
        return outgoing, _Team(stream, said[sharing[0]][1], sharing[0] == stream.peers.rank, len(sharing) > 1)

    def _prepare(self, outgoing: Outgoing, leads: bool) -> _Update:
        stream, folder = outgoing.stream, outgoing.folder
        if self._engine.info.fills_our_gpu and stream.device.type != "cpu":
            raise ValueError(NO_ROOM.format("a trainer"))
        if outgoing.peft_model is not None:
            return self._prepare_adapter(
                save_adapter(outgoing.peft_model, stream, self._staging.new_folder())
            )
        if folder is None:
            self._expected.convert(stream)
            as_files = leads and not self._engine.takes_tensors
            return _Update(self._staging.save(stream.buckets()) if as_files else stream)
        if (folder / ADAPTER_CONFIG).exists():
            return self._prepare_adapter(folder)
        self._expected.check(folder)
        return _Update(self._staging.copy(folder))

    def _prepare_adapter(self, folder: Path) -> _Update:
        if not self._engine.info.has_lora:
            raise ValueError("These weights are a LoRA adapter. Start vLLM with enable_lora, or merge them.")
        read_shapes(folder)
        init = json.loads((folder / ADAPTER_CONFIG).read_bytes()).get("init_lora_weights")
        if self._as_started and changes_base_weights(init):
            raise ValueError(
                f"An adapter made with init_lora_weights={init!r} needs the changed base weights that it was "
                "trained on, which vLLM lacks. Send those first, or merge the adapter and send the model."
            )
        return _Update(adapter=self._staging.copy(folder))

    async def _apply(self, update: _Update, version: int, team: _Team) -> None:
        if update.model is not None:
            self._kept, self._as_started, self._stale = _Update(), False, False
        label = f"{version}-{team.unique}{_AS_STARTED if self._as_started else ''}"
        revision = Revision(label, version, update.adapter is not None)
        self.latest.next = revision  # Tokens may carry the new label before this returns.
        try:
            async with team.stream.on_all_ranks("loading weights into vLLM", gathers=True):
                if team.leads:
                    await self._retry.run("A weight update", self._install, update, revision.label)
                elif update.model is not None and self._engine.takes_tensors:
                    await self._engine.assist(team.stream)
        except Exception as error:
            self._failure, self.latest.next = error, None
            if update.model is not None:  # It may be half loaded, so the engine's label means nothing now.
                self.latest = replace(self.latest, label=revision.label)
            if team.leads:
                with contextlib.suppress(Exception):  # The first error says more.
                    await asyncio.wait_for(self._engine.interrupt(), _INTERRUPT_SECONDS)
            raise
        self.latest, self._failure = revision, None
        self._kept = _Update(
            update.model if isinstance(update.model, Path) else self._kept.model, update.adapter
        )

    async def _install(self, update: _Update, label: str) -> None:
        engine, model = self._engine, update.model
        await engine.pause()
        if model is None and (held := await engine.label()) not in (self.latest.label, label):
            model = self._model_after_restart(held)
        if isinstance(model, Path):
            await engine.load_folder(model)
        elif model is not None:
            await engine.load_tensors(model)
        if update.adapter is not None:
            live = self._staging.live_adapter
            await asyncio.to_thread(shutil.copytree, update.adapter, live, dirs_exist_ok=True)
            await engine.load_adapter(live)
        await engine.resume(label)

    def _model_after_restart(self, label: str) -> WeightStream | Path | None:
        if self._kept.model is None and not (self._as_started and label == FRESH_LABEL):
            raise RuntimeError(
                "vLLM no longer holds the model's weights, and the policy has no copy of them. "
                "Call update_weights with the whole model."
            )
        return self._kept.model


def _unique() -> str:
    return f"{_PROCESS}-{uuid.uuid4().hex[:12]}"
