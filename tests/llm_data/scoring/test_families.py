"""``score`` against each model's own forward, in values and gradients."""

import warnings

import pytest
import torch
from transformers import AutoConfig, AutoModel

from llm_data import SlowScoringWarning, score
from tests.llm_data.scoring.models import (
    WORDS,
    assert_same_gradient,
    forest,
    gradient,
    plain_scores,
    tiny_model,
    weighted,
)

MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
# transformers 5.17 gives Gemma 2 SDPA by default, which leaves the attention's cap out.
SOFT_CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "attn_implementation": "eager"}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 4}
VISION = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
ON_THE_TREE = {
    "llama": ("llama", {}),
    "llama eager": ("llama", {"attn_implementation": "eager", "tie_word_embeddings": True}),
    "dynamic rope": (
        "llama",
        {"max_position_embeddings": 24, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    ),
    "qwen2": ("qwen2", {"use_sliding_window": True, **MIXED}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "gemma2": ("gemma2", {**SOFT_CAPS, **MIXED}),
    "gemma3": ("gemma3_text", MIXED),
    "gemma3 with vision": (
        "gemma3",
        {"text_config": MIXED, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "phi": ("phi", {}),
    "phi3 longrope": ("phi3", {"original_max_position_embeddings": 24, "rope_parameters": LONG_ROPE}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3 moe": ("qwen3_moe", {"num_experts": 4, **EXPERTS}),
    "granite": ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.2}),
    "cohere": ("cohere", {"logit_scale": 0.3}),
    "sinks": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, **MIXED}),
    "latent attention": ("deepseek_v3", {"num_key_value_heads": 4, "first_k_dense_replace": 2, **LATENT}),
}
PADDED = {
    "recurrent": ("mamba", {"state_size": 4}, "outside"),
    "an unknown scan": (
        "jamba",
        {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
        "outside",
    ),
    "a faint unknown scan": ("mamba", {"state_size": 4, "initializer_range": 1e-3}, "outside"),
    "own numbering": ("roberta", {"is_decoder": True}, "numbers positions"),
    "own attention": ("bloom", {}, "mask by itself"),
    "counts positions": ("llama4_text", {"moe_layers": [], "no_rope_layers": [1, 0]}, "counts positions"),
}


def assert_exact(model):
    batch = forest()
    batch.rows.log_prob_temperature = torch.tensor([1.0, 0.7, 1.3]).repeat(4)
    scores = score(model, batch, entropy=True)
    rows = batch.lengths.argsort()  # a dynamic rotary module remembers its longest input
    log_probs, entropy = plain_scores(model, batch[rows])
    back = torch.cat([torch.arange(batch.offsets[r], batch.offsets[r + 1]) for r in rows]).argsort()
    torch.testing.assert_close(scores.log_probs, log_probs[back], atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.entropy, entropy[back], atol=1e-4, rtol=0)
    assert_same_gradient(
        gradient(model, weighted(scores.log_probs + scores.entropy)),
        gradient(model, weighted((log_probs + entropy)[back])),
    )


@pytest.mark.filterwarnings("error::llm_data.SlowScoringWarning")
@pytest.mark.parametrize("name", ON_THE_TREE)
def test_the_tree_is_exact(name):
    model_type, options = ON_THE_TREE[name]
    assert_exact(tiny_model(model_type, **options))


@pytest.mark.parametrize("name", PADDED)
def test_a_model_that_the_tree_cannot_serve_is_exact_and_says_so_once(name):
    model_type, options, reason = PADDED[name]
    model = tiny_model(model_type, **options)
    with pytest.warns(SlowScoringWarning, match=f"pads rows.*{reason}"):
        assert_exact(model)
    with warnings.catch_warnings(action="error", category=SlowScoringWarning):
        score(model, forest())


def test_a_model_that_edits_its_logits_keeps_the_tree_and_its_own_head():
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda _, __, x: x.index_fill(-1, torch.tensor([0]), -torch.inf))
    with pytest.warns(SlowScoringWarning, match="but it holds full logits"):
        assert_exact(model)


@pytest.mark.filterwarnings("ignore::llm_data.SlowScoringWarning")
@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("lm_head", lambda _, __, logits: logits * 3),
        ("lm_head", lambda _, __, logits: logits.sin()),
        ("", lambda _, __, output: type(output)(**{**output, "logits": output.logits * 3})),
    ],
)
def test_a_hook_on_the_logits_counts_once_and_only_while_it_is_there(name, hook):
    model = tiny_model()
    score(model, forest())
    with model.get_submodule(name).register_forward_hook(hook):
        assert_exact(model)
    assert_exact(model)


def test_a_change_of_config_is_noticed():
    model = tiny_model("granite")
    score(model, forest())
    model.config.logits_scaling = 5.0
    assert_exact(model)


@pytest.mark.filterwarnings("error::llm_data.SlowScoringWarning")
@pytest.mark.parametrize("name", ["llama", "gemma2", "mixtral", "cohere"])
def test_bfloat16_weights_stay_on_the_fast_paths(name):
    model_type, options = ON_THE_TREE[name]
    model, batch = tiny_model(model_type, **options).bfloat16(), forest()
    log_probs = score(model, batch).log_probs
    assert log_probs.dtype == torch.float32
    assert (log_probs - plain_scores(model, batch)[0]).abs().mean() < 0.03
    assert gradient(model, weighted(log_probs)).isfinite().all()


def test_any_module_from_ids_to_logits_is_scored():
    bigrams, batch = torch.nn.Embedding(WORDS, WORDS), forest()
    with pytest.warns(SlowScoringWarning, match="not a transformers model"):
        log_probs = score(bigrams, batch).log_probs
    ids = batch.tokens.ids
    torch.testing.assert_close(log_probs, bigrams.weight.log_softmax(1)[ids.roll(1), ids] * batch.tokens.mask)


def test_a_model_that_looks_ahead_is_refused():
    with pytest.raises(ValueError, match="not causal"):
        score(tiny_model("bert"), forest())


def test_a_model_without_a_head_is_refused():
    config = AutoConfig.for_model("gpt2", vocab_size=WORDS, n_embd=8, n_head=1, n_layer=1)
    with pytest.raises(TypeError, match="causal language model with its head"):
        score(AutoModel.from_config(config), forest())
