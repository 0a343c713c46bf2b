"""``backward`` against one plain backward through the model's own forward on each row alone."""

import copy
import dataclasses
import functools
import math

import peft
import pytest
import torch

from llm_data import (
    Loss,
    Scores,
    Trajectories,
    backward,
    dpo_loss,
    mean_metrics,
    policy_loss,
    reward_model_loss,
    score,
    sft_loss,
    value_loss,
)
from tests.llm_data.scoring.models import (
    assert_same_gradient,
    flat_gradient,
    forest,
    gradient,
    plain_scores,
    tiny_model,
    weighted,
)
from tests.llm_data.scoring.test_families import ON_THE_TREE
from tests.llm_data.scoring.test_hybrids import hybrid


def rollouts(model, seed=0, rows_in_episode=1):
    """Pairs of episodes that branch at many depths, sampled by a model near this one."""
    batch = forest(seed)
    episode = torch.arange(len(batch)) // rows_in_episode
    batch = Trajectories.from_lists(
        **batch.to_lists() | {"reward": (episode % 2).tolist(), "group": (episode // 2).tolist()},
        episode=episode,
    )
    with torch.no_grad():
        noise = torch.randn(len(batch.tokens), generator=torch.Generator().manual_seed(seed))
        batch.tokens.log_probs = (plain_scores(model, batch)[0] + 0.15 * noise).clamp(
            max=0
        ) * batch.tokens.mask
    batch.rows.advantage = (episode + 0.5).cos()
    return batch


def plain(model, batch, loss, reference=None):
    """The gradient and the metrics, with no tree and no pieces."""
    log_probs, entropy = plain_scores(model, batch)
    ref_log_probs = None if reference is None else plain_scores(reference, batch)[0].detach()
    result = loss(Scores(log_probs, entropy=entropy, ref_log_probs=ref_log_probs), batch)
    if isinstance(result, torch.Tensor):
        return gradient(model, result), {"loss": result.item()}
    return gradient(model, result.loss), mean_metrics([result])


def ours(model, *args, **options):
    model.zero_grad()
    metrics = backward(model, *args, **options)
    return flat_gradient(model), metrics


def assert_agrees(model, batch, loss, budgets, reference=None):
    expected, metrics = plain(model, batch, loss, reference)
    for budget in budgets:
        got = ours(model, batch, loss, max_tokens=budget, entropy=True, reference=reference)
        assert_same_gradient(got[0], expected)
        assert got[1] == pytest.approx(metrics, abs=1e-4, rel=1e-4)


def own_mean(scores, batch):
    """It claims to be a share, and is not."""
    mask = batch.tokens.mask
    return Loss(-scores.log_probs[mask].mean(), {}, mask.sum())


WIDE = {"clip_low": 0.2, "clip_high": 0.2}
LOSSES = {
    "ppo": policy_loss,
    "grpo": functools.partial(policy_loss, preset="grpo", entropy_coef=0.1),
    "gspo": lambda scores, batch: policy_loss(scores, batch, "gspo", **WIDE),
    "sft": lambda scores, batch: sft_loss(scores, batch, reduction="episode_mean"),
    "dpo": dpo_loss,
    "by flat index": lambda scores, batch: weighted(scores.log_probs),
    "all rows coupled": lambda scores, batch: (scores.log_probs - scores.entropy).logsumexp(0),
    "a false share": own_mean,
    "a narrowed mask": lambda s, b: policy_loss(s, b.with_mask(b.per_token(b.lengths < 28)), "dapo"),
    "a gate": lambda s, b: policy_loss(s, b).loss + (5.5 - s.entropy).relu().mean(),
    "a weight from the batch": lambda s, b: policy_loss(s, b) * (1 / b.rows.reward.std().item()),
    "a copy of the scores": lambda s, b: policy_loss(dataclasses.replace(s, log_probs=s.log_probs * 1.01), b),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("rows_in_episode", [1, 2])
def test_any_loss_at_any_budget(name, rows_in_episode):
    model = tiny_model()
    batch = rollouts(model, rows_in_episode, rows_in_episode)
    assert_agrees(model, batch, LOSSES[name], [7, 40, 4096], reference=tiny_model(seed=1))


@pytest.mark.parametrize("reads", [False, True])
def test_the_loss_is_called_once_on_the_callers_batch_with_real_scores(reads):
    model, seen = tiny_model(), []
    batch = rollouts(model)

    def loss(scores, rows):
        rows.rows.advantage = rows.rows.reward - len(seen)
        result = policy_loss(scores, rows)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            seen.append((rows, scores.log_probs if reads else None))
        return [result, 0.0 * sft_loss(scores, rows)] if reads else result

    got, _ = ours(model, batch, loss, 15)
    ((rows, log_probs),) = seen
    assert rows is batch
    assert_same_gradient(got, plain(model, batch, policy_loss)[0])
    if reads:
        torch.testing.assert_close(log_probs, plain_scores(model, batch)[0], atol=1e-4, rtol=0)


def test_a_list_may_mix_losses_and_tensors():
    model = tiny_model()
    batch = rollouts(model)
    expected, metrics = plain(model, batch, lambda s, b: policy_loss(s, b).loss + s.entropy.mean())
    got = ours(model, batch, lambda s, b: [policy_loss(s, b), s.entropy.mean()], 30, entropy=True)
    assert_same_gradient(got[0], expected)
    assert got[1]["loss"] == pytest.approx(metrics["loss"], rel=1e-4) and "ratio" in got[1]


def test_a_compiled_loss():
    model = tiny_model()
    batch, loss = rollouts(model), torch.compile(sft_loss, fullgraph=True, backend="eager")
    assert_same_gradient(ours(model, batch, loss, 30)[0], plain(model, batch, sft_loss)[0])


def test_losses_that_want_two_temperatures_are_refused():
    batch = group()
    batch.rows.log_prob_temperature = 0.5
    with pytest.raises(ValueError, match="sft_loss is defined at temperature 1"):
        backward(tiny_model(), batch, lambda s, b: [policy_loss(s, b, "reinforce"), sft_loss(s, b)])


def test_an_empty_selection_gives_no_score():
    with pytest.warns(RuntimeWarning, match="nothing to train on"):
        assert math.isnan(backward(tiny_model(), group()[:0], sft_loss)["loss"])


def test_a_loss_may_hold_tensors_of_the_whole_batch():
    model = tiny_model()
    batch = rollouts(model)
    old = batch.tokens.log_probs * 1.02
    assert_agrees(model, batch, lambda scores, rows: policy_loss(scores, rows, old_log_probs=old), [1, 20])


@pytest.mark.parametrize("name", ["dynamic rope", "mistral", "gemma2", "phi3 longrope", "gpt2", "sinks"])
def test_attention_of_each_kind(name):
    model = tiny_model(ON_THE_TREE[name][0], **ON_THE_TREE[name][1])
    batch = rollouts(model)
    # A dynamic rotary module remembers its longest input, so the plain forward must meet the longest last.
    assert_agrees(model, batch[batch.lengths.argsort()], policy_loss, [11])


@pytest.mark.filterwarnings("error::llm_data.SlowScoringWarning")
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h"])
def test_recurrent_states_are_carried(family):
    model = hybrid(family)
    assert_agrees(model, rollouts(model)[:5], policy_loss, [2, 25])  # 2 is below the convolutions' width


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("make", [tiny_model, lambda: hybrid("qwen3_5_text")])
def test_with_checkpointing_and_lora(make, reentrant):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    model = peft.get_peft_model(make(), config).eval()
    batch, loss = rollouts(model)[:5], LOSSES["grpo"]
    expected, _ = plain(model, batch, loss, copy.deepcopy(model).unload())
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    got, _ = ours(model, batch, loss, max_tokens=12, entropy=True, reference=model.disable_adapter)
    assert_same_gradient(got, expected)


@pytest.mark.filterwarnings("ignore::llm_data.SlowScoringWarning")
def test_a_model_on_the_padded_path_runs_whole_rows():
    model = tiny_model("bloom")
    assert_agrees(model, rollouts(model), policy_loss, [20, 100])


def test_a_model_that_runs_a_layer_twice_carries_nothing():
    model = tiny_model()
    model.model.layers[1] = model.model.layers[0]
    assert_agrees(model, rollouts(model), policy_loss, [10])


def test_value_and_reward_heads_get_their_gradients_once():
    model, head = tiny_model(), torch.nn.Linear(32, 1)
    batch, both = rollouts(model), torch.nn.ModuleList([model, head])

    def loss(scores, rows):
        values = value_loss(head(scores.hidden)[:, 0], rows.tokens.log_probs, rows)
        return [policy_loss(scores, rows), values, reward_model_loss(head(scores.last_hidden)[:, 0], rows)]

    parts = loss(score(model, batch, hidden=True), batch)
    expected = gradient(both, sum(part.loss for part in parts))
    for budget in (9, 60):
        both.zero_grad()
        assert backward(model, batch, loss, budget, hidden=True) == pytest.approx(
            mean_metrics(parts), abs=1e-4
        )
        assert_same_gradient(flat_gradient(both), expected)


def test_the_router_loss_is_that_of_the_whole_batch():
    model = tiny_model("mixtral", num_local_experts=4)
    batch = rollouts(model)

    def loss(scores, rows):
        return policy_loss(scores, rows).loss + 10 * scores.router_loss

    expected = gradient(model, loss(score(model, batch, router_loss=True), batch))
    assert_same_gradient(ours(model, batch, loss, 15, router_loss=True)[0], expected)


class Passes(list):
    """The tokens of each forward pass, and whether it had a graph."""

    def __init__(self, model):
        score(model, forest())  # the probe's passes are not counted
        model.get_input_embeddings().register_forward_hook(
            lambda _, ids, __: self.append((ids[0].numel(), torch.is_grad_enabled()))
        )

    def tokens(self, with_graph):
        return sum(count for count, graph in self if graph == with_graph)


def group(prompt=60, replies=8, length=10):
    ids = [[3] * prompt + [4 + reply] * length + [2] for reply in range(replies)]
    batch = Trajectories.from_lists(
        ids, [[False] * prompt + [True] * (length + 1)] * replies, group=[0] * replies
    )
    batch.tokens.log_probs = -5.0 * batch.tokens.mask
    batch.rows.advantage = torch.linspace(1, 2, replies)
    return batch


def test_a_long_prompt_has_one_backward_and_no_pass_is_over_the_budget():
    passes = Passes(model := tiny_model())
    backward(model, group(), policy_loss, max_tokens=32)
    assert max(count for count, _ in passes) <= 32
    assert (passes.tokens(with_graph=True), passes.tokens(with_graph=False)) == (60 + 8 * 10, 60)


def test_a_long_row_runs_at_most_twice_under_a_loss_with_no_shares():
    passes = Passes(model := tiny_model())
    backward(model, group(replies=1), LOSSES["all rows coupled"], max_tokens=10, entropy=True)
    assert (passes.tokens(with_graph=True), passes.tokens(with_graph=False)) == (70, 60)


def reinforce(scores, batch):
    return -(batch.per_token(batch.rows.advantage) * scores.log_probs).sum() / batch.tokens.mask.sum()


def hinge(scores, batch):
    return reinforce(scores, batch) + (scores.log_probs - batch.tokens.log_probs).abs().sub(0.5).relu().mean()


def scaled_by_all(scores, batch):
    return reinforce(scores, batch) / scores.log_probs.detach().std()


@pytest.mark.parametrize(
    ("loss", "replies_run"),
    [
        (policy_loss, 3),
        (LOSSES["gspo"], 3),
        (lambda scores, batch: 0.5 * policy_loss(scores, batch, "grpo", kl_coef=0), 3),
        (reinforce, 8),
        (functools.partial(policy_loss, preset="a2c"), 8),
        (lambda scores, batch: policy_loss(scores, batch, "grpo"), 8),
        (hinge, 8),
        (scaled_by_all, 8),
        (sft_loss, 8),
    ],
)
def test_rows_that_the_loss_does_not_read_are_not_run_and_still_count(loss, replies_run):
    model, batch = tiny_model(), group()
    batch.rows.advantage = [1, 0, 0, -1, 0, 2, 0, 0]
    reference = tiny_model(seed=1)
    expected, metrics = plain(model, batch, loss, reference)
    passes = Passes(model)
    got, got_metrics = ours(model, batch, loss, entropy=True, reference=reference)
    assert passes == [(60 + 10 * replies_run, True)]
    assert_same_gradient(got, expected)
    assert got_metrics["loss"] == pytest.approx(metrics["loss"], rel=1e-4)
    assert_same_gradient(ours(model, batch, loss, 25, entropy=True, reference=reference)[0], expected)


def test_metrics_are_means_over_the_rows_that_ran():
    model, batch = tiny_model(), group()
    batch.rows.advantage = [1, 0, 0, -1, 0, 2, 0, 0]
    expected = plain(model, batch[[0, 3, 5]], policy_loss)[1]
    assert backward(model, batch, policy_loss, entropy=True) == pytest.approx(
        expected | {"loss": expected["loss"] * 3 / 8}, rel=1e-4
    )


def test_a_batch_with_no_signal_runs_nothing_and_has_a_gradient_of_zero():
    passes, batch = Passes(model := tiny_model()), group()
    batch.rows.advantage = 0
    metrics = backward(model, batch, policy_loss)
    assert metrics["loss"] == 0 and math.isnan(metrics["ratio"])
    assert not passes
    assert all(not parameter.grad.any() for parameter in model.parameters())


def test_sft_runs_only_the_chosen_side_of_a_pair_and_at_temperature_one():
    model, pair = tiny_model(), group(replies=2)
    pair = pair.with_columns({"rows.rejected": [False, True], "rows.log_prob_temperature": [0.2, 0.2]})
    expected, _ = plain(model, pair[:1].without_log_probs(), sft_loss)
    passes = Passes(model)
    assert_same_gradient(ours(model, pair, sft_loss)[0], expected)
    assert passes == [(70, True)]


def test_a_piece_that_runs_twice_drops_the_same_units():
    """The loss is then one smooth function of the weights, whose slope the gradient must give."""
    model, batch = tiny_model("gpt2").double().train(), group(prompt=12, replies=2, length=4)

    def run():
        torch.manual_seed(0)
        return ours(model, batch, sft_loss, 5, dropout=True)

    slope, before = run()
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    torch.nn.utils.vector_to_parameters(weights + 1e-6 * slope, model.parameters())
    assert (run()[1]["loss"] - before["loss"]) / 1e-6 == pytest.approx(slope.square().sum().item(), rel=1e-3)


def test_under_autocast_every_weight_gets_its_gradient():
    model = tiny_model()
    batch = rollouts(model)
    with torch.autocast("cpu", torch.bfloat16):
        got, _ = ours(model, batch, sft_loss, 16)
    assert_same_gradient(got, plain(model, batch, sft_loss)[0], tolerance=0.1)


def test_a_micro_batch_keeps_its_share():
    model = tiny_model()
    batch = rollouts(model)
    expected, _ = plain(model, batch, policy_loss)
    model.zero_grad()
    for micro in batch.micro_batches(60):
        backward(model, micro, policy_loss, 20)
    assert_same_gradient(flat_gradient(model), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"loss": "grpo"}, "loss must be a function"),
        ({"loss": lambda scores, batch: scores.log_probs}, r"list of those, not shape \[568\]"),
        ({"loss": dpo_loss}, "pair|reference"),
        ({"loss": lambda scores, batch: policy_loss(scores, batch).loss.detach()}, "no gradient"),
        ({"advantage": [1] * 7 + [None]}, "Row 7, token 60: .*advantage"),
    ],
)
def test_a_refusal_comes_before_any_gradient(change, message):
    model, batch, options = tiny_model(), group(), {"loss": policy_loss, "max_tokens": 20} | change
    batch.rows.advantage = options.pop("advantage", 1)
    with pytest.raises((TypeError, ValueError), match=message):
        backward(model, batch, **options)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_sft_refuses_scores_from_another_temperature_than_its_batchs():
    batch = group(replies=2)
    batch.rows.log_prob_temperature = 0.2
    with pytest.raises(ValueError, match="pass that to both score and the loss"):
        sft_loss(score(tiny_model(), batch), batch.without_log_probs())
