"""Any sequence of writes, draws, saves and loads, beside a plain list of groups."""

import copy
import tempfile
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from llm_replay import GroupSampler, NotEnoughRows, ReplayBuffer
from tests.llm_replay.rows import STORAGES, ids_of, numbered, numbers_of

MAX_LAG, MAX_USES = 1, 2


@dataclass
class Group:
    numbers: list
    version: int
    uses: int = 0


def tokens_in(groups):
    return sum(len(ids_of(number)) for group in groups for number in group.numbers)


class Machine(RuleBasedStateMachine):
    def __init__(self, storage):
        super().__init__()
        self.storage, self.folder = storage, tempfile.TemporaryDirectory()
        self.groups, self.arrivals, self.version, self.saved, self.next_group = [], [], -1, None, 0

    @initialize(capacity=st.sampled_from([(3, None), (11, None), (None, 90), (12, 250), (None, 600)]))
    def start(self, capacity):
        self.max_size, self.max_tokens = capacity
        sampler = GroupSampler(max_lag=MAX_LAG, max_uses=MAX_USES)
        self.buffer = ReplayBuffer(self.storage(self.max_size, max_tokens=self.max_tokens), sampler, seed=0)

    def fits(self, groups):
        rows = sum(len(group.numbers) for group in groups)
        return rows <= (self.max_size or rows) and tokens_in(groups) <= (self.max_tokens or 10**9)

    @rule(slots=st.lists(st.integers(0, 15), min_size=1, unique=True), version=st.integers(0, 4))
    def extend(self, slots, version):
        numbers = [4 * self.next_group + slot for slot in slots]
        self.next_group += 4
        labels = dict.fromkeys(number // 4 for number in numbers)
        groups = [Group([number for number in numbers if number // 4 == label], version) for label in labels]
        if not all(self.fits([group]) for group in groups):
            with pytest.raises(ValueError, match="kept whole"):
                self.buffer.extend(numbered(numbers, version=version))
            return
        self.buffer.extend(numbered(numbers, version=version))
        self.groups, self.arrivals = self.groups + groups, self.arrivals + numbers
        self.version = max(self.version, version)
        while not self.fits(self.groups):
            self.groups.pop(0)

    @rule(count=st.integers(1, 3), version=st.none() | st.integers(0, 5))
    def sample(self, count, version):
        floor = (self.version if version is None else version) - MAX_LAG
        eligible = {g.numbers[0]: g for g in self.groups if g.uses < MAX_USES and g.version >= floor}
        if len(eligible) < count:
            with pytest.raises(NotEnoughRows, match=f"only {len(eligible)} "):
                self.buffer.sample(count, version=version)
            return
        drawn = numbers_of(self.buffer.sample(count, version=version))
        for _ in range(count):
            group = eligible.pop(drawn[0])
            assert drawn[: len(group.numbers)] == group.numbers
            drawn, group.uses = drawn[len(group.numbers) :], group.uses + 1
        assert not drawn

    @rule()
    def save(self):
        self.buffer.save(self.folder.name)
        self.saved = copy.deepcopy((self.groups, self.arrivals, self.version))

    @precondition(lambda self: self.saved)
    @rule()
    def load(self):
        self.buffer.load(self.folder.name)
        self.groups, self.arrivals, self.version = copy.deepcopy(self.saved)

    @invariant()
    def holds_the_same_rows(self):
        live = {number for group in self.groups for number in group.numbers}
        assert self.buffer[:].to_lists()["ids"] == [ids_of(n) for n in self.arrivals if n in live]
        assert (len(self.buffer), self.buffer.version) == (len(live), self.version)

    def teardown(self):
        if hasattr(self, "buffer"):
            self.buffer.close()
        self.folder.cleanup()


@pytest.mark.parametrize("examples", [8, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("storage", STORAGES)
def test_a_buffer_behaves_as_a_list(storage, examples):
    run_state_machine_as_test(
        lambda: Machine(storage), settings=settings(max_examples=examples, stateful_step_count=30)
    )
