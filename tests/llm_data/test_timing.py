import asyncio
import json
import threading

import pytest
import torch

from llm_data import timing
from llm_data.timing import StageTimer, stage, waiting


class Clock:
    now = 0.0

    def perf_counter(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "time", Clock())
    return timing.time


def elsewhere(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def seconds(timer):
    return {name: line.seconds for name, line in timer.totals().items()}


def test_each_second_goes_to_the_innermost_stage_or_is_unaccounted_for(clock):
    with StageTimer() as timer:
        clock.now += 1
        with stage("backward"):
            clock.now += 2
            with stage("score", tokens=600):
                clock.now += 3
    clock.now += 100
    with stage("score", tokens=1):
        clock.now += 100
    assert seconds(timer) == {"score": 3, "backward": 2, "unaccounted": 1}
    flat = timer.to_dict()
    assert (flat["time/total/seconds"], flat["time/score/share"]) == (6, 0.5)
    assert flat["time/score/tokens_per_second"] == 200
    assert str(timer).splitlines()[1].split() == ["score", "3.00", "50.0%", "3.00", "200"]


def test_a_wait_is_charged_to_what_others_were_doing_and_overlaps_count_once(clock):
    first, second, tool = stage("generate", tokens=10), stage("generate", tokens=20), stage("env")
    with StageTimer() as timer:
        elsewhere(first.__enter__)
        with stage("optimizer"):
            clock.now += 5
        with waiting("trainer", "collector"):
            elsewhere(second.__enter__)
            clock.now += 1
            elsewhere(tool.__enter__)
            clock.now += 4
            for span in (first, second, tool):
                elsewhere(span.__exit__)
            clock.now += 1
    wait = "trainer waits for collector"
    assert seconds(timer) == {"optimizer": 5, "generate": 3, "env": 2, wait: 1, "unaccounted": 0}
    assert (timer.totals()["generate"].busy, timer.totals()["generate"].tokens_per_second) == (10, 3)
    assert f"{wait}: 6.00 s" in str(timer)


def test_a_notebook_cell_is_the_trainer(clock):
    async def cell():
        with StageTimer() as timer, stage("score"):
            clock.now += 1
        return timer

    assert seconds(asyncio.run(cell()))["score"] == 1


def test_an_error_closes_its_stage_and_reset_forgets(clock):
    with StageTimer() as timer:
        with pytest.raises(ZeroDivisionError), stage("reward"):
            clock.now += 1 / 0
        timer.reset()
        clock.now += 2
    assert seconds(timer) == {"unaccounted": 2}


def test_a_timer_inside_another_hides_nothing_from_it(clock):
    with StageTimer() as outer, StageTimer() as inner, stage("score"):
        clock.now += 1
    assert seconds(outer) == seconds(inner) == {"score": 1, "unaccounted": 0}


def test_the_trace_keeps_the_latest_spans(clock, tmp_path):
    with StageTimer(max_spans=2) as timer:
        for name in ("old", 'a "new" one'):
            with stage(name):
                clock.now += 1
        elsewhere(lambda: stage("env").__enter__().__exit__())
    timer.save_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [(event["name"], event["ph"], event["ts"], event.get("dur")) for event in events if "ts" in event]
    assert spans == [('a "new" one', "X", 1e6, 1e6), ("env", "b", 2e6, None), ("env", "e", 2e6, None)]


def test_a_count_of_tokens_may_be_a_tensor(clock, tmp_path):
    with StageTimer() as timer, stage("score", tokens=torch.tensor(6)):
        clock.now += 2
    timer.save_chrome_trace(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"][0]["args"] == {"tokens": 6}
    assert json.loads(json.dumps(timer.to_dict()))["time/score/tokens_per_second"] == 3
