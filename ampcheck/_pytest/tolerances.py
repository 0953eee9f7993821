"""`--ampcheck-tolerances`: a report on a suite's own closeness assertions."""

import contextlib
import json
import linecache
import os
import traceback
import warnings
from collections.abc import Generator
from pathlib import Path
from types import FrameType
from typing import Any

import pytest

from ampcheck._errors import InputError, printable, shown_path
from ampcheck._files import require_apart, require_writable, write_whole
from ampcheck._tolerances.watch import Seen, watching

_CALLS = "ampcheck_assertions"  # an attribute of a test's report


class TolerancePlugin:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._path, self._is_complete = config, Path(), False
        self._modules: set[str] = set()  # the files of tests
        self._heard: list[dict[str, Any] | None] = []  # since the last report. None: not measured
        self._calls: list[dict[str, Any] | None] = []
        self._lines: list[str] = []
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(watching(self._hear))

    def pytest_configure(self, config: pytest.Config) -> None:
        if not (named := config.option.ampcheck_tolerances):
            return
        folder, option = config.invocation_params.dir, config.option
        self._path = folder / Path(named).expanduser()
        others = option.ampcheck_baseline, option.ampcheck_json, option.ampcheck_html
        try:
            require_apart([self._path], [config.inipath, *(folder / x for x in others if x)])
            require_writable(self._path)
            if self._path.is_dir():
                raise InputError(f"cannot write {self._path}: it is a folder")
        except InputError as error:
            raise pytest.UsageError(str(error)) from None

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            self._modules.add(str(collector.path))

    def _hear(self, seen: Seen) -> None:
        from ampcheck._tolerances.measure import looseness_of

        if not (seen.raises or self._is_testing(seen.caller)):
            return
        # A helper that all tests share says little, so the line is the test's where there is one.
        frames = traceback.walk_stack(seen.caller)
        own = (each for each in frames if each[0].f_code.co_filename in self._modules)
        frame, line = next(own, (seen.caller, seen.caller.f_lineno))
        try:
            with warnings.catch_warnings(action="ignore"):
                found = looseness_of(seen.comparisons())
        except Exception:  # as for a sparse or a fake tensor, or arguments that are refused
            self._heard.append(None)
            return
        file = Path(os.path.relpath(frame.f_code.co_filename, self._config.rootpath)).as_posix()
        self._heard += [{"file": file, "line": line, **vars(found)}] if found else []

    def _is_testing(self, caller: FrameType) -> bool:
        """The code under test may well call `allclose` for ends of its own."""
        file = caller.f_code.co_filename
        is_asserted = "assert" in linecache.getline(file, caller.f_lineno)
        return file in self._modules or is_asserted or "test" in Path(file).name + _folder(file)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        # A test that goes on after a mismatch has asked for one, as `assert not allclose` does.
        calls = [x for x in self._heard if not x or x["slack"] >= 1 or report.failed]
        setattr(report, _CALLS, json.dumps(calls))
        self._heard = []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Reports reach xdist's controller too, where the tests themselves never run.
        calls = json.loads(getattr(report, _CALLS, "[]"))
        self._calls += [each and each | {"test": report.nodeid} for each in calls]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        done = yield
        self._is_complete = True
        return done

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workerinput") or self._config.getoption("collectonly"):
            return
        from ampcheck._tolerances.report import Line, by_line, table, to_json

        lines = by_line(Line.of_call(**each) for each in self._calls if each)
        unmeasured = self._calls.count(None)
        self._lines = list(table(lines, unmeasured, self._config.get_verbosity() > 0))
        if self._config.option.ampcheck_tolerances:
            try:
                write_whole(self._path, to_json(lines, unmeasured, self._is_complete))
                self._lines.append(printable(f"Wrote {shown_path(self._path)}."))
            except InputError as error:
                self._lines.append(printable(str(error)))
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("ampcheck: tolerances, loosest first")
        for line in self._lines:
            terminalreporter.line(line)


def _folder(file: str) -> str:
    """Its name, if it is one that tests are kept in."""
    name = Path(file).parent.name
    return name * (name in ("test", "tests", "testing"))
