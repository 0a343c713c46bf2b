import asyncio
import concurrent.futures
import dataclasses
import itertools
import os
import signal
import threading
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_data import score
from llm_data.timing import StageTimer
from llm_envs import ChatEnv, Collector, Sampling, TransformersPolicy, evaluate, rewards_differ
from llm_envs.threads import compute, loop
from tests.llm_data.chat.dialogues import FORGETFUL, make_tokenizer
from tests.llm_envs.collectors.runs import numbered_env, prompts_of, replies_of
from tests.llm_envs.policies.tiny import tiny_model
from tests.llm_envs.scripted import ScriptedPolicy


@pytest.fixture
def policy(tokenizer):
    return ScriptedPolicy(tokenizer)


def versions_of(batch):
    return set(batch.tokens.version[batch.tokens.mask].tolist())


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_each_epoch_plays_every_prompt_once_in_an_order_and_with_samples_of_its_own(policy):
    batches = list(Collector(numbered_env(7), policy, group_size=2, groups_per_batch=3, epochs=2))
    assert [len(batch) for batch in batches] == [6, 6, 6, 6, 4]
    order = [prompt for batch in batches for prompt in prompts_of(batch)]
    assert sorted(order[:7]) == sorted(order[7:]) == list(range(7)) and order[:7] != order[7:]
    assert len({reply for batch in batches for reply in replies_of(batch)}) == 28
    assert len({group for batch in batches for group in batch.rows.group_id.tolist()}) == 14


def test_a_samples_stream_depends_on_the_seed_the_prompt_and_its_place_alone(policy):
    def streams(**options):
        batches = Collector(numbered_env(5), policy, group_size=4, epochs=1, **options)
        return {(b.info[i]["n"], i % 4): reply for b in batches for i, reply in enumerate(replies_of(b))}

    first = streams(seed=1, groups_per_batch=1)
    assert first == streams(seed=1, groups_per_batch=2, max_lag=2, shuffle=False)
    assert len({*first.values(), *streams(seed=2).values()}) == 40


def test_evaluate_plays_each_prompt_once_in_order(policy):
    assert prompts_of(evaluate(numbered_env(5), policy, groups_per_batch=2)) == [0, 1, 2, 3, 4]


def test_a_blocked_episode_stalls_no_other(policy):
    everyone = threading.Barrier(48)

    def user(messages, info):
        everyone.wait(timeout=20)

    env = numbered_env(6, user=user)
    next(Collector(env, policy, group_size=8, groups_per_batch=6))
    assert not env.failures


@pytest.mark.parametrize("max_lag", [0, 1, 3])
def test_a_trainer_that_reads_nothing_leaves_a_bounded_queue(policy, max_lag):
    with Collector(numbered_env(50), policy, group_size=1, groups_per_batch=2, max_lag=max_lag) as collector:
        next(collector)
        wait_for(lambda: len(policy.requests) >= 2 + 2 * max_lag)
        time.sleep(0.05)
        assert len(policy.requests) == 2 + 2 * max_lag


@settings(max_examples=20)
@given(max_lag=st.integers(0, 3), updates=st.lists(st.integers(0, 3), min_size=1, max_size=6))
def test_lag_is_bounded_and_no_prompt_is_lost_however_often_weights_change(tokenizer, max_lag, updates):
    policy, order = ScriptedPolicy(tokenizer, delay=1e-4), []
    options = {"group_size": 2, "groups_per_batch": 2, "epochs": 1, "shuffle": False}
    with Collector(numbered_env(11), policy, max_lag=max_lag, **options) as collector:
        for batch, count in zip(collector, itertools.cycle(updates)):
            assert 0 <= collector.version - min(versions_of(batch)) <= max_lag
            order += prompts_of(batch)
            for _ in range(count):
                collector.update_weights(None)
        assert order == list(range(11))
        assert max(updates) > 1 or collector.counts.replayed == 0


@pytest.mark.parametrize("max_lag", [0, 1])
def test_groups_with_equal_rewards_make_way_for_the_next_prompts(policy, max_lag):
    env = numbered_env(
        10, reward=lambda messages, info: hash(messages[-1]["content"]) % 9973 * (info["n"] % 3)
    )
    options = {"groups_per_batch": 4, "epochs": 1, "shuffle": False, "max_lag": max_lag}
    with Collector(env, policy, keep=rewards_differ, **options) as collector:
        assert [prompts_of(batch) for batch in collector] == [[1, 2, 4, 5], [7, 8]]
        assert (collector.counts.delivered, collector.counts.dropped) == (6, 4)


@pytest.mark.parametrize(("max_lag", "epochs"), [(0, None), (2, None), (0, 1000), (0, 2)])
def test_a_run_ends_in_good_order_once_every_prompt_is_solved(policy, max_lag, epochs):
    def reward(messages, info):
        return 1.0 if policy.version >= 2 else hash(messages[-1]["content"]) % 9973

    options = {"group_size": 2, "groups_per_batch": 2, "max_lag": max_lag, "epochs": epochs, "max_drops": 20}
    groups = []
    with (
        Collector(numbered_env(10, reward=reward), policy, keep=rewards_differ, **options) as collector,
        pytest.warns(UserWarning, match=r"keep dropped \d+ groups in a row.*\[1.0, 1.0\]"),
    ):
        for batch in collector:
            groups += batch.groups()
            collector.update_weights(None)
    assert 4 <= len(groups) <= 10 and all(map(rewards_differ, groups))
    assert collector.counts.dropped < 100


def test_a_finite_run_goes_on_past_a_stretch_of_easy_prompts(policy):
    env = numbered_env(
        12, reward=lambda messages, info: info["n"] > 9 and hash(messages[-1]["content"]) % 9973
    )
    options = {"groups_per_batch": 1, "epochs": 1, "shuffle": False, "max_drops": 3}
    assert list(map(prompts_of, Collector(env, policy, keep=rewards_differ, **options))) == [[10], [11]]


def test_a_reward_that_always_fails_ends_the_run_and_one_that_often_fails_does_not(policy):
    options = {"group_size": 2, "groups_per_batch": 1, "max_drops": 3, "epochs": 4, "shuffle": False}
    with Collector(numbered_env(3, reward=lambda messages, info: info["answr"]), policy, **options) as run:
        assert next(run).rows.reward.isnan().all()
        with pytest.raises(RuntimeError, match=r"Every episode failed.* 3 groups in a row.*answr"):
            list(run)
    for reward in (lambda messages, info: {0: 1.0}[info["n"]], lambda messages, info: None):
        with Collector(numbered_env(3, reward=reward), policy, **options) as run:
            assert len(list(run)) == 12


@pytest.mark.parametrize("keep", [lambda group: group[0], lambda group: None, lambda group: [False, False]])
def test_keep_must_give_one_verdict(policy, keep):
    with pytest.raises(TypeError, match="keep must return True or False"):
        next(Collector(numbered_env(3), policy, group_size=2, keep=keep))


def test_an_error_reaches_the_trainer_and_the_batch_can_be_tried_again(tokenizer):
    calls = itertools.count()

    def script(request):
        if next(calls) == 1:
            raise ConnectionError("the engine is down")
        return [1000]

    collector = Collector(
        numbered_env(3), ScriptedPolicy(tokenizer, script), group_size=1, shuffle=False, epochs=1
    )
    with pytest.raises(ConnectionError, match="position 1"):
        next(collector)
    assert [prompts_of(batch) for batch in collector] == [[0, 1, 2]]


@pytest.fixture
def ctrl_c():
    """Let SIGINT raise, as in a terminal. A shell starts its background jobs with it ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_ctrl_c_cancels_the_episodes_and_loses_no_prompt(policy, ctrl_c):
    started, cancelled = [], []

    async def user(messages, info):
        started.append(info["n"])
        if len(started) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        try:
            await asyncio.sleep(60 if len(started) <= 3 else 0)
        except asyncio.CancelledError:
            cancelled.append(info["n"])
            raise

    collector = Collector(numbered_env(3, user=user), policy, group_size=1, shuffle=False, epochs=1)
    with pytest.raises(KeyboardInterrupt):
        next(collector)
    assert sorted(cancelled) == [0, 1, 2]
    assert [prompts_of(batch) for batch in collector] == [[0, 1, 2]]


def test_ctrl_c_inside_a_forward_pass_changes_no_sample(tokenizer, ctrl_c):
    model, calls = tiny_model(vocab_size=len(tokenizer)), itertools.count()

    def collector():
        policy = TransformersPolicy(model, tokenizer, Sampling(max_new_tokens=4))
        return Collector(numbered_env(3), policy, group_size=2, groups_per_batch=2)

    def interrupt(*_):
        if next(calls) == 2:
            signal.raise_signal(signal.SIGINT)

    expected, interrupted = next(collector()), collector()
    model.model.layers[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        next(interrupted)
    assert replies_of(next(interrupted)) == replies_of(expected)


def test_ctrl_c_just_before_a_step_starts_does_not_lose_that_step(monkeypatch):
    own, awaited = compute._run, concurrent.futures.Future()

    def interrupted(*work):
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        own(*work)

    async def step():
        while not compute._threads.lent:
            await asyncio.sleep(0.001)
        return await compute.compute(lambda: 7)

    monkeypatch.setattr(compute, "_run", interrupted)
    stepping = asyncio.run_coroutine_threadsafe(step(), loop._loop(os.getpid()))
    with pytest.raises(KeyboardInterrupt):
        compute.compute_until(awaited)
    assert stepping.result(timeout=60) == 7


def test_it_works_where_an_event_loop_already_runs(policy):
    async def cell():
        with Collector(numbered_env(2), policy, group_size=3, groups_per_batch=2) as collector:
            return next(collector)

    assert len(asyncio.run(cell())) == 6


def test_a_closed_collector_says_so(policy):
    with Collector(numbered_env(2), policy) as collector:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        next(collector)


@pytest.mark.parametrize(
    "setting",
    [
        {"group_size": 0},
        {"max_lag": -1},
        {"epochs": 1.5},
        {"seed": None},
        {"groups_in_flight": 5},
        {"groups_in_flight": 3, "max_lag": 2},
        {"keep": True},
        {"keep": asyncio.sleep},
    ],
)
def test_a_bad_setting_is_named(policy, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Collector(numbered_env(2), policy, **setting)


def test_batches_arrive_on_the_trainers_device(policy):
    batch = next(Collector(numbered_env(2), policy, device="meta"))
    assert {column.device.type for name, column in batch.columns().items() if "info" not in name} == {"meta"}


@pytest.mark.parametrize("max_lag", [0, 1])
def test_every_token_has_the_log_prob_of_the_weights_that_its_version_names(tokenizer, max_lag):
    model = tiny_model(vocab_size=len(tokenizer))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    env = ChatEnv(["a", "b", "c"], user=lambda messages, info: "Go on." if len(messages) < 4 else None)
    policy = TransformersPolicy(model, tokenizer, Sampling(max_new_tokens=3, temperature=0.7))
    history = [tiny_model(vocab_size=len(tokenizer)) for _ in range(4)]
    with Collector(env, policy, group_size=2, groups_per_batch=2, max_lag=max_lag) as collector:
        for step, batch in zip(range(4), collector, strict=False):
            history[step].load_state_dict(model.state_dict())
            assert versions_of(batch) <= {step, step - max_lag}
            for version in versions_of(batch):
                own = batch.tokens.version == version
                expected = score(history[version], batch).log_probs[own]
                torch.testing.assert_close(batch.tokens.log_probs[own], expected, atol=1e-4, rtol=0)
            score(model, batch).log_probs.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            collector.update_weights(model)


def test_prompts_or_a_model_in_the_wrong_place_are_named(policy):
    with pytest.raises(TypeError, match=r"ChatEnv\(prompts\), not list"):
        Collector(["a"], policy)
    with pytest.raises(TypeError, match="not LlamaForCausalLM"):
        Collector(numbered_env(2), tiny_model())


def test_evaluate_counts_each_episode_once_in_the_manuals_mean():
    env = numbered_env(
        2,
        reward=lambda messages, info: info["n"] == 0,
        user=lambda messages, info: "Go on." if info["n"] == 0 and len(messages) < 4 else None,
    )
    batch = evaluate(env, ScriptedPolicy(make_tokenizer(FORGETFUL), lambda _: "<think>Hm</think>Hi"))
    assert (len(batch), batch.episode_rewards.nanmean()) == (3, 0.5)


def test_evaluate_takes_sampling_settings_of_its_own(tokenizer):
    model, env, greedy = (
        tiny_model(vocab_size=len(tokenizer)),
        numbered_env(2),
        Sampling(temperature=0, max_new_tokens=4),
    )
    policy = TransformersPolicy(model, tokenizer, Sampling(max_new_tokens=2))
    batch = evaluate(env, policy, sampling=greedy, group_size=2)
    expected = evaluate(env, TransformersPolicy(model, tokenizer, greedy), group_size=2)
    assert replies_of(batch) == replies_of(expected) and batch.rows.temperature.tolist() == [0] * 4
    assert evaluate(env, policy).rows.temperature.tolist() == [1, 1]


def test_a_policy_that_ignores_a_requests_sampling_settings_is_refused(tokenizer):
    class Deaf(ScriptedPolicy):
        async def generate(self, request):
            return await super().generate(dataclasses.replace(request, sampling=None))

    with pytest.raises(ValueError, match=r"Deaf ignores request\.sampling"):
        evaluate(numbered_env(1), Deaf(tokenizer), sampling=Sampling(temperature=0))


def test_a_new_collector_for_each_update_plays_new_prompts_and_samples(policy):
    def rounds(policy):
        for _ in range(3):
            with Collector(numbered_env(1000), policy, group_size=1, seed=0) as collector:
                yield next(collector)
                collector.update_weights(None)

    batches = list(rounds(policy))
    assert len({prompt for batch in batches for prompt in prompts_of(batch)}) == 12
    assert list(map(replies_of, rounds(ScriptedPolicy(policy.tokenizer)))) == list(map(replies_of, batches))


def test_the_timer_sees_the_collectors_stages_and_who_waits(policy):
    env = numbered_env(4, reward=lambda messages, info: 0.0)
    with StageTimer() as timer, Collector(env, policy, group_size=2, max_lag=1) as collector:
        next(collector)
        wait_for(lambda: "collector waits for trainer" in timer.totals())
        collector.update_weights(None)
    totals = timer.totals()
    assert {"generate", "env", "reward", "weight sync", "trainer waits for collector"} <= set(totals)
    assert totals["generate"].tokens == 6 * len(policy.requests)
