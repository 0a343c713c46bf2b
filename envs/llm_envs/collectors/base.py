"""The trainer's side of a collector: iterate, update weights, save and resume."""

import contextlib
import copy
import functools
import os
import warnings
import weakref
from collections.abc import Iterator, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, Self

import torch

from llm_data.record.trajectories import Trajectories
from llm_data.timing import stage, waiting
from llm_envs.collectors.checkpoint import (
    latest_checkpoint,
    new_checkpoint,
    new_folder,
    read_state,
    write_state,
)
from llm_envs.collectors.model_watch import Handover, ModelWatch
from llm_envs.collectors.player import Player
from llm_envs.collectors.resuming import changes_since, describe_run
from llm_envs.collectors.schedule import Schedule
from llm_envs.collectors.scheduler import Counts, Scheduler
from llm_envs.environments.env import Env
from llm_envs.policies.peers import Peers
from llm_envs.policies.weights import Weights
from llm_envs.threads.loop import run

_STATE, _BUFFER, _START = "collector.json", "buffer", "llm-start"


class Saveable(Protocol):
    """What a checkpoint asks of a replay buffer."""

    def save(self, folder: Path, /) -> object: ...

    def load(self, folder: Path, /) -> object: ...


class BaseCollector:
    """Turns a ``Player`` into an iterator of batches. A subclass only builds the player."""

    def __init__(
        self,
        env: Env,
        player: Player,
        schedule: Schedule,
        device: torch.device | str | None,
        watch: ModelWatch,
        *,
        in_step: bool = True,
    ) -> None:
        """With ``in_step``, the ranks of a sharded model get each batch, error and end together."""
        if not isinstance(env, Env):
            raise TypeError(f"env must be an environment, such as ChatEnv(prompts), not {type(env).__name__}")
        self._device = None if device is None else torch.device(device)
        self._env, self._player, self._watch = env, player, watch
        self._scheduler = Scheduler(player, len(env), schedule)
        self._in_step, self._closed = in_step, False
        self._peers = Peers()
        if watch.last:
            self._join(watch.last.peers)

    @property
    def version(self) -> int:
        """The version of the latest weights: one more with each update."""
        return self._player.version

    @property
    def counts(self) -> Counts:
        """How many groups there have been: ``counts.delivered``, ``.dropped`` and ``.replayed``."""
        return replace(self._scheduler.counts)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Trajectories:
        """The next batch of whole, scored groups. After an error or Ctrl-C, a new call retries that batch."""
        self._check_open()
        peers, gathered = self._peers, getattr(self._player, "gathered", contextlib.nullcontext)
        with self._pausing_on_error():
            self._follow_model()
        with (
            peers.together("collecting a batch"),
            gathered(),
            self._pausing_on_error(),
            waiting("trainer", "collector"),
        ):
            groups = run(self._scheduler.next_groups())
            batch = self._to_device(Trajectories.cat(groups.values())) if groups else None
        if any(peers.exchange("handing over a batch", bool(groups)).values()) and not groups:
            return self._to_device(Trajectories.from_lists([], []))  # The others train, and need this rank.
        if batch is None:
            if reason := self._scheduler.why_it_ended():
                warnings.warn(reason, stacklevel=2)
            raise StopIteration(reason or "The collector has played all its epochs")
        run(self._scheduler.commit(list(groups)))
        return batch

    def update_weights(self, weights: Weights) -> None:
        """Sample from ``weights`` from now on, as the next version. Call it after each optimizer step.

        The collector keeps watching a model that it is given. If the model has changed when the next batch
        or a checkpoint is asked for, the collector takes its weights by itself.

        Args:
            weights: a model, its state dict, or a folder written by ``save_pretrained``.
        """
        self._check_open()
        new, last = Handover.of(weights), self._watch.at(self.version)
        if last and last.counted_by is not None and self not in last.counted_by and last.is_same(new):
            # These weights have their version already: a collector took them by itself, or shares the policy.
            new.counted_by, version = last.counted_by, self.version
        else:
            new.counted_by, version = weakref.WeakSet(), self.version + 1
        self._hand_over(weights, new, version)
        new.counted_by.add(self)

    def state_dict(self) -> dict[str, Any]:
        """Where the run stands, as JSON values. Groups not yet handed over are played again on resuming."""
        # A changed model that is saved beside this state must not resume under the old version.
        if not self._closed and self._peers.alone:
            self._follow_model()
        state = copy.deepcopy(self._description) | run(self._scheduler.progress())
        if not self._peers.alone:  # One rank may save alone, and so cannot hand weights over.
            state["version"] += self._watch.changed_model(self.version) is not None
        return state

    def load_state_dict(
        self, state: dict[str, Any], weights: Weights, *, allow_changes: bool = False
    ) -> None:
        """Go on from where another collector stood. It warns of settings that have changed.

        Args:
            state: its ``state_dict()``. The seed, ``shuffle`` and the prompts must be the same.
            weights: to sample from, under the version that was saved.
            allow_changes: only warn of edited prompts.
        """
        self._join(Peers.of(weights))
        with self._peers.together("resuming"):
            self._check_resume(state, False, allow_changes)
        self._restore(state, weights)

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
            is_empty = buffer is None or (isinstance(buffer, Sized) and not len(buffer))
            write_state(folder / _STATE, self.state_dict() | {"has_saved_groups": not is_empty})
            if buffer is not None:
                buffer.save(folder / _BUFFER)

    def start(self, path: str | os.PathLike[str], buffer: Saveable) -> None:
        """Begin a run that has no checkpoint yet on a store that exists. Call it in place of ``resume``.

        The first call saves the buffer as it is. If the run dies before its first checkpoint, the next call
        takes the buffer back to that, since the prompts of the rows stored meanwhile are played again.

        Args:
            path: the folder of the run's checkpoints.
            buffer: the run's buffer.
        """
        self._check_open()
        if folder := latest_checkpoint(path):
            raise ValueError(
                f"The run has the checkpoint {folder}. Resume from it, or give a new run a new path"
            )
        if (start := Path(path, _START)).exists():
            buffer.load(start / _BUFFER)
        else:
            with new_folder(start) as staging:
                buffer.save(staging / _BUFFER)

    def resume(
        self,
        folder: str | os.PathLike[str],
        weights: Weights,
        buffer: Saveable | None = None,
        *,
        allow_changes: bool = False,
    ) -> None:
        """Go on from a checkpoint. If it cannot be loaded, the collector keeps its place and version.

        It refuses another seed, ``shuffle`` or prompts. Another ``group_size``, ``Sampling`` or ``Limits`` is
        refused if the saved buffer holds groups, and is otherwise warned of.

        Args:
            folder: the checkpoint, as ``latest_checkpoint`` finds it.
            weights: to sample from, under the version that was saved. Load a model before passing it.
            buffer: to load the saved buffer into, if and only if one was saved.
            allow_changes: only warn of edited prompts, and of settings unlike the saved groups'.
        """
        self._join(Peers.of(weights))
        with self._peers.together("resuming"):
            state, before = _saved_state(Path(folder), buffer), run(self._scheduler.progress())
            self._check_resume(state, state.get("has_saved_groups", False), allow_changes)
        self._restore(state, weights)
        try:
            with self._peers.together("loading the saved buffer"):
                if buffer is not None:
                    buffer.load(Path(folder, _BUFFER))
        except BaseException:
            self._restore(before, weights)  # Or the prompts in that buffer would be skipped.
            raise

    def close(self) -> None:
        """Cancel the episodes under way, and release what the collector started."""
        if not self._closed:
            self._closed = True
            self._watch.open_collectors.discard(self)
            try:
                run(self._scheduler.pause())
            finally:
                run(self._player.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @functools.cached_property
    def _description(self) -> dict[str, Any]:
        schedule = self._scheduler.schedule
        return describe_run(self._env, schedule, schedule.sampling or self._player.sampling)

    def _check_resume(self, state: dict[str, Any], has_saved_groups: bool, allow_changes: bool) -> None:
        self._check_open()
        for change in changes_since(state, self._description, has_saved_groups, allow_changes):
            warnings.warn(change, stacklevel=3)

    def _restore(self, state: dict[str, Any], weights: Weights) -> None:
        versions = self._peers.exchange("resuming", state["version"])
        if len(set(versions.values())) > 1:
            raise ValueError(
                f"The ranks' checkpoints are of different steps, with the versions {versions}, as when a run "
                "dies while saving. Resume from the newest one that every rank has."
            )
        run(self._scheduler.restore(state, weights))
        self._watch.last = replace(Handover.of(weights), version=state["version"])

    def _begin_with(self, weights: Weights) -> None:
        """Load the run's first weights. They are a new version only if a collector gave the policy others."""
        new, last = Handover.of(weights), self._watch.at(self.version)
        self._hand_over(weights, new, self.version + (last is not None and not last.is_same(new)))

    def _join(self, peers: Peers) -> None:
        """Ranks stay in step for good: the trainer is still sharded after it has sent a folder."""
        if self._in_step and not peers.alone:
            self._peers = peers

    @contextlib.contextmanager
    def _pausing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            run(self._scheduler.pause())
            raise

    def _follow_model(self) -> None:
        model, last = self._watch.changed_model(self.version), self._watch.last
        # A rank sees only its own shards, which may be as they were.
        if any(self._peers.exchange("asking for a batch", model is not None).values()):
            model = last.model() if last and last.model else None
        if model is not None:
            self._hand_over(
                model, replace(Handover.of(model), counted_by=weakref.WeakSet()), self.version + 1
            )

    def _hand_over(self, weights: Weights, handover: Handover, version: int) -> None:
        with stage("weight sync"):
            run(self._scheduler.update_weights(weights, version))
        self._watch.last = replace(handover, version=version)
        self._join(handover.peers)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("The collector is closed")

    def _to_device(self, batch: Trajectories) -> Trajectories:
        if self._device is None:
            return batch
        if self._device.type == "cuda":  # From pinned memory, the copy overlaps the work already queued.
            return batch.pin_memory().to(self._device, non_blocking=True)
        return batch.to(self._device)


def _saved_state(folder: Path, buffer: Saveable | None) -> dict[str, Any]:
    has_buffer = (folder / _BUFFER).exists()
    if not (folder / _STATE).is_file():
        raise FileNotFoundError(f"{folder} has no {_STATE}. Pass the folder that latest_checkpoint returns")
    if has_buffer and buffer is None:
        raise ValueError(f"{folder} holds a buffer, whose rows would be lost. Pass buffer= to load it into")
    if buffer is not None and not has_buffer:
        raise ValueError(f"{folder} was saved without a buffer")
    return read_state(folder / _STATE)
