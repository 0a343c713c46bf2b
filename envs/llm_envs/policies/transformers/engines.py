"""Choosing the fastest engine that is exact for a model, by trying it rather than by a table of models."""

import logging
import weakref
from typing import Any

import numpy as np
import torch

from llm_envs.policies.transformers.mirror import mirror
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
        exact = (engine for engine in _candidates(model) if _reproduces(engine, model, expected))
        _chosen[model] = next(exact, UncachedEngine)
        if _chosen[model] is UncachedEngine:
            _log.warning("%s is sampled with no cache, which is exact but slow", type(model).__name__)
    return _chosen[model]


@torch.inference_mode()
def _candidates(model: Any) -> list[EngineType]:
    """The engines that are not ruled out by how the model reads its input.

    A trial must allow for rounding, which in 16 bits can hide a wrong position. These passes all have one
    shape, so they round alike.
    """
    plain, device = mirror(model), model.get_input_embeddings().weight.device
    ids = torch.tensor([_trial_ids(model)], device=device)
    places, mask = torch.arange(ids.shape[1], device=device)[None], torch.ones_like(ids)

    def logits(row: torch.Tensor = ids, **options: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = plain(input_ids=row, use_cache=False, **options).logits
        return output[0, -row.shape[1] :].float()

    own, name = logits(), type(model).__name__
    if _differ(logits(ids[:, [0, 1, 2, 0, 1, 2]])[:3], own[:3]):
        raise ValueError(f"{name} is not causal: a token's logits change with the tokens after it")
    # Such an adapter searches the whole input, and a trial would not hold what it looks for.
    if any(getattr(x, "alora_invocation_tokens", None) for x in getattr(model, "peft_config", {}).values()):
        return []
    try:
        given = logits(position_ids=places)
        near, far = (logits(position_ids=places * gap, attention_mask=mask) for gap in (1, 2))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _log.info("%s takes no position ids: %r", name, error)
        return [CachedEngine]
    if _differ(given, own):  # RoBERTa starts after its pad id and skips pads, but its cache counts them.
        _log.info("%s numbers positions in a way of its own", name)
        return []
    if torch.equal(near, far):
        _log.info("%s ignores position ids", name)
        return [CachedEngine]
    return [PackedEngine, CachedEngine]


def _differ(got: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether two passes of one shape differ by more than a kernel that sums in no fixed order explains."""
    allowed = expected > -1e9
    tolerance = 2 * torch.finfo(torch.bfloat16).eps if _is_coarse(expected) else 1e-4
    return bool((got - expected)[allowed].abs().mean() > tolerance * expected[allowed].abs().mean())


def _reproduces(engine: EngineType, model: Any, expected: torch.Tensor) -> bool:
    try:
        if not engine.may_run(model):
            return False
        logits = _trial(engine(model, 0), model)
        moved = float((logits.softmax(-1) - expected.softmax(-1)).abs().sum(-1).mean())
        if not moved <= (0.25 if _is_coarse(expected) else 1e-4):
            raise ArithmeticError(f"Its probabilities are off by {moved:.1e} in all")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A model may fail in any way at inputs that it was not written for.
        _log.info("%s cannot run %s: %r", engine.__name__, type(model).__name__, error)
        return False
    return True


def _is_coarse(logits: torch.Tensor) -> bool:
    """Whether rounding was coarser than float32's. Logits that fit 16 bits were computed in 16."""
    rounded = any(torch.equal(logits.to(dtype).float(), logits) for dtype in (torch.bfloat16, torch.float16))
    return rounded or (logits.is_cuda and torch.backends.cuda.matmul.allow_tf32)


def _trial_ids(model: Any) -> list[int]:
    """Six ids. One is the pad id, which a model may treat apart, and which it can sample like any other."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids: list[int] = np.random.default_rng(0).integers(vocabulary, size=6).tolist()
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    if isinstance(pad, int) and 0 <= pad < vocabulary:
        ids[4] = pad
    return ids


@torch.inference_mode()
def _trial(engine: Engine, model: Any) -> torch.Tensor:
    """The logits of two steps of three short sequences, two of which share a prompt and then part."""
    random = np.random.default_rng(0)
    a, b, c, d, e, f = _trial_ids(model)
    sequences = [Sequence(ids, random) for ids in ([a, b, c], [d, e, f], [a, b, c])]
    logits = []
    for _ in range(2):
        step = engine.step(sequences)
        logits.append(step.logits[step.rows].float())
        for sequence, token in zip(sequences, (d, a, f), strict=True):
            sequence.ids.append(token)
    return torch.cat(logits)
