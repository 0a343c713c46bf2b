"""Work that a pass leaves out changes no score and no gradient."""

import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from llm_data import backward, score
from llm_data.models import shortcuts
from llm_data.models.norms import is_rms_norm
from llm_data.models.parts import ModelParts
from llm_data.models.probe import capabilities_of
from tests.llm_data.scoring.models import (
    assert_same_gradient,
    flat_gradient,
    forest,
    gradient,
    plain_scores,
    tiny_model,
    weighted,
)
from tests.llm_data.scoring.test_hybrids import hybrid
from tests.llm_data.scoring.test_routes import mixture


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    for name in ("_LEAST_SLOTS", "_LEAST_UNREAD_SHARE", "_LEAST_EMBEDDING"):
        monkeypatch.setattr(shortcuts, name, 0)


def tied():
    return tiny_model(tie_word_embeddings=True)


def with_uneven_norms(model):
    for norm in filter(is_rms_norm, model.modules()):
        nn.init.normal_(norm.weight, 1, 0.5)
    return model


def lora():
    return peft.get_peft_model(tied(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


def checkpointed(reentrant):
    model = tied().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def with_its_own_checkpoint():
    class Checkpointed(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False), None

        def __call__(self, x):
            return super().__call__(x=x)[0]

    model = tied()
    layer = model.model.layers[-1]
    layer.mlp = Checkpointed(layer.mlp)
    return model


def with_a_gate_on_the_side():
    """Its last MLP reads a value for each slot that is not among its arguments."""
    model, gates = tied(), []
    layer = model.model.layers[-1]
    layer.register_forward_pre_hook(lambda _, args: gates.append(args[0].detach().sigmoid().round()))
    layer.mlp.down_proj.register_forward_hook(lambda module, args, output: output * gates[-1])
    return model


MODELS = {
    "tied": (tied, ["self_attn.o_proj", "mlp"]),
    "lora": (lora, ["self_attn.o_proj", "mlp"]),
    "norms on heads": (lambda: with_uneven_norms(tiny_model("qwen3")), ["self_attn.o_proj", "mlp"]),
    "gpt2": (lambda: tiny_model("gpt2"), ["attn.c_proj", "mlp"]),
    "hybrid": (lambda: hybrid("lfm2"), None),
    "mixture": (lambda: mixture("mixtral"), ["self_attn.o_proj"]),
    "checkpointed": (lambda: checkpointed(False), ["self_attn.o_proj", "mlp"]),
    "reentrant": (lambda: checkpointed(True), ["self_attn.o_proj", "mlp"]),
    "own checkpoint": (with_its_own_checkpoint, ["self_attn.o_proj", "mlp.inner"]),
    "gate on the side": (with_a_gate_on_the_side, []),
}


@pytest.mark.parametrize("name", MODELS)
def test_scores_and_gradients_are_the_plain_ones(name):
    (make, tail), batch = MODELS[name], forest()
    model = make()
    found = capabilities_of(ModelParts(model)).tail
    assert [x.split(".1.")[1] for x in found] == tail if tail is not None else found
    expected, got = plain_scores(model, batch)[0], score(model, batch).log_probs
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    wanted = gradient(model, weighted(expected))
    assert_same_gradient(gradient(model, weighted(got)), wanted)
    model.zero_grad()
    backward(model, batch, lambda scores, _: weighted(scores.log_probs), max_tokens=20)
    assert_same_gradient(flat_gradient(model), wanted)


@pytest.mark.parametrize(
    ("family", "norms"), [("llama", 5), ("qwen3", 9), ("gemma2", 0), ("olmo2", 0), ("cohere", 0)]
)
def test_only_norms_that_round_as_llamas_do_are_fused(family, norms):
    assert sum(map(is_rms_norm, tiny_model(family).modules())) == norms


def test_a_norm_that_rounds_to_its_weights_dtype_is_not_fused():
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    assert not is_rms_norm(T5LayerNorm(8))


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj", "model.layers.1", "model.norm"])
def test_a_users_hook_sees_the_true_state_at_every_slot(name):
    model, batch, seen = tied(), forest(), []
    score(model, batch)
    model.get_submodule(name).register_forward_hook(lambda _, __, output: seen.append(output))
    score(model, batch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shortcuts, "_LEAST_SLOTS", 10**9)
        score(model, batch)
    torch.testing.assert_close(*seen)


def test_an_embedding_that_scales_its_gradient_keeps_it_dense(monkeypatch):
    model, batch = tied(), forest()
    model.get_input_embeddings().scale_grad_by_freq = True
    got = gradient(model, weighted(score(model, batch).log_probs))
    monkeypatch.setattr(shortcuts, "_LEAST_SLOTS", 10**9)
    assert_same_gradient(got, gradient(model, weighted(score(model, batch).log_probs)))


def test_the_tail_runs_only_where_the_head_reads_unless_hidden_states_are_wanted():
    model, batch, slots = tied(), forest(), []
    score(model, batch)
    for layer in model.model.layers:
        layer.mlp.act_fn.forward = lambda x: slots.append(x.shape[1]) or x
    score(model, batch)
    score(model, batch, hidden=True).hidden.sum().backward()
    assert slots[0] > slots[1]
    assert slots[2] == slots[3]
    assert not model.lm_head.weight.grad.is_sparse
