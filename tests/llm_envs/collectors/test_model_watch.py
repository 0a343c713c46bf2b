"""A collector takes a changed model by itself, and a version always names one set of weights."""

import concurrent.futures
import copy
import dataclasses
import gc
import weakref

import pytest
import torch

from llm_data import score
from llm_envs import Collector, Sampling, TransformersPolicy, evaluate
from tests.llm_envs.collectors.runs import numbered_env
from tests.llm_envs.policies.tiny import tiny_model
from tests.llm_envs.scripted import ScriptedPolicy

RUN = {"group_size": 1, "groups_per_batch": 1}


class Engine(ScriptedPolicy):
    """Like vLLM, it samples from its own copy of the weights. It gives that one weight as every log-prob."""

    weight = -100.0

    async def generate(self, request):
        reply = await super().generate(request)
        return dataclasses.replace(reply, log_probs=[self.weight] * len(reply.ids))

    async def update_weights(self, weights, version):
        state = weights if isinstance(weights, dict) else weights.state_dict()
        self.weight, self.version = state["weight"].item(), version


@pytest.fixture
def model():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, -1)
    return model


@pytest.fixture
def engine(tokenizer):
    return Engine(tokenizer)


def train(model):
    model.weight.data -= 1


def sampled_by(batch):
    return batch.tokens.version[-1].item(), batch.tokens.log_probs[-1].item()


@pytest.mark.parametrize("max_lag", [0, 1])
def test_a_loop_that_never_updates_still_samples_from_the_trained_model(tokenizer, max_lag):
    model = tiny_model(vocab_size=len(tokenizer), hidden_size=16)
    history = [tiny_model(vocab_size=len(tokenizer), hidden_size=16) for _ in range(3)]
    policy = TransformersPolicy(model, tokenizer, Sampling(max_new_tokens=1))
    with Collector(numbered_env(3), policy, max_lag=max_lag, **RUN) as collector:
        for step, batch in zip(range(3), collector, strict=False):
            history[step].load_state_dict(model.state_dict())
            version = sampled_by(batch)[0]
            assert step - max_lag <= version <= step == collector.version
            expected = score(history[version], batch).log_probs
            torch.testing.assert_close(batch.tokens.log_probs, expected, atol=1e-4, rtol=0)
            model.model.norm.weight.data.mul_(3)


def test_a_model_that_was_given_once_is_followed(engine, model):
    with Collector(numbered_env(3), engine, **RUN) as collector:
        collector.update_weights(model)
        assert sampled_by(next(collector)) == sampled_by(next(collector)) == (1, -1)
        train(model)
        assert sampled_by(next(collector)) == (2, -2)
        train(model)
        assert sampled_by(evaluate(numbered_env(1), engine)) == (3, -3)
        collector.update_weights(model)  # It comes late, and is not counted again.
        assert collector.version == 3
        collector.update_weights(model)
        assert collector.version == 4


def test_the_first_batch_comes_from_the_weights_that_the_collector_was_made_with(engine, model):
    for version in range(3):
        with Collector(numbered_env(3), engine, weights=model, **RUN) as collector:
            assert sampled_by(next(collector)) == (version, -1 - version)
        train(model)
    with Collector(numbered_env(3), engine, **RUN) as collector:
        assert sampled_by(next(collector)) == (3, -4)


def test_a_state_dict_stays_as_it_was_given(engine, model):
    with Collector(numbered_env(3), engine, weights=model, **RUN) as collector:
        collector.update_weights(model.state_dict())
        train(model)
        assert sampled_by(next(collector)) == (1, -1)


def test_weights_that_are_saved_before_an_update_resume_as_the_new_version(tokenizer, engine, model):
    first, second = (Collector(numbered_env(3), policy, **RUN) for policy in (engine, Engine(tokenizer)))
    first.update_weights(model)
    train(model)
    second.load_state_dict(first.state_dict(), model)
    assert sampled_by(next(second)) == (2, -2)
    train(model)
    assert sampled_by(next(second)) == (3, -3)


def test_collectors_that_share_a_policy_share_its_versions(engine, model):
    first, second = (Collector(numbered_env(3), engine, **RUN) for _ in range(2))
    for version, collector in enumerate([first, second, second, first], start=1):
        train(model)
        collector.update_weights(model)
        assert sampled_by(next(first)) == sampled_by(next(second)) == (version, -1 - version)
    train(model)
    first.update_weights(model)
    second.update_weights(model)
    assert first.version == second.version == 5


def test_another_thread_never_reads_a_model_in_training(engine, model):
    with Collector(numbered_env(3), engine, weights=model, **RUN) as collector:
        train(model)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert sampled_by(pool.submit(next, collector).result()) == (0, -1)


def test_the_model_is_not_kept_alive(engine):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, -1)
    with Collector(numbered_env(3), engine, weights=model, **RUN) as collector:
        next(collector)
        reference = weakref.ref(model)
        del model
        gc.collect(0)
        assert reference() is None and sampled_by(next(collector)) == (0, -1)


def test_evaluating_leaves_a_frozen_policy_and_a_shared_ones_version_alone(tokenizer):
    model, env = tiny_model(vocab_size=len(tokenizer), hidden_size=16), numbered_env(1)
    frozen, shared = (TransformersPolicy(model, tokenizer, Sampling(max_new_tokens=1)) for _ in range(2))
    before = sampled_by(evaluate(env, frozen))
    frozen.snapshot()
    with Collector(env, shared) as collector:
        model.model.norm.weight.data.mul_(3)
        assert sampled_by(evaluate(env, frozen)) == before != sampled_by(evaluate(env, shared))
        assert collector.version == 0


def test_evaluate_samples_from_the_weights_that_it_is_given(engine, model):
    train(model)
    assert sampled_by(evaluate(numbered_env(1), engine, weights=model)) == (0, -2)


@pytest.mark.parametrize("max_lag", [0, 1])
def test_evaluating_other_weights_never_changes_what_a_collector_samples_from(tokenizer, max_lag):
    model, env = tiny_model(vocab_size=len(tokenizer), hidden_size=16), numbered_env(1)
    other = copy.deepcopy(model)
    other.model.norm.weight.data.mul_(3)
    policy = TransformersPolicy(model, tokenizer, Sampling(max_new_tokens=1))
    own = sampled_by(evaluate(env, policy))
    with Collector(env, policy, max_lag=max_lag, **RUN) as collector:
        for weights in (other, other.state_dict()):
            with pytest.raises(ValueError, match="A collector is using this policy"):
                evaluate(env, policy, weights=weights)
        assert sampled_by(evaluate(env, policy, weights=model)) == own
        batch = next(collector)
        torch.testing.assert_close(score(model, batch).log_probs.detach(), batch.tokens.log_probs)
    version, log_prob = sampled_by(evaluate(env, policy, weights=other))
    assert version == own[0] + 1 and log_prob != own[1]
