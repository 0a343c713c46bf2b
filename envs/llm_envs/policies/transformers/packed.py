"""The fast engine: one unpadded forward pass a step, over the tokens that the cache lacks."""

import numpy as np
import torch

from llm_data.kernels.devices import upload
from llm_data.models.forward import Inputs, call
from llm_data.models.mixing import mixing
from llm_data.models.parts import ModelParts
from llm_data.models.swapping import swapped
from llm_envs.policies.transformers.attention import DecodeStep, Recurrence
from llm_envs.policies.transformers.findings import Findings
from llm_envs.policies.transformers.images import packed_images, positions_of
from llm_envs.policies.transformers.plan import Plan, Run
from llm_envs.policies.transformers.prefix_cache import PrefixCache
from llm_envs.policies.transformers.routes import recorded_routes, routed
from llm_envs.policies.transformers.sequence import NextLogits, Part, Sequence

# Longer prompts are read over several steps, which bounds activations and lets other replies advance.
# A step goes past this to finish an image, whose tokens may see one another.
STEP_TOKENS = 2048


class PackedEngine:
    """For models whose tokens meet only in attention."""

    def __init__(self, parts: ModelParts, findings: Findings, cache: PrefixCache) -> None:
        self._findings = findings
        self._parts, self._device, self._cache = parts, parts.device, cache
        self._store: list[torch.Tensor] = []
        self._paths: dict[Sequence, list[int]] = {}
        self._last_plan: Plan | None = None

    def step(self, running: list[Sequence]) -> NextLogits:
        self._release_ended(running)
        for sequence, path in self._paths.items():
            if not path:  # Take hold of what is cached before anything is evicted.
                self._cache.extend(path, sequence.keys, limit=0)
        self._reserve(STEP_TOKENS)
        ids: list[int] = []
        runs: dict[Sequence, Run] = {}
        slots: dict[int, int] = {}  # from a node that this step computes to its index in ids
        rows: dict[int, int] = {}  # from a slot to its row of logits
        ready: dict[Sequence, int] = {}
        for sequence, path in self._paths.items():
            count = self._cache.extend(path, sequence.keys, STEP_TOKENS - len(ids))
            if count and sequence.shown is not None:
                stop = sequence.past_image(len(path))
                count += self._cache.extend(path, sequence.keys, limit=stop, stop=stop)
            complete = len(path) == len(sequence.ids)
            if complete and not count and path[-1] not in slots:
                count = 1  # The cache has every key, but logits are not kept.
            if count:
                runs[sequence] = Run(path, len(ids), count)
                slots.update(zip(path[-count:], range(len(ids), len(ids) + count), strict=True))
                ids += sequence.ids[len(path) - count : len(path)]
            if complete:
                ready[sequence] = rows.setdefault(slots[path[-1]], len(rows))
        return self._next_logits(ready, self._forward(ids, runs, list(rows)))

    def _next_logits(self, ready: dict[Sequence, int], logits: torch.Tensor) -> NextLogits:
        """Also gives the ready sequences the routes of their nodes, whoever computed those."""
        for sequence in ready:
            if (routes := sequence.routes) is not None:
                routes += [self._cache.routes[node] for node in self._paths[sequence][len(routes) :]]
        return NextLogits(list(ready), list(ready.values()), logits)

    def _release_ended(self, running: list[Sequence]) -> dict[Sequence, list[int]]:
        """Keep a path for just the running sequences, and return those of the others."""
        ended = self._paths
        self._paths = {sequence: ended.pop(sequence, []) for sequence in running}
        for path in ended.values():
            self._cache.release(path)
        return ended

    def _reserve(self, most: int) -> None:
        missing = sum(len(sequence.ids) - len(path) for sequence, path in self._paths.items())
        if missing > most:
            shown = (sequence.shown for sequence in self._paths if sequence.shown is not None)
            most += max((image.stop - image.start for each in shown for image in each.images), default=0)
        self._cache.reserve(min(missing, most), list(self._paths.values()))

    def _forward(
        self,
        ids: list[int],
        runs: dict[Sequence, Run],
        wanted: list[int],
        recurrence: Recurrence | None = None,
    ) -> torch.Tensor:
        """The logits at the ``wanted`` slots. The cache keeps the routes of sequences that record them."""
        read = [Part(sequence, len(path) - count, len(path)) for sequence, (path, _, count) in runs.items()]
        images = lookahead = None
        if any(sequence.shown is not None for sequence in runs):
            positions = positions_of(read)
            images, lookahead = packed_images(self._parts, self._findings, read)
        else:
            positions = _row([p for _, start, stop in read for p in range(start, stop)])
        inputs = Inputs(
            upload(_row(ids), self._device), position_ids=upload(positions, self._device), images=images
        )
        self._last_plan = Plan(list(runs.values()), self._device, self._last_plan)
        step = DecodeStep(self._last_plan, self._store, self._cache.capacity, recurrence, lookahead)
        if all(sequence.routes is None for sequence in runs):
            return self._logits(inputs, step, wanted)
        nodes, cached = [node for run in runs.values() for node in run.path[-run.count :]], self._cache.routes
        own = (route for part in read for route in recorded_routes(part))
        known = [cached.get(node, route) for node, route in zip(nodes, own, strict=True)]
        sites = self._findings.route_sites
        logits, taken = routed(self._parts, sites, known, lambda: self._logits(inputs, step, wanted))
        cached.update(zip(nodes, taken, strict=True))
        return logits

    def _logits(self, inputs: Inputs, step: DecodeStep, wanted: list[int]) -> torch.Tensor:
        """The head reads the ``wanted`` slots, and no others."""
        slots = upload(_row(wanted or [0])[0], self._device)
        own_head, selected = self._parts.head.forward, False

        def head(hidden: torch.Tensor) -> object:
            nonlocal selected
            selected = True
            return own_head(hidden.index_select(-2, upload(slots, hidden.device)))

        with mixing(self._parts, step), swapped(self._parts.head, "forward", head):
            logits: torch.Tensor = call(self._parts, inputs).logits[0]
        if not selected:  # A model may read its head's weight.
            logits = logits[upload(slots, logits.device)]
        return logits[: len(wanted)]


def _row(values: list[int]) -> torch.Tensor:
    """[1, N]. numpy reads a list several times as fast as torch does."""
    return torch.from_numpy(np.array([values], np.int64))
