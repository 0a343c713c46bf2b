"""The Ray collector on a real cluster of two nodes. Workers are slow to start, so tests share them."""

import inspect
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from llm_envs import ChatEnv, Collector
from llm_envs.cluster import RayCollector
from tests.llm_data.record.open_columns import NEW_COLUMNS, new_columns  # noqa: F401
from tests.llm_envs.cluster.workers import Refusal, Rig, content
from tests.llm_envs.environments.playing import Recording, assert_recorded
from tests.llm_envs.scripted import ScriptedPolicy
from tests.ranks import fsdp, on_two_ranks
from tests.ray_cluster import add_node, local_cluster


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as cluster:
        yield cluster


@pytest.fixture
def rig(cluster, tmp_path, tokenizer):
    rig = Rig(tmp_path, tokenizer)
    yield rig
    assert rig.orphans() == []


@pytest.fixture(scope="module")
def shared(cluster, tmp_path_factory, tokenizer):
    rig = Rig(tmp_path_factory.mktemp("shared"), tokenizer)
    options = {"scheduling_strategy": "SPREAD", "max_restarts": 2, "max_task_retries": 2}
    with rig.collector(workers=2, actor_options=options) as collector:
        yield rig, collector
    assert rig.orphans() == []


def weights(value):
    return {"weight": torch.tensor(value, dtype=torch.bfloat16)}


def sampled_by(batch):
    """The versions and the weights behind a batch."""
    mask = batch.tokens.mask
    return set(zip(batch.tokens.version[mask].tolist(), batch.tokens.log_probs[mask].tolist(), strict=True))


def test_it_takes_every_keyword_of_the_local_collector_with_the_same_default():
    local, remote = (inspect.signature(kind).parameters for kind in (Collector, RayCollector))
    keywords = {name: one for name, one in local.items() if one.kind is one.KEYWORD_ONLY}
    assert len(keywords) > 5 and keywords == {name: remote[name] for name in keywords}


def test_two_nodes_give_the_batches_of_one_process(shared):
    rig, collector = shared
    expected = rig.expected(collector)
    batch = next(collector)
    assert content(batch) == next(expected)
    assert len(set(map(tuple, batch.to_lists()["ids"]))) == 16
    assert len(batch.rows.group_id.unique()) == 4
    assert len({node for _, node in rig.workers().values()}) == 2
    timings = collector.worker_timings()
    assert timings["time/worker_0/generate/tokens"] == timings["time/worker_1/generate/tokens"] > 0


def test_weights_are_put_once_and_reach_every_worker(shared, monkeypatch):
    import ray

    _, collector = shared
    puts, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda value: puts.append(value) or put(value))
    state = weights(-2)
    collector.update_weights(state)
    state["weight"].zero_()
    assert sampled_by(next(collector)) == sampled_by(next(collector)) == {(collector.version, -2)}
    assert len(puts) == 1


def test_a_folder_travels_by_its_contents(shared, tmp_path):
    _, collector = shared
    with pytest.raises(FileNotFoundError, match="holds no"):
        collector.update_weights(tmp_path)
    (tmp_path / "model.safetensors").write_text("-3")
    collector.update_weights(tmp_path)
    assert sampled_by(next(collector)) == {(collector.version, -3)}


def test_refused_weights_leave_the_old_ones(shared):
    _, collector = shared
    collector.update_weights(weights(-4))
    version = collector.version
    with pytest.raises(ValueError, match="do not fit"):
        collector.update_weights(weights(1))
    assert sampled_by(next(collector)) == {(version, -4)}


def test_an_error_whose_constructor_needs_keywords_arrives_as_it_was_and_costs_no_worker(shared):
    _, collector = shared
    with pytest.raises(Refusal, match="too heavy") as raised:
        collector.update_weights(weights(2))
    assert (raised.value.status, collector.workers_lost) == (413, 0)


def test_a_model_that_changes_is_sent_again_unasked(shared):
    _, collector = shared
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.tensor(-8.0))
    collector.update_weights(model)
    version = collector.version
    model.weight.data -= 1
    assert sampled_by(next(collector)) == sampled_by(next(collector)) == {(version + 1, -9)}


def test_resuming_can_set_the_version_back(shared):
    _, collector = shared
    state = collector.state_dict()
    first = next(collector)
    collector.update_weights(weights(-5))
    collector.load_state_dict(state, weights(-6))
    again = next(collector)
    assert content(again) == content(first)
    assert sampled_by(again) == {(state["version"], -6)}


def test_a_worker_that_exits_in_mid_request_is_replaced(shared):
    """The actor's options ask Ray to restart it too, which would give a worker with no policy."""
    rig, collector = shared
    collector.update_weights(weights(-7))
    expected = rig.expected(collector)
    rig.trap.touch()
    assert content(next(collector)) == next(expected)
    assert collector.workers_lost == 1
    rig.wait_for(collector, workers=2)
    batch = next(collector)
    assert content(batch) == next(expected)
    assert sampled_by(batch) == {(collector.version, -7)}
    assert all(collector.worker_timings()[f"time/worker_{n}/generate/calls"] for n in (0, 1))


@pytest.mark.usefixtures("cluster", "new_columns")
def test_a_workers_failures_and_its_newly_declared_columns_reach_the_driver(tokenizer):
    def make_policy(declared=NEW_COLUMNS):
        from llm_data.record.table import COLUMNS

        COLUMNS.update(declared)
        return Recording(tokenizer)

    env = ChatEnv([{"messages": "Hi", "n": n % 2} for n in range(6)], {"half": lambda _, info: 1 / info["n"]})
    options = {"group_size": 2, "groups_per_batch": 3, "epochs": 1, "weights": weights(-1)}
    with RayCollector(env, [make_policy], keep=lambda group: group.info[0]["n"], **options) as collector:
        (batch,) = collector
    assert_recorded(batch)
    assert (env.failures, collector.version) == ({"half": 6}, 0)


def test_a_worker_with_no_room_is_an_error(rig):
    with pytest.raises(TimeoutError, match=r"did not start in 0.5 s. It needs .*'num_gpus': 1"):
        rig.collector(workers=1, actor_options={"num_gpus": 1}, start_timeout=0.5)


def test_a_policy_is_not_a_list_of_functions(rig, tokenizer):
    with pytest.raises(TypeError, match="a function for each worker"):
        RayCollector(rig.env, ScriptedPolicy(tokenizer))


@pytest.mark.slow
def test_an_error_in_building_the_policy_is_raised_as_it_was(rig):
    with pytest.raises(ZeroDivisionError):
        RayCollector(rig.env, [lambda: 1 / 0])


@pytest.mark.slow
def test_a_new_worker_gets_the_latest_model_and_then_the_latest_adapter(rig, tokenizer):
    from tests.vllm.models import tiny, with_adapter

    log, adapted = rig.register.parent / "log", with_adapter(tiny(seed=0), seed=0)

    class Logging(ScriptedPolicy):
        takes_adapters = True

        async def update_weights(self, weights, version):
            names = [f.name for f in Path(weights).iterdir()] if isinstance(weights, str) else weights
            with log.open("a") as file:
                print(version, *sorted(names), file=file)

    with RayCollector(rig.env, [lambda: Logging(tokenizer)]) as collector:
        for update in (weights(-1), weights(-2), adapted, adapted):
            collector.update_weights(update)
        log.unlink()
        rig.trap.touch()
        next(collector)
    assert log.read_text().splitlines() == ["2 weight", "4 adapter_config.json adapter_model.safetensors"]


@pytest.mark.slow
def test_retries_are_bounded(rig):
    with rig.collector(workers=1, retries=0) as collector:
        rig.trap.touch()
        with pytest.raises(RuntimeError, match="lost while playing one group"):
            next(collector)
        assert len(next(collector)) == 16


@pytest.mark.slow
def test_twenty_kills_lose_and_double_nothing(rig):
    chance, group_ids = random.Random(0), []
    with rig.collector(workers=2, max_lag=1) as collector:
        expected = rig.expected(collector)
        for kill in range(1, 21):
            victim = chance.choice(rig.wait_for(collector, workers=2))
            killer = threading.Timer(chance.uniform(0, 0.2), os.kill, [victim, signal.SIGKILL])
            killer.start()
            while collector.workers_lost < kill:
                collector.update_weights(weights(-kill))
                batch = next(collector)
                assert content(batch) == next(expected)
                assert min(version for version, _ in sampled_by(batch)) >= collector.version - 1
                group_ids += batch.rows.group_id.unique().tolist()
            killer.join()
    assert len(set(group_ids)) == len(group_ids)
    assert len(rig.workers()) >= 21


@pytest.mark.slow
def test_the_worker_of_a_lost_node_moves_to_another(cluster, rig):
    node = add_node(cluster, "spare")
    with rig.collector(workers=1, actor_options={"resources": {"spare": 1}}) as collector:
        expected = rig.expected(collector)
        collector.update_weights(weights(-2))
        other = add_node(cluster, "spare")
        cluster.remove_node(node, allow_graceful=False)
        batch = next(collector)
        assert content(batch) == next(expected)
        assert sampled_by(batch) == {(1, -2)}
    cluster.remove_node(other)


DRIVER = """
import pathlib, sys, ray, transformers
from tests.conftest import MODEL
from tests.llm_envs.cluster.workers import Rig
ray.init(sys.argv[1], log_to_driver=False)
rig = Rig(pathlib.Path(sys.argv[2]), transformers.AutoTokenizer.from_pretrained(MODEL))
collector = rig.collector(workers=1, max_lag=2)
next(collector)
print("ready", flush=True)
input()
print(collector.worker_timings()["time/worker_0/generate/calls"], flush=True)
input()
"""


@pytest.mark.slow
def test_a_driver_that_reads_nothing_is_bounded_and_takes_its_workers_with_it(cluster, rig, tmp_path):
    command = [sys.executable, "-c", DRIVER, cluster.address, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:
        try:
            assert driver.stdout.readline() == "ready\n"
            time.sleep(3)
            print(file=driver.stdin, flush=True)
            assert int(driver.stdout.readline()) == 3 * 16
        finally:
            driver.kill()
    assert len(rig.workers()) == 1
    assert rig.orphans() == []


def without_workers(rank):
    model = fsdp(torch.nn.Linear(2, 2))
    with RayCollector(ChatEnv(["Hi."]), [], weights=model) as collector:
        collector.update_weights(model)
        return list(collector), collector.version


def test_a_rank_of_a_sharded_trainer_needs_neither_workers_nor_a_cluster():
    assert on_two_ranks(without_workers) == [([], 1)] * 2
