"""Forced experts, against each family's routing written out with the experts given."""

import copy
import functools
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm_data import Trajectories, backward, score
from llm_data.models.parts import ModelParts
from llm_data.models.probe import route_sites_of
from llm_data.models.routes import Routing
from tests.llm_data.scoring.models import (
    assert_same_gradient,
    flat_gradient,
    forest,
    gradient,
    plain_scores,
    tiny_model,
    weighted,
)
from tests.llm_data.scoring.test_families import LATENT

pytestmark = pytest.mark.filterwarnings("ignore::llm_data.SlowScoringWarning")


def softmax_of_chosen(router, logits, experts):
    return logits.gather(1, experts).softmax(-1)


def chosen_of_softmax(router, logits, experts):
    return logits.softmax(-1).gather(1, experts)


def scaled_sigmoids(router, logits, experts):
    return F.normalize(logits.sigmoid().gather(1, experts), 1) * router.routed_scaling_factor


DEEPSEEK = LATENT | {"num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 4, "topk_group": 2}
DEEPSEEK |= {"num_experts_per_tok": 2, "first_k_dense_replace": 1, "moe_intermediate_size": 16}
MIXTURES = {
    "mixtral": ({"num_local_experts": 8}, softmax_of_chosen),
    "qwen3_moe": (
        {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16},
        chosen_of_softmax,
    ),
    "deepseek_v3": (DEEPSEEK | {"num_hidden_layers": 3}, scaled_sigmoids),
    "gpt_oss": ({"num_local_experts": 8, "num_experts_per_tok": 2}, softmax_of_chosen),
    "granitemoe": ({"num_local_experts": 8}, softmax_of_chosen),
    "deepseek_v2": (DEEPSEEK | {"topk_method": "group_limited_greedy"}, chosen_of_softmax),
    "jamba": ({"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4}, chosen_of_softmax),
}
FAMILIES = list(MIXTURES)[:5]


def mixture(family, seed=0):
    model = tiny_model(family, seed, **MIXTURES[family][0])
    for router in routers(model):
        router.weight.data.normal_(0, 0.3)
    return model


def routers(model):
    return [m for m in model.modules() if type(m).__name__.lower().endswith("topkrouter")]


def in_usual_order(output, like=None):
    """Logits, weights and experts, or as in ``like``. Granite's are reversed in transformers 5.17."""
    return output if (like or output)[0].is_floating_point() else output[::-1]


def experts_taken(model, run):
    """[tokens, layers, k] for each forward in ``run``, end to end, from the routers' own outputs."""
    taken = {router: [] for router in routers(model)}
    with ExitStack() as stack, torch.no_grad():
        for router in taken:
            hook = router.register_forward_hook(lambda m, _, out: taken[m].append(in_usual_order(out)[2]))
            stack.enter_context(hook)
        result = run()
    return torch.stack([torch.cat(calls) for calls in taken.values()], 1).short(), result


def recorded(sampler, batch):
    routes, (log_probs, _) = experts_taken(sampler, lambda: plain_scores(sampler, batch))
    return batch.with_columns({"tokens.routes": routes, "tokens.log_probs": log_probs})


def plain_with_routes(model, batch, weigh):
    def force(routes, router, _, output):
        logits, _, own = in_usual_order(output)
        experts = torch.where(routes >= 0, routes, own)
        return in_usual_order((logits, weigh(router, logits, experts), experts), like=output)

    parts = []
    for row in batch:
        with ExitStack() as stack:
            for router, routes in zip(routers(model), row.tokens.routes.unbind(1), strict=True):
                stack.enter_context(router.register_forward_hook(functools.partial(force, routes.long())))
            parts.append(plain_scores(model, row)[0])
    return torch.cat(parts)


def assert_exact(family, reentrant):
    """The routes are another model's. Some are unknown, so rows with the same ids differ in them."""
    model, batch = mixture(family), recorded(mixture(family, seed=1), forest()[:6])
    batch.tokens.routes[5::13] = -1
    expected = plain_with_routes(model, batch, MIXTURES[family][1])
    expected_gradient = gradient(model, weighted(expected))
    if reentrant is not None:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(score(model, batch).log_probs, expected, atol=1e-4, rtol=0)
    model.zero_grad()
    backward(model, batch, lambda scores, _: weighted(scores.log_probs), 25)
    assert_same_gradient(flat_gradient(model), expected_gradient)
    assert all(router.weight.grad.norm() > 0 for router in routers(model))


@pytest.mark.parametrize("family", [*FAMILIES, "deepseek_v2"])
def test_values_and_gradients(family):
    assert_exact(family, None)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "family", ["mixtral", *(pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES[1:])]
)
def test_under_checkpointing(family, reentrant):
    assert_exact(family, reentrant)


def gaps(model, batch):
    """With and without routes: the mean gap to the recorded log-probs, and the share of other choices."""
    found = []
    for routes in (True, False):
        score(model, batch[:1], routes=routes)  # the probe's passes are not to be watched
        taken, scores = experts_taken(
            model, lambda routes=routes: [score(model, row, hidden=True, routes=routes) for row in batch]
        )
        differing = (taken.sort().values != batch.tokens.routes.sort().values).any(-1).float().mean()
        gap = (torch.cat([x.log_probs for x in scores]) - batch.tokens.log_probs)[batch.tokens.mask]
        found.append((gap.abs().mean().item(), differing.item()))
    print(f"gap and share of differing choices: with routes {found[0]}, without {found[1]}")
    return found


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_routes_from_bfloat16_narrow_the_gap_in_float32(family):
    model = mixture(family)
    batch = recorded(copy.deepcopy(model).bfloat16(), Trajectories.cat([forest(seed) for seed in range(3)]))
    (gap, differing), (own_gap, own_differing) = gaps(model, batch)
    assert differing == 0 < own_differing and gap < own_gap


@pytest.mark.slow
@torch.no_grad()
def test_routes_narrow_the_gap_of_a_pretrained_mixture():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("Here is a short story about the sea.", return_tensors="pt").input_ids
    torch.manual_seed(0)
    ids = model.bfloat16().generate(prompt, do_sample=True, top_k=0, min_new_tokens=48, max_new_tokens=48)
    batch = recorded(
        model, Trajectories.from_lists(ids.tolist(), [torch.arange(ids.shape[1]) >= prompt.shape[1]])
    )
    (gap, differing), (own_gap, own_differing) = gaps(model.float(), batch)
    assert differing == 0 < own_differing and gap < own_gap


@torch.no_grad()
def test_recording_and_replay_on_the_padded_path():
    model, other, batch = mixture("jamba"), mixture("jamba", seed=1), forest()[:3]

    def routes_of(sampler, row):
        parts = ModelParts(sampler)
        routing = Routing(parts, route_sites_of(parts))
        with routing.applied():
            sampler(row.tokens.ids[None], use_cache=False)
        return routing.chosen()

    expected = plain_scores(model, batch)[0]
    for sampler in (model, other):
        batch.tokens.routes = torch.cat([routes_of(sampler, row) for row in batch])
        assert torch.allclose(score(model, batch).log_probs, expected, atol=1e-4) == (sampler is model)


@torch.no_grad()
def test_entries_for_dense_layers_are_not_read_and_a_reference_chooses_for_itself():
    model, batch = mixture("deepseek_v3"), recorded(mixture("deepseek_v3", seed=1), forest()[:3])
    expected = score(model, batch).log_probs
    batch.tokens.routes = F.pad(batch.tokens.routes, (0, 0, 1, 0))
    scores = score(model, batch, reference=model)
    torch.testing.assert_close(scores.log_probs, expected)
    torch.testing.assert_close(scores.ref_log_probs, plain_scores(model, batch)[0], atol=1e-4, rtol=0)


def test_routes_that_do_not_fit_are_refused():
    model = mixture("mixtral")
    batch = recorded(model, forest()[:2])
    with pytest.raises(ValueError, match=r"LlamaForCausalLM has no routers.*routes=False"):
        score(tiny_model(), batch)
    assert score(tiny_model(), batch, routes=False).log_probs.any()
    with pytest.raises(ValueError, match="picks 3 in each of 2"):
        score(mixture("qwen3_moe"), batch)
    for route, problem in (([8, 0], "an expert that Mixtral"), ([0, 0], "an expert twice")):
        batch.tokens.routes[3, 1] = torch.tensor(route)
        with pytest.raises(ValueError, match=f"Row 0, token 3: its route names {problem}"):
            score(model, batch)
