"""A recurrent function over a tree: each chain starts from the state that its parent ended with.

A chain is a run of slots within which the tree does not branch. The chains that others continue run level
by level, and then all the leaves. At each stage, chains of like length are padded into one call.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm_data.kernels.devices import upload
from llm_data.models.recurrent import Step
from llm_data.scoring.attention.tree import TreeMask

# A call may hold this much padding, in tokens and as a share of its own, before a second call is cheaper.
_FREE_PADDING, _PADDING_SHARE = 128, 0.2


class _Call(NamedTuple):
    chains: list[int]
    width: int
    lengths: Tensor | None
    """The chains' own lengths, if their final states are needed."""


class Schedule(NamedTuple):
    """The calls for one tree. Every recurrent layer follows the same."""

    calls: list[_Call]
    parents: list[int]
    """The chain before each chain, or -1 - r for root r."""
    kept: list[int]
    """The chains whose final states ``walk`` gives."""
    into_calls: Tensor | None
    """The slot at each place of the calls, laid end to end. None if that is every slot in order."""
    from_calls: Tensor | None
    """[N] The place of each slot."""


def schedule(tree: TreeMask, device: torch.device, kept_slots: tuple[int, ...] = ()) -> Schedule:
    """Plan the walk. It will also give the state after each of ``kept_slots``."""
    bounds = np.union1d(tree.chains(), np.array(kept_slots, np.int64) + 1)
    starts, lengths = bounds[:-1], np.diff(bounds)
    parents, levels = _parents_and_levels(starts.tolist(), tree.ends.numpy()[starts].tolist())
    kept = (np.searchsorted(starts, kept_slots, side="right") - 1).tolist()
    continued, last = {*parents, *kept}, max(levels) + 1
    stages = defaultdict(list)
    for chain, level in enumerate(levels):
        stages[level if chain in continued else last].append(chain)

    calls, slots, real = [], [], []
    for stage in sorted(stages):
        for chains in _alike(stages[stage], lengths.tolist()):
            own = lengths[chains]
            steps = np.arange(own.max())
            wanted = None if stage == last else upload(torch.from_numpy(own), device)
            calls.append(_Call(chains, len(steps), wanted))
            # Padding repeats the chain's last slot, so nothing from another branch enters its row.
            slots.append((starts[chains, None] + np.minimum(steps, own[:, None] - 1)).ravel())
            real.append((steps < own[:, None]).ravel())
    into_calls, places = np.concatenate(slots), np.flatnonzero(np.concatenate(real))
    if np.array_equal(into_calls, np.arange(bounds[-1])):
        return Schedule(calls, parents, kept, None, None)
    from_calls = places[into_calls[places].argsort()]
    orders = (upload(torch.from_numpy(x), device) for x in (into_calls, from_calls))
    return Schedule(calls, parents, kept, *orders)


def _parents_and_levels(starts: list[int], ends: list[int]) -> tuple[list[int], list[int]]:
    parents, levels, roots = [], [], 0
    path: list[int] = []
    for chain, start in enumerate(starts):
        while path and ends[path[-1]] <= start:
            path.pop()
        roots += not path
        parents.append(path[-1] if path else -roots)
        levels.append(len(path))
        path.append(chain)
    return parents, levels


def _alike(chains: list[int], lengths: list[int]) -> Iterator[list[int]]:
    """Group chains, longest first, so that padding each group to its longest wastes little."""
    group: list[int] = []
    tokens = 0
    for chain in sorted(chains, key=lambda chain: -lengths[chain]):
        tokens += lengths[chain]
        if group and (len(group) + 1) * lengths[group[0]] > tokens * (1 + _PADDING_SHARE) + _FREE_PADDING:
            yield sorted(group)
            group, tokens = [], lengths[chain]
        group.append(chain)
    yield sorted(group)


def walk(
    plan: Schedule, step: Step, inputs: Sequence[Tensor], root_states: Sequence[Tensor | None] = ()
) -> tuple[Tensor, list[Tensor]]:
    """From ``inputs``, each [1, N, ...], to the [1, N, ...] output and the kept states, each [1, ...].

    ``root_states`` holds the [1, ...] state that each root starts from, in slot order. None starts afresh.
    """
    states = {-1 - root: state for root, state in enumerate(root_states) if state is not None}
    sizes = [len(call.chains) * call.width for call in plan.calls]
    pieces = [_split(_reordered(x.squeeze(0), plan.into_calls), sizes) for x in inputs]
    outputs = []
    for call, *given in zip(plan.calls, *pieces, strict=True):
        rows = [x.unflatten(0, (len(call.chains), call.width)) for x in given]
        before = _stacked([states.get(plan.parents[chain]) for chain in call.chains])
        output, after = step(rows, before, call.lengths)
        outputs.append(output.flatten(0, 1))
        if after is not None:
            states.update(zip(call.chains, _split(after, [1] * len(after)), strict=True))
    joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return _reordered(joined, plan.from_calls).unsqueeze(0), [states[chain] for chain in plan.kept]


def _reordered(x: Tensor, index: Tensor | None) -> Tensor:
    return x if index is None else x.index_select(0, index)


def _split(x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    """A split into one part would still copy its gradient."""
    return torch.split(x, sizes) if len(sizes) > 1 else [x]


def _stacked(states: list[Tensor | None]) -> Tensor | None:
    known = next((state for state in states if state is not None), None)
    if known is None:
        return None
    return torch.cat([torch.zeros_like(known) if state is None else state for state in states])
