"""Hears each call that a test makes, and holds the test to the baseline when it has ended.

The whole test runs first, so that a known finding hides nothing that comes after it.
"""

import contextlib
import os
import traceback
import unittest
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ampcheck._api.conclusion import listening
from ampcheck._api.types import AuditError, AuditWarning
from ampcheck._gate.record import Baseline
from ampcheck._gate.suite import review_suite
from ampcheck._hooks import replacing
from ampcheck._pytest.names import file_of, name_of, name_of_fixture
from ampcheck._reports.calls import failure_text, known_text
from ampcheck._results import Run
from ampcheck._results.calls import Call, Ending, call_name, test_of
from ampcheck._results.file import merged, to_json
from ampcheck._results.review import Review

RUNS, ENDINGS = "ampcheck_runs", "ampcheck_endings"  # attributes of a test's report
_PACKAGE = Path(__file__).parents[1]

Heard = list[tuple[Run, Call]]


class CallPlugin:
    def __init__(self, config: pytest.Config, baseline: Baseline | None, updates: bool) -> None:
        self._config, self._baseline, self._updates = config, baseline, updates
        self._recorded = set(map(test_of, baseline.calls if baseline else ()))
        self._open: list[Heard] = []  # that of a test, then that of a fixture which it shares
        self._expecting = 0  # how many blocks such as `pytest.raises` are open
        self._has_run = False  # whether the test's body has ended, and not just a subtest
        self._runs: list[str] = []  # these two go with the next report, as xdist passes that on
        self._endings: dict[str, str] = {}
        self._collected: dict[str, set[str]] = {}
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(listening(self._hear))
        in_unittest = unittest.TestCase().assertRaises(AuditError)  # noqa: PT027
        for block in pytest.raises(AuditError), pytest.warns(AuditWarning), in_unittest:
            stack.enter_context(self._counting(type(block)))

    def _counting(self, kind: Any) -> contextlib.AbstractContextManager[Any]:
        """Inside such a block a call must raise and warn as usual."""
        enter, leave = kind.__enter__, kind.__exit__

        def entered(block: Any) -> Any:
            found = enter(block)
            self._expecting += 1
            return found

        def left(block: Any, *raised: Any) -> Any:
            __tracebackhide__ = True
            self._expecting -= 1
            return leave(block, *raised)

        return replacing(kind, {"__enter__": entered, "__exit__": left})

    def _hear(self, run: Run, call: Call) -> bool:
        """Whether the gate will judge the call's findings."""
        if not self._open:
            return False
        if self._expecting:
            call = replace(call, expected=tuple(x.id for x in run.results if x.verdict.is_finding))
        frames = traceback.walk_stack(None)
        theirs = (x for x in frames if not Path(x[0].f_code.co_filename).is_relative_to(_PACKAGE))
        frame, line = next(theirs)
        file = os.path.relpath(frame.f_code.co_filename, self._config.invocation_params.dir)
        self._open[-1].append((run, replace(call, source=f"{Path(file).as_posix()}:{line}")))
        return bool(self._baseline or self._updates) and not self._expecting

    def _ended(self, name: str, ending: Ending, has_failed: bool, is_test: bool = False) -> Review:
        """Judges the calls that were heard last, and keeps them for the next report."""
        heard = self._open.pop()
        runs = [
            _named(run, replace(call, test=name, lack=call.lack if has_failed else None), number)
            for number, (run, call) in enumerate(heard, 1)
        ]
        run = replace(merged(runs) if runs else Run({}, []), tests={name: ending})
        if is_test or runs or name in self._recorded:
            self._endings[name] = str(ending)
        self._runs += [to_json(run)] * bool(runs)
        if self._updates:
            return Review(run, known={x.id: "" for x in run.results if x.verdict.is_finding})
        is_gated = self._baseline and (runs or name in self._recorded)
        return review_suite(run, self._baseline) if is_gated else Review(run)

    def _judge(self, report: Any, test: str, has_raised: bool, is_test: bool = False) -> Review:
        ending = Ending.STOPPED if has_raised or report.skipped else Ending.FINISHED
        ending = Ending.FINISHED if hasattr(report, "wasxfail") and not has_raised else ending
        found = self._ended(test, ending, report.failed, is_test)
        if (text := failure_text(found)) and report.failed and has_raised:
            report.sections.append(("ampcheck", text))
        elif text:
            report.outcome, report.longrepr = "failed", text
            vars(report).pop("wasxfail", None)
        return found

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        """A module may make calls as it is imported."""
        self._open.append([])
        report = yield
        self._judge(report, f"{name_of(collector)} (import)", report.failed)
        # `--last-failed` hides the other tests from this report.
        is_whole = report.passed and not self._config.getoption("lf", False)
        if is_whole and isinstance(collector, pytest.Module | pytest.Class):
            # A file's doctests have a collector of their own.
            self._collected.setdefault(name_of(collector), set()).update(
                map(name_of, report.result)
            )
        return report

    def pytest_collection_finish(self) -> None:
        files = {test: self._config.rootpath / file_of(test) for test in self._recorded}
        # From another root folder, no path leads to its file.
        has_root = any(map(Path.is_file, files.values()))
        for test, file in files.items():
            if (has_root and not file.exists()) or self._is_missing(test):
                self._endings[test] = str(Ending.GONE)

    def _is_missing(self, test: str) -> bool:
        """Whether its module or class was collected, and does not have it."""
        head = test.partition("[")[0]
        parents = (head[:at] for at in range(len(head)) if head.startswith("::", at))
        return not head.endswith(")") and any(
            not any(test == x or test.startswith(f"{x}::") for x in self._collected[parent])
            for parent in parents
            if parent in self._collected
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        """A shared fixture's calls are its own, whichever test comes first."""
        if fixturedef.scope == "function":
            return (yield)
        name = name_of_fixture(fixturedef, request)
        self._open.append([])
        try:
            value = yield
        except BaseException:
            self._ended(name, Ending.STOPPED, has_failed=True)
            raise
        if text := failure_text(self._ended(name, Ending.FINISHED, has_failed=False)):
            pytest.fail(text, pytrace=False)
        return value

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        self._open, self._has_run = [[]], False
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            self._has_run = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        self._open = [[]]
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
        report = yield
        name, has_raised = name_of(item), call.excinfo is not None
        if call.when == "teardown":
            has_stopped = self._endings.get(name) != Ending.FINISHED
            self._judge(report, f"{name} (teardown)", has_raised or has_stopped)
            setattr(report, RUNS, self._runs)
            setattr(report, ENDINGS, self._endings)
            self._runs, self._endings = [], {}
        elif self._open and (self._has_run or (call.when == "setup" and not report.passed)):
            is_skipped = report.skipped
            found = self._judge(report, name, has_raised, is_test=True)
            is_green = not (has_raised or is_skipped or found.red or found.lost)
            if is_green and (text := known_text(found)):
                report.outcome, report.wasxfail = "skipped", text
        return report


def _named(run: Run, call: Call, number: int) -> Run:
    def rows() -> Iterator[Any]:
        for row in run.results:
            has_line = row.source.rpartition(":")[2] not in ("", "0")  # in a spec
            yield replace(row, call=name, source=row.source if has_line else call.source)

    name = call_name(call.test, number)
    return Run(run.environment, list(rows()), calls={name: call})
