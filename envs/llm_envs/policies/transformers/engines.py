"""Choosing the fastest engine that is exact for a model, by trying it rather than by a table of models."""

import logging
import weakref
from typing import Any

import numpy as np
import torch

from llm_envs.policies.transformers.packed import PackedEngine
from llm_envs.policies.transformers.plain import CachedEngine, UncachedEngine
from llm_envs.policies.transformers.sequence import Engine, Sequence

EngineType = type[PackedEngine] | type[UncachedEngine]

_log = logging.getLogger(__name__)
_chosen: weakref.WeakKeyDictionary[Any, EngineType] = weakref.WeakKeyDictionary()


def engine_for(model: Any) -> EngineType:
    """The first engine whose logits are those of the model's plain forward pass."""
    if model not in _chosen:
        expected = _trial(UncachedEngine(model, 0), model)
        if expected.isnan().any():  # Nothing can be compared, and sampling will say what is wrong.
            return UncachedEngine
        candidates: list[EngineType] = [PackedEngine, CachedEngine]
        exact = (engine for engine in candidates if _reproduces(engine, model, expected))
        _chosen[model] = next(exact, UncachedEngine)
        if _chosen[model] is UncachedEngine:
            _log.warning("%s is sampled with no cache, which is exact but slow", type(model).__name__)
    return _chosen[model]


def _reproduces(engine: EngineType, model: Any, expected: torch.Tensor) -> bool:
    try:
        if not engine.may_run(model):
            return False
        logits = _trial(engine(model, 0), model)
        moved = float((logits.softmax(-1) - expected.softmax(-1)).abs().sum(-1).mean())
        if not moved <= _tolerance(expected):
            raise ArithmeticError(f"Its probabilities are off by {moved:.1e} in all")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A model may fail in any way at inputs that it was not written for.
        _log.info("%s cannot run %s: %r", engine.__name__, type(model).__name__, error)
        return False
    return True


def _tolerance(logits: torch.Tensor) -> float:
    """How far rounding may move a distribution. Logits that fit 16 bits were computed in 16."""
    rounded = any(torch.equal(logits.to(dtype).float(), logits) for dtype in (torch.bfloat16, torch.float16))
    return 0.25 if rounded or (logits.is_cuda and torch.backends.cuda.matmul.allow_tf32) else 1e-4


@torch.inference_mode()
def _trial(engine: Engine, model: Any) -> torch.Tensor:
    """The logits of two steps of three short sequences, two of which share a prompt and then part."""
    random = np.random.default_rng(0)
    a, b, c, d, e, f = random.integers(model.get_input_embeddings().weight.shape[0], size=6).tolist()
    sequences = [Sequence(ids, random) for ids in ([a, b, c], [d, e, f], [a, b, c])]
    logits = []
    for _ in range(2):
        step = engine.step(sequences)
        logits.append(step.logits[step.rows].float())
        for sequence, token in zip(sequences, (d, a, f), strict=True):
            sequence.ids.append(token)
    return torch.cat(logits)
