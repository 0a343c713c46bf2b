"""A pytest session, in one side's copy of the code, that runs the benchmarks which the gate names."""

import sys
from collections.abc import Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pytest

from llm_gate.imports import Redirect
from llm_gate.turns import Message, Turns

__tracebackhide__ = True  # A benchmark's traceback shows its own frames, and not the gate's.


class Worker:
    """The pytest plugin that takes the place of the test loop."""

    __name__ = __name__  # The name that pytest registers it under.

    def __init__(self, connection: Connection, tree: Path, redirect: Redirect) -> None:
        self._connection, self._tree, self._redirect = connection, tree, redirect
        self._errors: dict[str, str] = {}
        self._skips: dict[str, str] = {}
        self._reports: list[pytest.TestReport] = []

    def _name(self, node: pytest.Item | pytest.Collector) -> str:
        """A test id from the top of the repository, since the sides' rootdirs may differ."""
        _, separator, test = node.nodeid.partition("::")
        return f"{node.path.relative_to(self._tree)}{separator}{test}"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if report.failed:
            self._errors[self._name(collector)] = report.longreprtext
        elif report.skipped:
            self._skips[self._name(collector)] = _why_skipped(report)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._take_over_fixture()
        items = {self._name(i): i for i in session.items if "benchmark" in getattr(i, "fixturenames", ())}
        found = {"names": list(items), "errors": self._errors, "skips": self._skips}
        reply: Message = {"event": "collected", **found}
        while True:
            self._connection.send(reply | {"proof": self._redirect.proof()})
            name = self._connection.recv().get("name")
            if name is None:
                break
            reply = self._run(items[name])
        # pytest-benchmark has nothing of worth to save or compare.
        session.config.pluginmanager.unregister(sys.modules["pytest_benchmark.plugin"])
        return True

    def _take_over_fixture(self) -> None:
        from pytest_benchmark.fixture import BenchmarkFixture

        pedantic = BenchmarkFixture.pedantic

        def paced_pedantic(fixture: Any, *args: Any, **kwargs: Any) -> Any:
            self._turns.pace(fixture, kwargs.get("warmup_rounds", 0))
            return pedantic(fixture, *args, **kwargs)

        BenchmarkFixture.pedantic = paced_pedantic
        BenchmarkFixture._raw = lambda *args, **kwargs: self._turns.call(*args, **kwargs)

    def _run(self, item: pytest.Item) -> Message:
        item.session._setupstate.teardown_exact(item)
        self._turns = Turns(self._connection)
        while True:
            rounds = self._turns.rounds
            self._reports.clear()
            # With the parent as the next item, only the test's own fixtures are torn down.
            item.ihook.pytest_runtest_protocol(item=item, nextitem=item.parent)
            item._report_sections.clear()
            for report in self._reports:
                if report.failed:
                    return {"event": "failed", "detail": report.longreprtext}
                if report.skipped:
                    return {"event": "skipped", "detail": _why_skipped(report)}
            if self._turns.finished:
                return {"event": "passed"}
            if self._turns.rounds == rounds:
                return {"event": "skipped", "detail": "it timed no call with the benchmark fixture"}


def _why_skipped(report: pytest.TestReport | pytest.CollectReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
    return reason.removeprefix("Skipped: ")


def main(descriptor: int) -> int:
    connection = Connection(descriptor)
    job = connection.recv()
    redirect = Redirect(job["root"], job["tree"], job["files"])
    redirect.install()
    sys.argv = ["pytest", *job["arguments"]]
    return pytest.main(job["arguments"], plugins=[Worker(connection, job["tree"], redirect)])
