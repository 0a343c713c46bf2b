"""``score`` and ``backward`` on the device, against the model's own forward on a CPU, a row at a time."""

import copy

import pytest
import torch

from llm_data import SlowScoringWarning, backward, policy_loss, score
from tests.llm_data.scoring import test_hybrids, test_images, test_routes
from tests.llm_data.scoring.models import (
    WORDS,
    assert_same_gradient,
    forest,
    gradient,
    plain_logits,
    plain_scores,
    tiny_model,
    weighted,
    with_lists,
)
from tests.llm_data.scoring.test_backward import ours, plain, rollouts
from tests.llm_data.scoring.test_compilations import with_lora
from tests.llm_data.scoring.test_distillation import between, full_form
from tests.llm_data.scoring.test_support import masked_softmax, with_sets
from tests.vision import FAMILIES, image_batch, plain_log_probs, tiny_processor, tiny_vision_model

# A failed probe falls back to padding, which would hide the paths under test.
pytestmark = pytest.mark.filterwarnings("error::llm_data.SlowScoringWarning")

MODELS = {
    "llama": {},
    "qwen3_5_text": test_hybrids.DELTA | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "gemma2": {"sliding_window": 7},
    "gpt_oss": test_routes.MIXTURES["gpt_oss"][0],
    "lfm2": test_hybrids.CONVOLUTION,
    "granitemoehybrid": test_hybrids.FAMILIES["granitemoehybrid"],
}


def model_of(family="llama", **options):
    """With heads of 16, the narrowest that FlexAttention takes."""
    return tiny_model(family, head_dim=16, **MODELS.get(family, {}) | options)


def assert_agrees(model, batch, expected, device, name="log_probs", tolerance=1e-3, **keywords):
    """Whole and in pieces; with the batch on the device, and then on the host."""
    expected_gradient = gradient(model, weighted(expected))
    model.to(device)
    got = getattr(score(model, batch.to(device), **keywords), name)
    assert got.device == device
    torch.testing.assert_close(got.cpu(), expected, atol=tolerance, rtol=0)
    assert_same_gradient(gradient(model, weighted(got)).cpu(), expected_gradient, tolerance)
    pieces, _ = ours(model, batch, lambda scores, _: weighted(getattr(scores, name)), 40, **keywords)
    assert_same_gradient(pieces.cpu(), expected_gradient, tolerance)


@pytest.mark.parametrize("family", MODELS)
def test_log_probs(family, device):
    model, batch = model_of(family), forest()
    tolerance = 1e-2 if family in test_hybrids.FAMILIES else 1e-3  # Triton's scans multiply in TF32.
    assert_agrees(model, batch, plain_scores(model, batch)[0], device, tolerance=tolerance)


def test_a_model_that_is_padded(device):
    model, batch = tiny_model("bloom"), forest()
    with pytest.warns(SlowScoringWarning):
        assert_agrees(model, batch, plain_scores(model, batch)[0], device)


def test_entropy_over_several_blocks(device):
    model, batch = model_of(), forest(stem=50)[:4]
    assert_agrees(model, batch, plain_scores(model, batch)[1], device, "entropy", entropy=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_policy_loss_with_lora_a_reference_and_checkpointing(reentrant, device):
    def loss(scores, batch):
        return policy_loss(scores, batch, "grpo")

    model = with_lora(model_of(), ["q_proj", "v_proj", "lm_head"])
    batch = rollouts(model)
    expected, metrics = plain(model, batch, loss, model_of())
    model.to(device).train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    got = ours(model, batch.to(device), loss, 40, entropy=True, reference=model.disable_adapter)
    assert_same_gradient(got[0].cpu(), expected, 1e-3)
    assert got[1] == pytest.approx(metrics, abs=1e-3)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_bfloat16_is_as_near_to_float32_as_the_models_own_forward(family, autocast, device):
    if autocast and device.type == "simulated":
        pytest.skip("it has no autocast")
    model, batch = model_of(family), forest()
    exact = plain_scores(model, batch)[0]
    exact_gradient = gradient(model, weighted(exact))
    model.to(device, torch.float32 if autocast else torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        own, got = plain_scores(model, batch.to(device))[0], score(model, batch).log_probs
        pieces, _ = ours(model, batch, lambda scores, _: weighted(scores.log_probs), 40)
    assert got.dtype == torch.float32
    assert (got - exact).norm() < 2 * (own.cpu() - exact).norm()
    own_error = (gradient(model, weighted(own)).cpu() - exact_gradient).norm()
    for found in (gradient(model, weighted(got)), pieces):
        assert (found.cpu() - exact_gradient).norm() < 3 * own_error


def test_kept_sets(device):
    model, (batch, sets) = model_of(), with_sets(forest(), least=0)
    assert_agrees(model, batch, masked_softmax(model, batch, sets)[0], device)


def test_recorded_routes(device):
    model, batch = model_of("mixtral"), test_routes.recorded(model_of("mixtral", seed=1), forest()[:6])
    expected = test_routes.plain_with_routes(model, batch, test_routes.softmax_of_chosen)
    assert_agrees(model, batch, expected, device)


@pytest.mark.parametrize("teacher_is_there", [True, False])
def test_a_teacher_on_the_device_or_on_the_host(teacher_is_there, device):
    model, teacher, (batch, _) = model_of(), model_of(seed=1), with_sets(forest())
    expected = full_form("jsd", model, teacher, batch)
    teacher.to(device if teacher_is_there else "cpu")
    assert_agrees(model, batch, expected, device, "divergence", teacher=teacher, divergence="jsd")


def test_a_teachers_recorded_top_k(device):
    model, batch = model_of(), forest()
    teacher = plain_logits(model_of(seed=1), batch).detach().log_softmax(-1)
    top = teacher.topk(5)
    batch = with_lists(batch, "teacher", top.indices.tolist(), top.values.tolist())
    listed = torch.zeros(len(teacher), WORDS, dtype=torch.bool).scatter_(1, top.indices, True)
    outcomes = (
        torch.cat([x.gather(1, top.indices), x.masked_fill(listed, -torch.inf).logsumexp(1, True)], 1)
        for x in (plain_logits(model, batch), teacher)
    )
    expected = between("forward_kl", *outcomes) * batch.tokens.mask
    assert_agrees(model, batch, expected, device, "divergence", divergence="forward_kl")


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_with_images(family, device):
    model, processor = tiny_vision_model(family), tiny_processor(family)
    batch, tolerance = image_batch(processor, test_images.ROWS), 1e-2 if family == "qwen3_5" else 1e-3
    expected = plain_log_probs(model, processor, batch)
    assert_agrees(model, batch, expected, device, tolerance=tolerance, processor=processor)


def test_hidden_states_and_the_router_loss_are_those_of_a_cpu(device):
    model, batch, wanted = model_of("mixtral"), forest(), {"hidden": True, "router_loss": True}
    expected, got = (score(m, batch, **wanted) for m in (model, copy.deepcopy(model).to(device)))
    for name in ("hidden", "last_hidden", "router_loss"):
        torch.testing.assert_close(getattr(got, name), getattr(expected, name), atol=1e-3, rtol=0)


def test_with_dropout_the_gradient_is_the_slope_of_the_loss(device):
    """All pieces but the last run twice, and must drop the same units both times."""

    def loss_after(step):
        with torch.no_grad():
            model.model.embed_tokens.weight += step
        torch.manual_seed(0)
        model.zero_grad()
        return backward(model, forest()[:2], lambda s, _: weighted(s.log_probs), 12, dropout=True)["loss"]

    model = model_of(attention_dropout=0.3).to(device).train()
    loss_after(0)
    slope = model.model.embed_tokens.weight.grad.clone()
    step = 1e-3 * slope / slope.norm()
    assert (loss_after(step) - loss_after(-2 * step)) / 2e-3 == pytest.approx(slope.norm().item(), rel=0.02)
