"""The handle, the coordinator and the shards, with plain calls in place of Ray's, beside a single buffer."""

import math
import pickle
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from llm_data.files import read_trajectories, write_trajectories
from llm_replay import (
    DamagedStore,
    EpochSampler,
    GroupSampler,
    LazyMemmapStorage,
    ListStorage,
    NotEnoughRows,
    PrioritizedSampler,
    RateLimiter,
    ReplayBuffer,
    SliceSampler,
    UniformSampler,
    view,
)
from llm_replay.cli.main import main
from llm_replay.cluster import RayBuffer, shard_set, sharded
from llm_replay.cluster.shard import Shard
from tests.llm_data.record.open_columns import new_columns, open_batch  # noqa: F401
from tests.llm_replay.rows import flip, numbered, numbers_of, steps
from tests.llm_replay.samplers.test_custom import BestGroups, Own
from tests.llm_replay.samplers.test_samplers import assert_follows


class PlainShards:
    """Stands in for the shards' actors. One dies just after each call that ``dies_after`` names."""

    dies_after = ()

    def __init__(self, makers, options):
        self.shards = [Shard() for _ in makers]
        self.settings = [shard.start(make) for shard, make in zip(self.shards, makers, strict=True)]

    def call(self, method, arguments):
        return {number: self._call(number, method, each) for number, each in arguments.items()}

    def _call(self, number, method, arguments):
        try:
            if method in self.dies_after:
                getattr(self.shards[number], method)(*arguments)
                self.shards[number]._buffer.storage.close()
                self.shards[number] = Shard()
                self.shards[number].restart(self.settings[number])
            return getattr(self.shards[number], method)(*arguments)
        except Exception as error:
            return error

    def close(self, has_failed):
        for shard in self.shards:
            shard.close(has_failed)


class PlainBuffer(RayBuffer):
    def __init__(self, makers):
        self._shards, self._actor, self.coordinator = len(makers), None, sharded.ShardedBuffer()
        self.coordinator.start(makers, None)

    def _ask(self, method, *args, **options):
        return getattr(self.coordinator, method)(*args, **options)


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr(shard_set, "ShardActors", PlainShards)
    errors = SimpleNamespace(ActorDiedError=ConnectionError, ActorUnavailableError=ConnectionError)
    ray = SimpleNamespace(
        put=lambda rows: pickle.loads(pickle.dumps(rows)), get=None, kill=id, exceptions=errors
    )
    monkeypatch.setattr("llm_replay.cluster.buffer.require", lambda *_: ray)


def in_shards(sampler, *batches, sizes=(99, 99, 99), **options):
    buffer = PlainBuffer(
        [lambda n=n: ReplayBuffer(ListStorage(n), sampler, seed=0, **options) for n in sizes]
    )
    for batch in batches:
        buffer.extend(batch)
    return buffer


def on_disk(folder, sampler):
    def make(number):
        return ReplayBuffer(LazyMemmapStorage(99, path=folder / f"shard-{number}"), sampler, seed=0)

    return PlainBuffer([partial(make, number) for number in range(2)])


def held(buffer):
    return [len(shard._buffer) for shard in buffer.coordinator._shards.shards]


def drain(buffer, **options):
    numbers = []
    with pytest.raises(NotEnoughRows):
        while True:
            numbers += numbers_of(buffer.sample(1, **options))
    return numbers


def assert_alike(ours, theirs):
    """Pearson's test that two samples of one size have one distribution, at p = 0.001."""
    a, b = Counter(ours), Counter(theirs)
    statistic = sum((a[key] - b[key]) ** 2 / (a[key] + b[key]) for key in a | b)
    assert torch.special.gammaincc(torch.tensor((len(a | b) - 1) / 2), torch.tensor(statistic / 2)) > 0.001


@pytest.mark.usefixtures("new_columns")
def test_groups_are_spread_whole_and_read_in_the_order_of_writing(tmp_path):
    batches = [numbered(range(24)), numbered(range(24, 28)), open_batch(), numbered(range(28, 36))]
    buffer, single = in_shards(GroupSampler(), *batches), ReplayBuffer(ListStorage(99))
    for batch in batches:
        single.extend(batch)
    assert min(held(buffer)) >= 10 and len(buffer) == len(single)
    for index in (slice(None), -1, [30, 2, 17], slice(0)):
        assert buffer[index] == single[index]
    torch.testing.assert_close(buffer.summary(), single.summary(), equal_nan=True)
    write_trajectories(buffer, tmp_path / "rows.parquet")
    assert read_trajectories(tmp_path / "rows.parquet") == single[:]
    assert view(buffer).html == view(single).html


def test_keys_follow_rows_that_came_in_any_order():
    buffer, numbers = in_shards(UniformSampler()), [0, 4, 8, 1, 5, 9, 2]
    named = dict(zip(buffer.extend(numbered(numbers)).tolist(), numbers, strict=True))
    batch, keys, weights = buffer.draw(50)
    assert [named[key] for key in keys.tolist()] == numbers_of(batch) and weights.tolist() == [1] * 50


def test_uniform_draws_are_independent_over_shards_of_unlike_sizes():
    buffer = in_shards(
        UniformSampler(), steps(range(3)), *(steps([n]) for n in range(3, 9)), sizes=(2, 9, 99)
    )
    numbers, drawn = buffer[:]["number"].tolist(), buffer.sample(20_000)["number"].tolist()
    assert len(set(held(buffer))) > 1
    assert_follows(
        list(zip(drawn[::2], drawn[1::2], strict=True)), {(a, b): 1 for a in numbers for b in numbers}
    )


@pytest.mark.parametrize("unit", [1.0, 1e-200])
def test_priorities_and_importance_weights_are_those_of_one_buffer(unit):
    buffer = in_shards(PrioritizedSampler(alpha=2, beta=0.5))
    buffer.update_priorities(buffer.extend(steps(range(6))), np.array([1, 2, 0, 1, 5, 3]) * unit)
    buffer.extend(steps([6, 7, 8]))
    priorities = {0: 1, 1: 2, 3: 1, 4: 5, 5: 3, 6: 5, 7: 5, 8: 5}
    batch, _, weights = buffer.draw(20_000)
    assert_follows(batch["number"].tolist(), {number: p**2 for number, p in priorities.items()})
    np.testing.assert_allclose(weights, [1 / priorities[n] for n in batch["number"].tolist()], rtol=1e-5)


@pytest.mark.parametrize(
    ("sampler", "request_"),
    [(GroupSampler(), {"n": 3}), (GroupSampler(), {"rows": 4}), (UniformSampler(), {"tokens": 60})],
)
def test_whole_batches_have_the_distribution_of_one_buffers(sampler, request_):
    writes = [numbered([0, 4, 5, 8]), numbered([12, 13, 14])]
    buffer, single = (
        in_shards(sampler, *writes, sizes=(9, 99)),
        ReplayBuffer(ListStorage(99), sampler, seed=0),
    )
    for write in writes:
        single.extend(write)
    assert_alike(
        *([tuple(numbers_of(each.sample(**request_))[:3]) for _ in range(200)] for each in (buffer, single))
    )


def test_draws_within_a_batch_use_rows_up_as_in_one_buffer():
    """Neither pick is committed, so each is a fresh sample of the same moment."""
    from llm_replay.samplers.draws import DrawRequest

    sampler, request = PrioritizedSampler(alpha=1, max_uses=2), DrawRequest(4, version=0)
    buffer, rng = in_shards(sampler, sizes=(9, 9)), np.random.default_rng(0)
    keys = buffer.extend(steps(range(3))).tolist()
    buffer.update_priorities(keys, [1, 6, 2])
    merges = [buffer.coordinator._merge(request, rng) for _ in range(1500)]
    ours = [
        tuple(keys.index(key) for key in (merged.draws * 2 + merged.shards).tolist()) for merged in merges
    ]

    def plainly():
        drawn = []
        for _ in range(4):
            odds = np.array([weight * (drawn.count(row) < 2) for row, weight in enumerate([1, 6, 2])])
            drawn.append(int(rng.choice(3, p=odds / odds.sum())))
        return tuple(drawn)

    assert_alike(ours, [plainly() for _ in merges])


@pytest.mark.parametrize(
    "sampler",
    [
        UniformSampler,
        EpochSampler,
        GroupSampler,
        PrioritizedSampler,
        partial(SliceSampler, 1),
        partial(Own, kind=BestGroups),
    ],
)
def test_lag_and_uses_hold_across_shards(sampler):
    writes = [numbered([4 * n, 4 * n + 1], version=version) for n, version in enumerate([0, 2, 1, 0])]
    buffer = in_shards(sampler(max_lag=1, max_uses=2), *writes)
    with pytest.raises(ValueError, match="does not fit"):
        buffer.sample(tokens=1)
    assert (buffer.version, Counter(drain(buffer))) == (2, dict.fromkeys([4, 5, 8, 9], 2))
    assert Counter(drain(buffer, version=0)) == dict.fromkeys([0, 1, 12, 13], 2)


def test_an_epoch_covers_every_shard_before_the_next_begins():
    buffer = in_shards(EpochSampler(), steps(range(7)))
    for _ in range(3):
        assert sorted(n for _ in range(3) for n in buffer.sample(3)["number"].tolist()) == list(range(7))


def test_a_group_in_several_writes_reaches_one_shard():
    batch = numbered(range(8))
    batch.rows.group_size = 4
    buffer = in_shards(GroupSampler(max_uses=1), *batch.split(3))
    assert sorted(numbers_of(buffer.sample(1)) for _ in range(2)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_repeated_write_is_stored_once_and_a_refused_one_nowhere():
    buffer, batch = in_shards(GroupSampler(), sizes=(99, 4)), numbered(range(8))
    batch.rows.extra["x"] = torch.zeros(8)
    assert buffer.extend(batch[:4]).tolist() == buffer.extend(batch[:4]).tolist()
    other_type, infinite = numbered(range(8, 16)), numbered(range(8, 16))
    other_type.rows.extra["x"], infinite.rows.reward[-1] = torch.zeros(8, 2), math.inf
    for bad in (other_type, infinite, numbered(range(10, 17), group=5), steps(range(2))):
        with pytest.raises(ValueError, match=r"x|finite|kept whole|holds Traj"):
            buffer.extend(bad)
    assert buffer[:] == batch[:4]


def test_late_fields_span_shards():
    buffer = in_shards(
        GroupSampler(require=["reward", "copy"], max_uses=1), numbered(range(20), reward=math.nan)
    )
    batch, keys = buffer.lacking("reward", 3, lease=99)
    assert numbers_of(batch) == list(range(12))
    assert numbers_of(buffer.lacking("reward").batch) == list(range(12, 20))
    with pytest.raises(ValueError, match="never gave out"):
        buffer.update([*keys, 999], reward=1)
    assert buffer[:].rows.reward.isnan().all()
    buffer.update(keys, reward=range(12), tokens={"copy": batch.tokens.ids})
    drawn = buffer.sample(rows=99)
    assert sorted(numbers_of(drawn)) == list(range(12)) and numbers_of(drawn) == drawn.rows.reward.tolist()
    assert torch.equal(drawn.tokens.extra["copy"], drawn.tokens.ids) and len(buffer[:]) == 20
    assert len(buffer.lacking("reward", timeout=0.01).batch) == 8


def test_the_limiter_counts_over_all_shards_and_each_group_passes_once():
    buffer = in_shards(GroupSampler(max_uses=1), limiter=RateLimiter(max_ahead=8))
    with pytest.raises(TimeoutError):
        buffer.sample(1, timeout=0.01)
    buffer.extend(numbered(range(8)))
    with pytest.raises(TimeoutError, match="consumer"):
        buffer.extend(numbered([8]), timeout=0)
    with ThreadPoolExecutor(6) as pool:
        draws = [pool.submit(lambda: [buffer.sample(2, timeout=60) for _ in range(5)]) for _ in range(2)]
        list(pool.map(lambda n: buffer.extend(numbered(range(n, n + 4)), timeout=60), range(8, 80, 4)))
        assert sorted(n for draw in draws for batch in draw.result() for n in numbers_of(batch)) == list(
            range(80)
        )
        waiting = pool.submit(buffer.sample, 1)
        buffer.close()
        with pytest.raises(ValueError, match="closed"):
            waiting.result(60)


def test_a_checkpoint_is_one_moment_and_loads_whole_or_not_at_all(tmp_path, capsys):
    buffer, saved = on_disk(tmp_path, GroupSampler(max_uses=1)), tmp_path / "saved"
    for start in (0, 16):
        buffer.extend(numbered(range(start, start + 16)))
        buffer.sample(rows=6)
        buffer.save(saved)
    expected = drain(buffer)
    buffer.extend(numbered(range(32, 40)))
    fresh = in_shards(GroupSampler(max_uses=1), sizes=(99, 99))
    fresh.load(saved)
    assert fresh[:] == numbered(range(32)) and drain(fresh) == expected
    assert main(["verify", str(saved), str(tmp_path)]) == 0
    assert [line.split(": ")[1][:8] for line in capsys.readouterr().out.splitlines()] == ["16 of 16"] * 2 + [
        "20 of 20"
    ] * 2
    with pytest.raises(ValueError, match="from 2 shards"):
        in_shards(GroupSampler(max_uses=1)).load(saved)
    (file,) = saved.glob("*/shard-1/*.state")
    flip(file, 9)
    with pytest.raises(DamagedStore):
        buffer.load(saved)
    assert held(buffer) == [20, 20]


@pytest.mark.parametrize("call", ["write", "update", "offer", "take", "hand_out"])
def test_a_call_that_is_made_again_after_a_restart_counts_once(call, tmp_path, monkeypatch):
    monkeypatch.setattr(PlainShards, "dies_after", (call,))
    with on_disk(tmp_path, GroupSampler(max_uses=1, require=["reward"])) as buffer:
        drawn = []
        for start in (0, 8):
            keys = buffer.extend(numbered(range(start, start + 8), reward=math.nan))
            assert buffer.lacking("reward").keys.tolist() == keys.tolist()
            buffer.update(keys, reward=range(start, start + 8))
            drawn += numbers_of(buffer.sample(1))
        assert buffer[:] == numbered(range(16)) and sorted(drawn + drain(buffer)) == list(range(16))


def test_the_shards_of_a_run_that_died_are_set_aside_and_those_of_any_other_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(PlainShards, "dies_after", ["write"])
    with pytest.raises(MemoryError), on_disk(tmp_path, GroupSampler()) as buffer:
        buffer.extend(numbered(range(8)))
        raise MemoryError
    with pytest.warns(RuntimeWarning, match="abandoned-1"), on_disk(tmp_path, GroupSampler()) as buffer:
        buffer.extend(numbered(range(8, 16)))
        assert numbers_of(buffer[:]) == list(range(8, 16))
    with pytest.raises(FileExistsError):
        on_disk(tmp_path, GroupSampler())


def test_a_write_is_stored_by_a_shard_that_came_back_without_its_last_rows(tmp_path):
    with on_disk(tmp_path, GroupSampler()) as buffer:
        buffer.extend(numbered(range(8)))
        shutil.copytree(tmp_path / "shard-0", tmp_path / "synced")
        for first in (8, 16):
            buffer.extend(numbered(range(first, first + 8)))
        actors = buffer.coordinator._shards
        actors.shards[0].close(True)
        actors.shards[0].restart(actors.settings[0]._replace(store=tmp_path / "synced"))
        buffer.update(buffer.extend(numbered(range(24, 32), reward=math.nan)), reward=range(24, 32))
        assert buffer[-8:] == numbered(range(24, 32))


def test_a_write_is_stored_after_a_load_that_failed_on_one_shard(tmp_path, monkeypatch):
    buffer = in_shards(GroupSampler(), numbered(range(24)), sizes=(99, 99))
    buffer.save(tmp_path)
    buffer = in_shards(GroupSampler(), sizes=(99, 99))
    monkeypatch.setattr(buffer.coordinator._shards.shards[1], "load", lambda _: tmp_path.read_bytes())
    with pytest.raises(OSError):
        buffer.load(tmp_path)
    buffer.extend(numbered(range(24, 32)))
    assert numbers_of(buffer[-8:]) == list(range(24, 32))


def test_a_request_that_the_shards_could_never_hold_is_refused_and_not_awaited():
    buffer = in_shards(GroupSampler(), numbered(range(8)), sizes=(8, 8), limiter=RateLimiter(min_size=1))
    with pytest.raises(TimeoutError):
        buffer.sample(16, timeout=0)
    with pytest.raises(ValueError, match="Waiting would never end"):
        buffer.sample(17, timeout=0)


def test_shards_that_cannot_act_as_one_are_refused():
    with pytest.raises(ValueError, match="same sampler"):
        PlainBuffer(
            [partial(ReplayBuffer, ListStorage(9), each) for each in (GroupSampler(), EpochSampler())]
        )
    with pytest.raises(ValueError, match="span writes"):
        in_shards(SliceSampler(1), steps([0], episode=torch.zeros(1)))
