"""A mixture's load-balancing loss, against the model's own on the same rows."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm_data import Trajectories, score
from llm_data.models.routers import RouterLoad
from tests.llm_data.scoring.models import assert_same_gradient, forest, gradient, plain_scores, tiny_model
from tests.llm_data.scoring.test_hybrids import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::llm_data.SlowScoringWarning")

MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "mlp_only_layers": [0]},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 1},
    "granitemoe": {"num_local_experts": 4, "output_router_logits": True},
    "qwen3_next": FAMILIES["qwen3_next"],
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},  # on the padded path
}


def own_loss(model, batch):
    padded = batch.to_padded(0)
    inputs = {"input_ids": padded.tokens, "attention_mask": padded.attention_mask.long()}
    return model(**inputs, output_router_logits=True, use_cache=False).aux_loss


def assert_exact(model, batch):
    expected = own_loss(model, batch)
    expected_gradient = gradient(model, expected)
    for reentrant in (None, False, True):
        if reentrant is not None:
            model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        loss = score(model, batch, router_loss=True).router_loss
        torch.testing.assert_close(loss, expected)
        assert_same_gradient(gradient(model, loss), expected_gradient)


@pytest.mark.parametrize("family", MIXTURES)
def test_a_shared_token_counts_once_for_each_row(family):
    model = tiny_model(family, **MIXTURES[family])
    if torch.is_tensor(own_loss(model, forest())):
        assert_exact(model, forest())
    else:  # Granite has no such loss in transformers 5.17.
        with pytest.raises(ValueError, match="gives none"):
            score(model, forest(), router_loss=True)


def test_with_lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["v_proj"], init_lora_weights=False)
    assert_exact(peft.get_peft_model(tiny_model("mixtral", num_local_experts=4), config), forest())


def test_the_log_probs_are_the_same_and_no_rows_give_zero():
    model, batch = tiny_model("mixtral", num_local_experts=4), forest()
    torch.testing.assert_close(score(model, batch, router_loss=True).log_probs, score(model, batch).log_probs)
    assert score(model, batch).router_loss is None
    loss = score(model, batch[:0], router_loss=True).router_loss
    assert loss == 0
    assert not gradient(model, loss).any()


def test_a_slot_counts_for_each_token_that_it_stands_for():
    torch.manual_seed(0)
    logits, weights = torch.randn(3, 10, 6), torch.arange(10)
    shared = RouterLoad.of(logits, 2, weights)
    repeated = logits.repeat_interleave(weights, 1)
    torch.testing.assert_close(shared.loss(), RouterLoad.of(repeated, 2, torch.ones(45)).loss())


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("lfm2_moe", FAMILIES["lfm2_moe"])])
def test_a_model_without_such_a_loss_is_refused(family, options):
    with pytest.raises(ValueError, match="gives none"):
        score(tiny_model(family, **options), forest(), router_loss=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::llm_data.SlowScoringWarning")
@torch.no_grad()
def test_a_pretrained_mixture_agrees_with_its_own_forward():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    prompt = tokenizer.encode("Which is a country: banana or Brazil?")
    rows = [prompt + tokenizer.encode(text) for text in (" Brazil is.", " Brazil", " A banana, I think")]
    batch = Trajectories.from_lists(rows, [[i >= len(prompt) for i in range(len(row))] for row in rows])
    scores = score(model, batch, router_loss=True)
    torch.testing.assert_close(scores.log_probs, plain_scores(model, batch)[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.router_loss, own_loss(model, batch))
