"""Engines for any causal model, recurrent ones too: rows of one length run together, with no padding."""

import inspect
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from llm_envs.policies.transformers.mirror import mirror
from llm_envs.policies.transformers.sequence import NextLogits, Sequence

# What models call their cache, by family and release of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass
class _Cohort:
    """Sequences of one length that began together. ``rows`` gives each one's row in ``cache``."""

    rows: dict[Sequence, int]
    cache: Any = None


class UncachedEngine:
    """Reads every sequence from its start at every step, which asks nothing of the model."""

    @staticmethod
    def may_run(model: Any) -> bool:
        return True

    def __init__(self, model: Any, cache_tokens: int) -> None:
        self._model = mirror(model)
        self._device = model.get_input_embeddings().weight.device
        unwrapped = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._arguments = inspect.signature(type(unwrapped).forward).parameters
        self._cohorts: list[_Cohort] = []

    def step(self, running: list[Sequence]) -> NextLogits:
        self._regroup(running)
        sequences: list[Sequence] = []
        rows: list[int] = []
        logits: list[torch.Tensor] = []
        for cohort in self._cohorts:
            before = sum(map(len, logits))
            logits.append(self._advance(cohort))
            sequences += cohort.rows
            rows += [before + row for row in cohort.rows.values()]
        return NextLogits(sequences, rows, torch.cat(logits))

    def _regroup(self, running: list[Sequence]) -> None:
        alive = set(running)
        for cohort in self._cohorts:
            cohort.rows = {sequence: row for sequence, row in cohort.rows.items() if sequence in alive}
            alive -= cohort.rows.keys()
        new: defaultdict[int, dict[Sequence, int]] = defaultdict(dict)
        for sequence in running:
            if sequence in alive:
                new[len(sequence.ids)][sequence] = 0
        self._cohorts = [cohort for cohort in self._cohorts if cohort.rows] + [*map(_Cohort, new.values())]

    def _advance(self, cohort: _Cohort) -> torch.Tensor:
        logits: torch.Tensor = self._forward(self._distinct(cohort), use_cache=False).logits
        return logits[:, -1]

    def _distinct(self, cohort: _Cohort) -> list[tuple[int, ...]]:
        """The cohort's different sequences, at which this points its rows."""
        distinct: dict[tuple[int, ...], int] = {}
        cohort.rows = {s: distinct.setdefault(tuple(s.ids), len(distinct)) for s in cohort.rows}
        return list(distinct)

    def _forward(self, ids: list[tuple[int, ...]], **options: Any) -> Any:
        if "logits_to_keep" in self._arguments:
            options["logits_to_keep"] = 1
        return self._model(input_ids=torch.tensor(ids, device=self._device), **options)


class CachedEngine(UncachedEngine):
    """Keeps the model's own cache for the length of a reply."""

    def _advance(self, cohort: _Cohort) -> torch.Tensor:
        name = next(name for name in _CACHE_NAMES if name in self._arguments)
        if cohort.cache is None:
            output = self._forward(self._distinct(cohort), use_cache=True)
        else:
            # Copies a shared prompt for each of its samples, and drops the rows that have ended.
            cohort.cache.reorder_cache(torch.tensor(list(cohort.rows.values()), device=self._device))
            cohort.rows = {sequence: row for row, sequence in enumerate(cohort.rows)}
            last: list[tuple[int, ...]] = [(sequence.ids[-1],) for sequence in cohort.rows]
            output = self._forward(last, use_cache=True, **{name: cohort.cache})
        cohort.cache = output[name]
        logits: torch.Tensor = output.logits
        return logits[:, -1]
