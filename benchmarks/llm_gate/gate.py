"""The comparison from start to end: copy both sides, match their benchmarks, measure, and confirm."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from llm_gate import trees
from llm_gate.accept import acceptances
from llm_gate.imports import source_folders
from llm_gate.measure import measure
from llm_gate.repository import GateError, Repository
from llm_gate.settings import Settings, file_of
from llm_gate.side import Project, Side, Stopped
from llm_gate.verdict import Result, Status, judge


@dataclass(frozen=True)
class Outcome:
    """All that a report tells."""

    settings: Settings
    commit: str
    results: list[Result]
    imported: dict[str, list[str]]
    """For "change" and "base", the files under test that it loaded from its own copy."""
    shared_extensions: list[str]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status and result.status.fails]


class Gate:
    """One comparison, with its copies in ``scratch``. ``log`` is told of its progress."""

    def __init__(self, settings: Settings, scratch: Path, log: Callable[[str], None]) -> None:
        self._settings, self._log = settings, log
        repository = Repository(Path(file_of(settings.targets[0])))
        root = repository.root
        for target in settings.targets:
            if not Path(file_of(target)).is_relative_to(root):
                raise GateError(f"{target} is outside the repository {root}")
        self._targets = [target.removeprefix(str(root)).lstrip("/") for target in settings.targets]
        self._commit = repository.resolve(settings.ref)
        self._work, self._orig = trees.make_trees(repository, self._commit, scratch, settings.build)
        self._accepted = acceptances(self._work, self._orig)
        self._project = Project(settings, root, repository.files, source_folders(root, repository.files))

    def run(self) -> Outcome:
        with self._processes() as spawn:
            # The revision gets whole files, since pytest refuses a test id that it cannot find.
            change, orig = spawn(self._work, self._targets), spawn(self._orig, self._files(self._targets))
            change.start()
            orig.start()
            results = self._match(change, orig)
            suite = trees.suite_files(self._project.files, self._files(change.collect()[0]))
            compared = [result for result in results if result.status is None]
            self._base = trees.overlay(self._work, self._orig, suite) if compared else self._orig
            base = orig if self._base == self._orig else spawn(self._base, self._files_of(compared))
            self._log(
                f"Benchmarks to compare with {self._settings.ref} ({self._commit[:12]}): {len(compared)}"
            )
            self._compare_all(compared, change, [base, orig])
            # These come last, so that both sides have the same history during the comparisons.
            for result in results:
                if result.status in (Status.NEW, Status.NOT_COMPARED) and not result.measurements:
                    self._run_alone(result, change)
        while unsettled := [result for result in results if result.status is None]:
            self._confirm(unsettled)
        return self._outcome(results, suite)

    @staticmethod
    def _files(names: list[str]) -> list[str]:
        return list(dict.fromkeys(map(file_of, names)))

    def _files_of(self, results: list[Result]) -> list[str]:
        return self._files([result.name for result in results])

    @contextmanager
    def _processes(self) -> Iterator[Callable[[Path, list[str]], Side]]:
        """A maker of workers that share one new hash seed, and end with the block."""
        seed = random.SystemRandom().randrange(1, 2**32)
        with ExitStack() as stack:
            yield lambda tree, targets: stack.enter_context(closing(Side(self._project, tree, targets, seed)))

    def _match(self, change: Side, orig: Side) -> list[Result]:
        """A result for every benchmark of either side, left unsettled for those that both have."""
        (names, errors), (old_names, _) = change.collect(), orig.collect()
        results = [Result(place, Status.CRASHED, error) for place, error in errors.items()]
        for name in names:
            if name in old_names:
                results.append(Result(name))
            elif (self._orig / file_of(name)).exists() and (error := orig.why_not(name)):
                results.append(Result(name, Status.NOT_COMPARED, error))
            else:
                results.append(Result(name, Status.NEW))
        if not any("::" in target for target in self._targets):
            gone = [name for name in old_names if name not in names and not change.why_not(name)]
            for name in gone:
                reason = change.why_skipped(name)
                results.append(Result(name, Status.SKIPPED if reason else Status.REMOVED, reason or ""))
        return results

    def _confirm(self, results: list[Result]) -> None:
        self._log(f"Measuring {len(results)} again, in new processes")
        with self._processes() as spawn:
            files = self._files_of(results)
            change, base = spawn(self._work, files), spawn(self._base, files)
            change.start()
            base.start()
            orig = base if self._base == self._orig else spawn(self._orig, files)
            self._compare_all(results, change, [base, orig])

    def _compare_all(self, results: list[Result], change: Side, bases: list[Side]) -> None:
        for result in results:
            self._compare(result, change, list(dict.fromkeys(bases)))
            estimate = f" {result.measurements[-1].estimate.value:+.1%}" if result.measurements else ""
            self._log(f"  {result.name}{estimate} {result.status or 'to be measured again'}")

    def _compare(self, result: Result, change: Side, bases: list[Side]) -> None:
        """Measure against the first of ``bases`` that can run the benchmark."""
        for base in bases:
            try:
                result.measurements.append(measure(result.name, [change, base], self._settings))
            except Stopped as stopped:
                if stopped.side is change:
                    _stop(result, stopped)
                    return
                error = stopped.detail
                continue
            if base is not bases[0]:
                result.detail = "The revision cannot run this version of the benchmark, and ran its own."
            judge(result, self._settings, self._accepted)
            return
        result.status, result.detail = Status.NOT_COMPARED, error

    def _run_alone(self, result: Result, change: Side) -> None:
        try:
            result.measurements.append(measure(result.name, [change], self._settings))
        except Stopped as stopped:
            _stop(result, stopped)
        self._log(f"  {result.name} {result.status}")

    def _outcome(self, results: list[Result], suite: list[str]) -> Outcome:
        for result in results:  # The copies are about to go, so errors name files as the repository does.
            for tree in (self._work, self._base, self._orig):
                result.detail = result.detail.replace(f"{tree}/", "")
        proofs = self._project.proofs
        support = {*suite, *self._files_of(results)}
        imported = {
            label: sorted(
                {file for tree in copies if tree in proofs for file in proofs[tree]["own"]} - support
            )
            for label, copies in [("change", [self._work]), ("base", [self._base, self._orig])]
        }
        extensions = sorted({file for proof in proofs.values() for file in proof["extensions"]})
        return Outcome(self._settings, self._commit, results, imported, extensions)


def _stop(result: Result, stopped: Stopped) -> None:
    result.status = Status.SKIPPED if stopped.skipped else Status.CRASHED
    result.detail = stopped.detail
