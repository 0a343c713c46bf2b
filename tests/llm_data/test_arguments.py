"""An argument of another type than the annotation's either works, or is refused by its name."""

import numpy as np
import pytest
import torch

import llm_data as lib
from llm_data import Scores, Trajectories


def pair():
    batch = Trajectories.from_lists(
        [[1, 2, 3], [1, 4]], [[0, 1, 1], [0, 1]], [[0, -1, -2], [0, -3]], reward=[1, 0], group=[0, 0]
    )
    batch.rows.advantage = [1, -1]
    batch.tokens.extra["ref_log_probs"] = -torch.ones(5)
    return batch


BATCH, FLAT, ROWS = pair(), -torch.arange(5.0) / 4, torch.tensor([0.5, 2])
MASK, OFFSETS, NESTED = BATCH.tokens.mask, BATCH.offsets, BATCH.to_jagged()
BIGRAM = torch.nn.Embedding(5, 5)
SCORED = {"scores": Scores(FLAT), "batch": BATCH}
STEPS = {"rewards": FLAT, "offsets": OFFSETS, "gamma": 0.5, "mask": MASK, "bootstrap": ROWS}
STEPS |= {"episode": torch.tensor([7, 7]), "segment": torch.tensor([1, 0])}

# Functions of tensors, each with good arguments.
ON_TENSORS = [
    (lib.gae, STEPS | {"values": FLAT, "lam": 0.5}),
    (lib.td_returns, STEPS | {"values": FLAT, "lam": 0.5}),
    (lib.discounted_returns, STEPS),
    (lib.whiten, {"values": FLAT, "mask": MASK, "eps": 0.1}),
    (lib.kl_estimate, {"log_probs": FLAT, "ref_log_probs": 2 * FLAT, "estimator": "k2"}),
    (lib.kl_rewards, {"batch": BATCH, "coef": 0.1, "log_probs": FLAT, "ref_log_probs": 2 * FLAT}),
    (lib.reduce_loss, {"losses": FLAT, "batch": BATCH, "reduction": "fixed_length", "length": 3}),
    (lib.policy_loss, SCORED | {"old_log_probs": 2 * FLAT, "preset": "dapo", "clip_low": 0.1, "kl_coef": 1}),
    (lib.value_loss, {"values": FLAT, "returns": -FLAT, "batch": BATCH, "old_values": 2 * FLAT, "clip": 0.1}),
    (lib.reward_model_loss, {"rewards": ROWS, "batch": BATCH, "center_coef": 0.1}),
    (lib.Windows, {"values": FLAT, "offsets": OFFSETS, "size": 2, "fill": 1}),
    (BATCH.pad, {"values": FLAT, "fill": 1, "side": "left"}),
    (BATCH.unpad, {"values": BATCH.pad(FLAT), "side": "right"}),
    (BATCH.per_token, {"values": ROWS}),
    (BATCH.with_mask, {"keep": FLAT < -0.3}),
]
OTHERS = [
    (lib.sft_loss, SCORED),
    (lib.dpo_loss, SCORED | {"beta": 0.1, "label_smoothing": 0}),
    (lib.group_advantages, {"batch": BATCH, "eps": 0.1}),
    (lib.token_rewards, {"batch": BATCH}),
    (lib.mean_metrics, {"losses": [lib.sft_loss(FLAT, BATCH)]}),
    (lib.AdaptiveKL, {"coef": 0.1, "target": 6, "horizon": 10}),
    (lib.AdaptiveKL(0.1, 6).update, {"kl": 1, "episodes": 2}),
    (lib.score, {"model": BIGRAM, "batch": BATCH, "reference": BIGRAM}),
    (lib.gather_scores, {"logits": torch.zeros(5, 5), "batch": BATCH, "side": "left"}),
    (lib.pack, {"batch": BATCH}),
    (lib.StageTimer, {"max_spans": 1}),
    (lib.LLMOutput.from_vllm_output, {"outputs": []}),
    (Trajectories.from_lists, BATCH.to_lists() | {"info": ["a", "b"]}),
    (Trajectories.from_flat, {"ids": BATCH.tokens.ids, "offsets": OFFSETS, "mask": MASK, "rows": {}}),
    (Trajectories.from_padded, {"data": BATCH.to_padded(0)}),
    (Trajectories.from_jagged, {"ids": NESTED, "mask": BATCH.to_jagged(MASK)}),
    (Trajectories.from_columns, {"columns": BATCH.columns()}),
    (Trajectories.cat, {"batches": [BATCH]}),
    (BATCH.to_padded, {"pad_id": 0, "side": "left"}),
    (BATCH.to_jagged, {"values": FLAT}),
    (BATCH.micro_batches, {"max_tokens": 9, "together": "group", "shard": (0, 1)}),
]


def each(calls):
    return pytest.mark.parametrize(("function", "good"), calls, ids=[call[0].__name__ for call in calls])


@each(ON_TENSORS + OTHERS)
@pytest.mark.filterwarnings("ignore::llm_data.SlowScoringWarning")
def test_a_wrong_type_is_refused_by_its_name(function, good):
    function(**good)
    for name in good:
        for wrong in (object(), "wrong", ["wrong", "too"]):
            if name in ("group", "info") and isinstance(wrong, list):
                continue  # these do take strings
            with pytest.raises((TypeError, ValueError), match=name):
                function(**good | {name: wrong})


def plain(result):
    if isinstance(result, lib.Windows):
        return result[:]
    return result.tokens.mask if isinstance(result, Trajectories) else getattr(result, "loss", result)


@each(ON_TENSORS)
@pytest.mark.parametrize("convert", [torch.Tensor.tolist, np.asarray])
def test_lists_and_arrays_serve_as_tensors(function, good, convert):
    converted = {name: convert(value) for name, value in good.items() if isinstance(value, torch.Tensor)}
    torch.testing.assert_close(plain(function(**good | converted)), plain(function(**good)))


@pytest.mark.parametrize("loss", [lib.policy_loss, lib.sft_loss, lib.dpo_loss])
def test_bare_log_probs_serve_as_scores(loss):
    assert loss(FLAT, BATCH).loss == loss(Scores(FLAT), BATCH).loss != 0


def test_a_list_of_tensors_never_loses_its_gradient_in_silence():
    with pytest.raises(TypeError, match="rewards must be one tensor"):
        lib.reward_model_loss(list(torch.ones(2, requires_grad=True)), BATCH)


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"shape \[5\], but ref_log_probs \[5, 1\]"):
        lib.kl_estimate(FLAT, FLAT[:, None])
    with pytest.raises(ValueError, match="values must be flat"):
        lib.whiten(BATCH.pad(FLAT), BATCH.pad(MASK))


@pytest.mark.parametrize("name", ["ids", "mask"])
def test_absent_ids_or_mask_are_not_zeros(name):
    with pytest.raises(TypeError, match=f"{name} needs one value a token"):
        Trajectories.from_flat(**{"ids": [1, 2], "offsets": [0, 2], "mask": [0, 1], name: None})


def test_windows_refuse_offsets_that_do_not_start_at_zero():
    with pytest.raises(ValueError, match="offsets must rise from 0"):
        lib.Windows(FLAT, [1, 5], 2)
