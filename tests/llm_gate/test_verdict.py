import math
import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_gate.accept import FILE, Acceptance, acceptances
from llm_gate.measure import Measurement, Sample, median_interval
from llm_gate.repository import GateError
from llm_gate.verdict import Result, judge

SETTINGS = SimpleNamespace(threshold=0.05, memory_threshold=0.1)
MIB = 2**20


def measurement(change=0.0, peak=0, base_peak=0):
    return Measurement(None, Sample([1 + change] * 9, {"call": peak}), Sample([1.0] * 9, {"call": base_peak}))


def verdict(measurements, accepted=()):
    """The status, and how many of the measurements it took."""
    result = Result("benchmarks/test_a.py::test_b[1]")
    for each in measurements:
        result.measurements.append(each)
        judge(result, SETTINGS, list(accepted))
        if result.status:
            break
    return result.status, len(result.measurements)


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ([0.02], "unchanged"),
        ([0.04, 0.04], "unchanged"),
        ([0.53, 0.0, 0.01], "unchanged"),
        ([0.08, 0.07, 0.0, 0.01], "unchanged"),
        ([0.1, 0.1, 0.1], "slower"),
        ([0.04, 0.1, 0.1, 0.1], "slower"),
        ([0.06, 0.07, 0.09, 0.0, 0.01], "unchanged"),
        ([0.06] * 6, "slower"),
        ([-0.2, -0.2], "improved"),
        ([-0.2, 0.0], "unchanged"),
    ],
)
def test_a_verdict_takes_just_these_measurements(changes, status):
    assert verdict(map(measurement, [*changes, 9.0])) == (status, len(changes))


def test_a_measurement_too_noisy_to_rule_out_a_slowdown_is_repeated():
    noisy = Measurement(None, Sample([0.8, 0.9, 1.0, 1.0, 1.2, 1.3], {}), Sample([1.0] * 6, {}))
    assert verdict([noisy, *[measurement(0.1)] * 3]) == ("slower", 4)


@given(st.lists(st.tuples(st.floats(-0.5, 0.5), st.sampled_from([0, 9 * MIB])), min_size=7, max_size=7))
def test_seven_measurements_always_settle_and_fewer_than_three_never_fail(draws):
    status, taken = verdict(measurement(change, peak) for change, peak in draws)
    assert status is not None and (taken >= 3 or not status.fails)


@pytest.mark.parametrize(
    ("base", "peak", "status"),
    [(0.1, 0.9, "unchanged"), (100, 105, "unchanged"), (100, 115, "more memory"), (0, 2, "more memory")],
)
def test_memory_must_pass_both_the_threshold_and_the_floor(base, peak, status):
    assert verdict([measurement(0, peak * MIB, base * MIB)] * 3)[0] == status


@pytest.mark.parametrize(
    ("entry", "status"),
    [
        (Acceptance("test_b", "why", slowdown=30), "accepted"),
        (Acceptance("test_b[1]", "why", slowdown=30), "accepted"),
        (Acceptance("test_a.py::*", "why", slowdown=30), "accepted"),
        (Acceptance("test_b", "why", slowdown=10), "slower"),
        (Acceptance("test_b", "why", memory=30), "slower"),
        (Acceptance("test_b[2]", "why", slowdown=30), "slower"),
        (Acceptance("est_b", "why", slowdown=30), "slower"),
    ],
)
def test_an_acceptance_covers_only_its_benchmarks_up_to_its_limit(entry, status):
    assert verdict([measurement(0.2)] * 3, [entry])[0] == status


def test_an_acceptance_lapses_once_the_revision_has_it(tmp_path):
    entry = '[[accept]]\r\nbenchmark = "{}"\r\nslowdown = 30\r\nreason = "why"\r\n'
    (tmp_path / "orig").mkdir()
    (tmp_path / "orig" / FILE).write_text(entry.format("old"))
    (tmp_path / FILE).write_text(entry.format("old") + entry.format("new"), encoding="utf-8-sig")
    assert [found.benchmark for found in acceptances(tmp_path, tmp_path / "orig")] == ["new"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[accept]]\nbenchmark = "a"\nslowdown = 3', "entry 1.*reason"),
        ('[[accept]]\nbenchmark = "a"\nreason = "b"\nslowdown = "3%"', "entry 1.*positive number"),
        ('[[accept]]\nbenchmark = "a"\nreason = "b"\nslower = 3', "entry 1.*slower"),
        ('[accept]\nbenchmark = "a"', r"\[\[accept\]\]"),
        ("accept test_a", "line 1"),
    ],
)
def test_a_bad_acceptance_names_its_place(tmp_path, text, message):
    (tmp_path / FILE).write_text(text)
    with pytest.raises(GateError, match=f"{FILE}.*{message}"):
        acceptances(tmp_path, tmp_path / "absent")


def test_the_interval_covers_the_median_by_the_exact_binomial():
    for count in range(6, 300):
        _, low, high = median_interval(random.Random(count).sample(range(count), count))
        assert 0.95 <= sum(math.comb(count, k) for k in range(low + 1, high + 1)) / 2**count < 0.995
