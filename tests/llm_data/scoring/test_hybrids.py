"""Recurrent layers on the tree, against each model's own forward on each row alone."""

import random
import sys
import threading

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForImageTextToText

from llm_data import Trajectories, pack, score
from llm_data.models import recurrent
from llm_data.models.parts import ModelParts
from llm_data.models.probe import capabilities_of
from llm_data.scoring import chains
from llm_data.scoring.model_input import tree_layout
from tests.llm_data.scoring.models import (
    WORDS,
    assert_same_gradient,
    gradient,
    plain_scores,
    tiny_model,
    weighted,
)

pytestmark = pytest.mark.filterwarnings("error::llm_data.SlowScoringWarning")

DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = {"shared_expert_intermediate_size": 8, **EXPERTS}
CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
MAMBA = {
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_d_state": 4,
    "mamba_n_groups": 2,
    "mamba_chunk_size": 8,
}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 2, "chunk_size": 8}
FAMILIES = {
    "qwen3_5_text": DELTA,
    "qwen3_5": {},
    "qwen3_5_moe_text": DELTA | SHARED_EXPERT,
    "qwen3_next": DELTA | SHARED_EXPERT,
    "olmo_hybrid": DELTA,
    "lfm2": CONVOLUTION | {"conv_bias": True},
    "lfm2_moe": CONVOLUTION | EXPERTS | {"num_dense_layers": 1},
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 8},
    "nemotron_h": NEMOTRON | {"layers_block_type": ["mamba", "attention"]},
    "mamba2": {
        "num_heads": 8,
        "state_size": 4,
        "n_groups": 2,
        "chunk_size": 8,
        "time_step_limit": (0.02, 0.5),
    },
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
}
_QUICK = ("qwen3_5", "lfm2", "granitemoehybrid", "nemotron_h")
EVERY_FAMILY = [pytest.param(name, marks=() if name in _QUICK else pytest.mark.slow) for name in FAMILIES]


def hybrid(family):
    """With a slow decay, since a state that is soon forgotten would hide a wrong one."""
    model = in_vision_wrapper() if family == "qwen3_5" else tiny_model(family, **FAMILIES[family])
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-4, -2)
    return model


def in_vision_wrapper():
    text = tiny_model("qwen3_5_text", **DELTA).config.to_dict()
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config).eval()


def random_tree(seed, rows=6):
    """Each row leaves an earlier one anywhere, often by fewer tokens than a convolution is wide."""
    rng = random.Random(seed)

    def text(length):
        return [rng.randrange(3, WORDS) for _ in range(length)]

    stem = text(70)  # over one chunk
    made = [stem + text(9), stem + text(3), stem[:1] + text(2), text(5)]
    made.append(made[1][:-2] + text(4))
    for _ in range(rows - 3):
        parent = rng.choice(made)
        made.append(parent[: -rng.randint(1, 3)] + text(rng.choice([2, 3, 12])))
    return Trajectories.from_lists(made, [[i > 0 for i in range(len(row))] for row in made])


def assert_exact(model, batch, *changes):
    """As the model is, and then after each change to it."""
    expected = plain_scores(model, batch)[0]
    expected_gradient = gradient(model, weighted(expected))
    for change in (lambda: None, *changes):
        change()
        got = score(model, batch).log_probs
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
        assert_same_gradient(gradient(model, weighted(got)), expected_gradient)


def checkpointing(model, reentrant):
    return lambda: model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_a_hybrid_is_exact_on_the_tree_and_with_checkpointing(family):
    model = hybrid(family)
    assert_exact(model, random_tree(family), checkpointing(model, False), checkpointing(model, True))
    assert capabilities_of(ModelParts(model)).advances


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_a_hybrid_is_exact_with_lora(family):
    model = hybrid(family)
    linear = {name.split(".")[-1] for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    targets = sorted(linear - {"out_proj", "lm_head", "gate"})  # PEFT refuses a Mamba layer's out_proj
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    assert_exact(model, random_tree(f"{family} with LoRA", rows=4), checkpointing(model, False))


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
def test_long_chains_of_unequal_length_hand_on_their_states(family):
    torch.manual_seed(0)
    stems = [torch.randint(3, WORDS, (length,)).tolist() for length in (500, 530)]
    rows = [stem + [token] * length for stem in stems for token, length in ((3, 4), (4, 270))]
    assert_exact(
        hybrid(family), Trajectories.from_lists(rows, [[False] + [True] * (len(r) - 1) for r in rows])
    )


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "granitemoehybrid"])
def test_a_hybrid_in_bfloat16_stays_on_the_tree(family):
    model, batch = hybrid(family), random_tree(0, rows=3)
    exact = plain_scores(model, batch)[0]
    with torch.autocast("cpu", torch.bfloat16):
        cast = score(model, batch).log_probs, plain_scores(model, batch)[0]
    for ours, plain in (cast, (score(model.bfloat16(), batch).log_probs, plain_scores(model, batch)[0])):
        assert (ours - exact).abs().mean() < 2 * (plain - exact).abs().mean()
    assert gradient(model, weighted(ours)).isfinite().all()


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid"])
def test_the_calls_that_a_gpu_makes(family, monkeypatch):
    monkeypatch.setattr(recurrent, "_tuned_for_cpu", lambda _: False)
    assert_exact(hybrid(family), random_tree(1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_of_the_users_own_cannot_give_a_wrong_gradient(reentrant):
    model = hybrid("lfm2")
    layer = model.model.layers[0].conv
    model.model.layers[0].forward = lambda x, **_: x + checkpoint(layer, x, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="recomput"):
        score(model, random_tree(0)).log_probs.sum().backward()


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="it ignores seq_idx on a CPU")
def test_packed_rows_do_not_leak_through_a_convolution():
    with pytest.raises(ValueError, match="keep packed sequences apart"):  # on a CPU, transformers cannot
        hybrid("lfm2")(**pack(random_tree(0)).model_inputs())


def test_a_hybrid_with_nothing_to_score_gets_a_gradient_of_zero():
    model = hybrid("qwen3_5_text")
    assert not gradient(model, score(model, random_tree(0)[:0]).log_probs.sum()).any()


def test_another_model_of_the_family_runs_as_ever_meanwhile():
    model, other, ids = hybrid("lfm2"), hybrid("lfm2"), torch.arange(3, 12)[None]
    file = vars(sys.modules[type(model).__module__])
    expected, before, got = other(ids).logits, dict(file), []

    def meanwhile(*_):
        thread = threading.Thread(target=lambda: got.append(other(ids).logits))
        thread.start()
        thread.join()

    model.model.layers[0].conv.in_proj.register_forward_hook(meanwhile)
    score(model, random_tree(0))
    torch.testing.assert_close(got[-1], expected)
    assert file == before


def running_sum(inputs, state, lengths):
    sums = inputs[0].cumsum(1) + (0 if state is None else state[:, None])
    return sums, None if lengths is None else sums[torch.arange(len(sums)), lengths - 1]


@settings(max_examples=60)
@given(
    st.lists(
        st.lists(st.tuples(st.integers(1, 2), st.sampled_from([1, 2, 300])), min_size=1, max_size=4),
        min_size=1,
    ),
    st.randoms(use_true_random=False),
)
def test_the_walk_starts_from_given_states_and_gives_chosen_ones(runs, rng):
    rows = [torch.tensor([token for token, count in row for _ in range(count)]) for row in runs]
    layout = tree_layout(torch.cat(rows), torch.tensor([len(row) for row in rows]), None, torch.cat(rows))
    roots = layout.input_ids[0, layout.tree.depths == 0].tolist()
    expected = torch.empty_like(layout.input_ids[0])
    expected[layout.slots] = torch.cat([row.cumsum(0) + 1000 * (row[0] == 2) for row in rows])
    kept = tuple(rng.randrange(len(expected)) for _ in range(rng.randrange(3)))
    plan = chains.schedule(layout.tree, torch.device("cpu"), kept)
    starts = [torch.tensor([1000]) if root == 2 else None for root in roots]
    output, states = chains.walk(plan, running_sum, [layout.input_ids], starts)
    assert torch.equal(output[0], expected)
    assert [int(state) for state in states] == [expected[slot] for slot in kept]
