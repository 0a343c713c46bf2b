"""The trainer's side of a collector: iterate, update weights, save and resume."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, Self

import torch

from llm_data.record.trajectories import Trajectories
from llm_data.timing import stage, waiting
from llm_envs.collectors.checkpoint import new_checkpoint, read_state, write_state
from llm_envs.collectors.player import Player
from llm_envs.collectors.schedule import Schedule
from llm_envs.collectors.scheduler import Counts, Scheduler
from llm_envs.environments.env import Env
from llm_envs.policies.weights import Weights
from llm_envs.threads.loop import run

_STATE, _BUFFER = "collector.json", "buffer"


class Saveable(Protocol):
    """What a checkpoint asks of a replay buffer."""

    def save(self, folder: Path, /) -> object: ...

    def load(self, folder: Path, /) -> object: ...


class BaseCollector:
    """Turns a ``Player`` into an iterator of batches. A subclass only builds the player."""

    def __init__(
        self, env: Env, player: Player, schedule: Schedule, device: torch.device | str | None, version: int
    ) -> None:
        if not isinstance(env, Env):
            raise TypeError(f"env must be an environment, such as ChatEnv(prompts), not {type(env).__name__}")
        self._device = None if device is None else torch.device(device)
        self._player = player
        self._scheduler = Scheduler(player, len(env), schedule, version)
        self._closed = False

    @property
    def version(self) -> int:
        """The version of the latest weights: one more with each ``update_weights``."""
        return self._scheduler.version

    @property
    def counts(self) -> Counts:
        """How many groups there have been: ``counts.delivered``, ``.dropped`` and ``.replayed``."""
        return replace(self._scheduler.counts)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Trajectories:
        """The next batch of whole, scored groups. After an error or Ctrl-C, a new call retries that batch."""
        self._check_open()
        try:
            with waiting("trainer", "collector"):
                groups = run(self._scheduler.next_groups())
                batch = self._to_device(Trajectories.cat(groups)) if groups else None
        except BaseException:
            run(self._scheduler.pause())
            raise
        if batch is None:
            raise StopIteration
        run(self._scheduler.commit(len(groups)))
        return batch

    def update_weights(self, weights: Weights) -> None:
        """Sample from ``weights`` from now on, as the next version. Call it after each optimizer step.

        Args:
            weights: a model, its state dict, or a folder written by ``save_pretrained``.
        """
        self._check_open()
        with stage("weight sync"):
            run(self._scheduler.update_weights(weights, self.version + 1))

    def state_dict(self) -> dict[str, Any]:
        """Where the run stands, as JSON values. Groups not yet handed over are played again on resuming."""
        return run(self._scheduler.state())

    def load_state_dict(self, state: dict[str, Any], weights: Weights) -> None:
        """Go on from where another collector stood.

        Args:
            state: its ``state_dict()``. The seed, ``shuffle`` and the number of prompts must be the same.
            weights: to sample from, under the version that was saved.
        """
        self._check_open()
        run(self._scheduler.restore(state, weights))

    @contextlib.contextmanager
    def checkpoint(
        self, path: str | os.PathLike[str], buffer: Saveable | None = None, *, keep_last: int = 1
    ) -> Iterator[Path]:
        """Save the collector, ``buffer`` and what the block writes to the folder it gets, all or nothing.

        Every batch taken so far counts as dealt with, so train on it or add it to the buffer first.

        Args:
            path: the folder of the run's checkpoints. One process writes to it at a time.
            buffer: a ``ReplayBuffer``, or anything with ``save(folder)`` and ``load(folder)``.
            keep_last: how many checkpoints stay, this one included.

        Yields:
            An empty folder for your own files, such as the model's and the optimizer's.
        """
        with stage("checkpoint"), new_checkpoint(Path(path), keep_last) as folder:
            yield folder
            for name in (_STATE, _BUFFER):
                if (folder / name).exists():
                    raise ValueError(f"{name!r} is the checkpoint's own name. Give your file another")
            write_state(folder / _STATE, self.state_dict())
            if buffer is not None:
                buffer.save(folder / _BUFFER)

    def resume(
        self, folder: str | os.PathLike[str], weights: Weights, buffer: Saveable | None = None
    ) -> None:
        """Go on from a checkpoint. If it cannot be loaded, the collector keeps its place and version.

        Args:
            folder: the checkpoint, as ``latest_checkpoint`` finds it.
            weights: to sample from, under the version that was saved. Load a model before passing it.
            buffer: to load the saved buffer into, if and only if one was saved.
        """
        file, saved_buffer = Path(folder, _STATE), Path(folder, _BUFFER)
        if not file.is_file():
            raise FileNotFoundError(
                f"{folder} has no {_STATE}. Pass the folder that latest_checkpoint returns"
            )
        if saved_buffer.exists() and buffer is None:
            raise ValueError(
                f"{folder} holds a buffer, whose rows would be lost. Pass buffer= to load it into"
            )
        if buffer is not None and not saved_buffer.exists():
            raise ValueError(f"{folder} was saved without a buffer")
        before = self.state_dict()
        self.load_state_dict(read_state(file), weights)
        try:
            if buffer is not None:
                buffer.load(saved_buffer)
        except BaseException:
            self.load_state_dict(before, weights)  # Or the prompts in that buffer would be skipped.
            raise

    def close(self) -> None:
        """Cancel the episodes under way, and release what the collector started."""
        if not self._closed:
            self._closed = True
            try:
                run(self._scheduler.pause())
            finally:
                run(self._player.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("The collector is closed")

    def _to_device(self, batch: Trajectories) -> Trajectories:
        if self._device is None:
            return batch
        if self._device.type == "cuda":  # From pinned memory, the copy overlaps the work already queued.
            return batch.pin_memory().to(self._device, non_blocking=True)
        return batch.to(self._device)
