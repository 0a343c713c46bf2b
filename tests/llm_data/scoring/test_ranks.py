"""Two ranks with unequal tokens get the gradient of one process on the whole batch."""

import pytest
import torch

from tests.llm_data.scoring import ranks
from tests.llm_data.scoring.models import assert_same_gradient, tiny_model
from tests.ranks import on_two_ranks


@pytest.fixture(scope="module")
def gradients():
    return on_two_ranks(ranks.on_a_rank)


@pytest.mark.filterwarnings("ignore::llm_data.SlowScoringWarning")
@pytest.mark.parametrize("name", ranks.CASES)
def test_two_ranks_get_the_gradient_of_the_whole_batch(gradients, name):
    kind, _, _, reduction = ranks.CASES[name]
    whole = ranks.train(tiny_model(kind), [ranks.rollouts()], reduction)
    for of_rank in gradients:
        assert_same_gradient(of_rank[name], whole)


def test_fsdp_in_bfloat16_with_the_base_model_of_an_adapter_as_the_reference(gradients):
    ref_log_probs, gradient = gradients[0]["lora in bfloat16"]
    expected_log_probs, expected = ranks.against_the_base_model(ranks.with_lora())
    assert (ref_log_probs - expected_log_probs).abs().mean() < 0.03
    assert_same_gradient(gradient, expected, 0.1)


def test_the_output_dtype_of_fsdp_does_not_round_log_probs(gradients):
    log_probs, gradient = gradients[0]["output dtype"]
    expected_log_probs, expected = ranks.scores_and_gradient(tiny_model())
    torch.testing.assert_close(log_probs, expected_log_probs)
    assert_same_gradient(gradient, expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_router_loss_of_a_sharded_hybrid(gradients):
    assert_same_gradient(gradients[0]["fsdp router loss"], ranks.balanced(ranks.mixture()))
