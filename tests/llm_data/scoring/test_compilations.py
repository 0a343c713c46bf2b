"""How often dynamo compiles FlexAttention in a run. It traces the real call, and the graphs run on a CPU."""

import random

import peft
import pytest
import torch

from llm_data import Trajectories, backward, score
from tests.llm_data.scoring.models import (
    WORDS,
    assert_same_gradient,
    flat_gradient,
    gradient,
    plain_scores,
    tiny_model,
    weighted,
)


def groups(seed):
    """From two tokens to a few blocks, with lengths at the edges of a block among them."""
    rng = random.Random(seed)
    sizes = [(1, 1), (64, 65), (100, 157), (128, 130)][seed : seed + 1] or [
        (rng.randint(1, 120), rng.randint(1, 40)) for _ in range(rng.randint(1, 2))
    ]
    ids, masks = [], []
    for prompt, reply in sizes:
        stem = rng.choices(range(3, WORDS), k=prompt)
        for _ in range(1 if seed < 4 else rng.randint(1, 3)):
            ids.append(stem + rng.choices(range(3, WORDS), k=reply))
            masks.append([False] * prompt + [True] * reply)
    return Trajectories.from_lists(ids, masks)


def loss(scores, batch):
    return weighted(scores.log_probs - scores.ref_log_probs)


def with_lora(model, modules):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=modules, init_lora_weights=False))


def train_on_changing_shapes(model, batches):
    """Against the model's own base and against another model, whole and in pieces."""
    other = tiny_model(seed=1, head_dim=16, num_attention_heads=2, num_key_value_heads=1).to(model.device)
    for seed in range(batches):
        batch, reference = groups(seed), other if seed % 3 else model.disable_adapter
        if seed % 5:
            loss(score(model, batch, reference=reference), batch).backward()
        else:
            backward(model, batch, loss, 150, reference=reference)


def student():
    return with_lora(
        tiny_model(head_dim=16, num_attention_heads=2, num_key_value_heads=1), ["q_proj", "v_proj"]
    )


def test_fifty_batches_with_lora_and_references_take_two_graphs(graphs):
    train_on_changing_shapes(student(), 50)
    assert len(graphs) == 2
    assert all("flex_attention" in graph.code for graph in graphs)


def test_a_checkpoint_recomputes_alike_after_a_batch_of_another_shape(graphs):
    model, batches = student(), [groups(1), groups(3)]
    expected = gradient(model, sum(weighted(plain_scores(model, batch)[0]) for batch in batches))
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    model.zero_grad()
    sum(weighted(score(model, batch).log_probs) for batch in batches).backward()
    assert_same_gradient(flat_gradient(model), expected)
    assert len(graphs) == 1


@pytest.mark.slow
def test_many_kinds_of_model_in_one_process_all_stay_compiled(graphs):
    with torch._dynamo.config.patch(recompile_limit=1), torch.no_grad():
        for width in (16, 32):
            score(tiny_model(head_dim=width), groups(0))
    assert len(graphs) == 2
