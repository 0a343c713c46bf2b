"""The class that draws for each sampler, and the samplers that stored files can name."""

from typing import Any

from llm_data.arguments import require_type
from llm_replay.samplers.base import Sampler, Selector, describe
from llm_replay.samplers.custom import CustomDraws, CustomGroupDraws
from llm_replay.samplers.draws import Draws
from llm_replay.samplers.groups import GroupDraws, GroupSampler
from llm_replay.samplers.prioritized import PrioritizedDraws, PrioritizedSampler
from llm_replay.samplers.slices import SliceDraws, SliceSampler
from llm_replay.samplers.uniform import EpochDraws, EpochSampler, UniformDraws, UniformSampler
from llm_replay.storages.base import Storage

_DRAWS: dict[type[Sampler], type[Draws]] = {
    UniformSampler: UniformDraws,
    EpochSampler: EpochDraws,
    GroupSampler: GroupDraws,
    PrioritizedSampler: PrioritizedDraws,
    SliceSampler: SliceDraws,
}


def new_draws(sampler: Sampler, storage: Storage, seed: int | None) -> Draws:
    for kind, draws in _DRAWS.items():
        if isinstance(sampler, kind) and type(sampler).selector is Sampler.selector:
            return draws(sampler, storage, seed)
    selector = sampler.selector()
    require_type(f"What {type(sampler).__name__}.selector returns", selector, Selector, "a Selector")
    return (CustomGroupDraws if selector.whole_groups else CustomDraws)(sampler, storage, seed)


def is_saved_with(sampler: Sampler, values: dict[str, Any], rows: int) -> bool:
    """Whether a checkpoint is this sampler's. Another's is refused if it has rows, and so counts."""
    name, settings = values["sampler"], values["settings"]
    is_same = describe(sampler) == {"sampler": name, "settings": settings}
    if rows and not is_same:
        raise ValueError(
            f"The checkpoint was saved with a {name} of {settings}, and this buffer has {sampler}"
        )
    return is_same


def saved_sampler(values: dict[str, Any]) -> Sampler:
    """The sampler that ``describe`` gave ``values`` for. No class is imported on a file's word."""
    name, settings = values["sampler"], values["settings"]
    for kind in _DRAWS:
        if kind.__name__ == name:
            return kind(**settings | {key: tuple(v) for key, v in settings.items() if isinstance(v, list)})
    raise ValueError(
        f"This store's sampler is a {name} of {settings}, a class of your own. Pass it as sampler=."
    )
