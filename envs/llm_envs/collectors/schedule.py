"""What a run plays, in what order and with which seeds: a pure function of the group's number."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import numpy.typing as npt
import xxhash

from llm_data.record.trajectories import Trajectories
from llm_envs.collectors.player import Job

_LEAST = {"group_size": 1, "groups_per_batch": 1, "max_lag": 0, "epochs": 1, "max_drops": 1}


class Settings(TypedDict, total=False):
    """The fields of ``Schedule``, as a collector's keyword arguments."""

    group_size: int
    groups_per_batch: int
    seed: int
    max_lag: int
    epochs: int | None
    shuffle: bool
    keep: Callable[[Trajectories], bool] | None
    max_drops: int


@dataclass(frozen=True)
class Schedule:
    """The settings that every collector takes.

    Args:
        group_size: episodes of each prompt.
        groups_per_batch: groups in a batch. The last batch of a finite run may have fewer.
        seed: decides the order of the prompts and every sample's random stream.
        max_lag: by how many weight updates a batch's oldest token may trail when it is handed over. With 0,
            nothing runs between batches. With more, the collector runs that many batches ahead.
        epochs: passes over the prompts. With None, the run has no end.
        shuffle: whether each pass has an order of its own, or the environment's.
        keep: given a scored group, says whether to hand it over. The next prompt takes a dropped one's place.
        max_drops: after this many groups in a row are dropped, the collector raises an error.
    """

    group_size: int = 8
    groups_per_batch: int = 4
    seed: int = 0
    max_lag: int = 0
    epochs: int | None = None
    shuffle: bool = True
    keep: Callable[[Trajectories], bool] | None = None
    max_drops: int = 256

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            endless = name == "epochs" and value is None
            if not endless and (not isinstance(value, int | np.integer) or value < least):
                raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
        if not isinstance(self.seed, int | np.integer):
            raise ValueError(f"seed must be an integer, got {self.seed!r}")
        if self.keep is not None and (not callable(self.keep) or inspect.iscoroutinefunction(self.keep)):
            raise ValueError(
                f"keep must be a sync function of a group, like rewards_differ, got {self.keep!r}"
            )

    def job(self, number: int, prompts: int) -> Job:
        """The run's group ``number``, counting from 0, in an environment of ``prompts`` prompts."""
        epoch, prompt = divmod(number, prompts)
        if self.shuffle:
            prompt = int(_order(_hash(self.seed, epoch), prompts)[prompt])
        return Job(prompt, tuple(_hash(self.seed, epoch, prompt, place) for place in range(self.group_size)))


def rewards_differ(group: Trajectories) -> bool:
    """For ``keep``: false when the scored episodes all have one reward, so that every advantage is 0."""
    rewards = group.rows.reward
    return len(rewards[~rewards.isnan()].unique()) > 1


def _hash(*numbers: int) -> int:
    """Unlike a sum, this gives neighbouring run seeds no stream in common."""
    return xxhash.xxh3_64_intdigest(",".join(map(str, numbers)).encode()) >> 1


@functools.lru_cache(maxsize=4)
def _order(seed: int, prompts: int) -> npt.NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(prompts)
