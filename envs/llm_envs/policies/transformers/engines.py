"""Choosing the fastest engine that is exact for a model, from what the probe finds."""

from typing import Any

from llm_data.models.parts import ModelParts
from llm_data.models.twin import twin
from llm_envs.policies.transformers.findings import findings_of
from llm_envs.policies.transformers.hybrid import HybridEngine
from llm_envs.policies.transformers.images import place_images
from llm_envs.policies.transformers.linear import faster_products
from llm_envs.policies.transformers.lora import direct_lora
from llm_envs.policies.transformers.norm import fused_norm
from llm_envs.policies.transformers.packed import PackedEngine
from llm_envs.policies.transformers.plain import CachedEngine, UncachedEngine
from llm_envs.policies.transformers.prefix_cache import PrefixCache
from llm_envs.policies.transformers.sequence import Engine, NextLogits, Sequence


def engine_for(model: Any) -> type[PackedEngine] | type[UncachedEngine]:
    """The engine for the model's text."""
    findings = findings_of(model)
    if findings.capabilities.tree:
        return HybridEngine if findings.capabilities.recurrent else PackedEngine
    return UncachedEngine if findings.cache_obstacle else CachedEngine


def speed_up(module: Any) -> None:
    """Give a twin's module a faster forward that computes the same, where there is one. Its hooks still run.

    None of those refers to the module strongly: a cycle would keep old weights alive until a collection.
    """
    # A hook that runs first may put another weight in place, as offloading does.
    if "forward" not in vars(module) and not module._forward_pre_hooks:
        faster = faster_products(module) or fused_norm(module) if module._parameters else direct_lora(module)
        if faster is not None:
            vars(module)["forward"] = faster


class Engines:
    """A model's best engine, and a plain one for prompts with images that the first cannot read exactly.

    They start with empty caches. They run a twin of ``model``, and so never change that.
    """

    def __init__(self, model: Any, cache_tokens: int, cache_states: int) -> None:
        kind = engine_for(model)
        self._parts, self._findings = parts, findings = ModelParts(twin(model)), findings_of(model)
        for module in parts.modules:
            speed_up(module)
        self._best: Engine
        if issubclass(kind, HybridEngine):
            self._best = kind(parts, findings, PrefixCache(cache_tokens), cache_states)
        elif issubclass(kind, PackedEngine):
            self._best = kind(parts, findings, PrefixCache(cache_tokens))
        else:
            self._best = kind(parts, findings)
        self._plain: Engine | None = None
        self._assigned: dict[Sequence, Engine] = {}

    def step(self, running: list[Sequence]) -> tuple[NextLogits | None, dict[Sequence, ValueError]]:
        """Advance the sequences, as ``Engine.step`` does. Also gives the error of each that is refused."""
        before, self._assigned, refused = self._assigned, {}, {}
        groups: dict[Engine, list[Sequence]] = {}
        for sequence in running:
            try:
                engine = self._assigned[sequence] = before.get(sequence) or self._admit(sequence)
            except ValueError as error:
                refused[sequence] = error
            else:
                groups.setdefault(engine, []).append(sequence)
        steps = [engine.step(group) for engine, group in groups.items()]
        return NextLogits.joined(steps) if steps else None, refused

    def _admit(self, sequence: Sequence) -> Engine:
        shown = sequence.shown
        if shown is None and sequence.routes is None:
            return self._best
        if sequence.routes is not None and not self._findings.route_sites:
            raise ValueError(
                f"record_routes needs a mixture of experts, but {self._parts.name} has no routers that pick "
                "experts by a top-k"
            )
        if shown is not None:
            place_images(self._parts, shown, sequence.ids)
        sequence.renew_keys()
        if shown is None or self._findings.vision(shown.processor).obstacle is None:
            return self._best
        self._plain = self._plain or UncachedEngine(self._parts, self._findings)
        return self._plain
