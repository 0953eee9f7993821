"""The results of a whole pytest run: one summary, the output files and the baseline's update."""

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ampcheck._audit.run import environment_of
from ampcheck._audit.selection import Selection
from ampcheck._cli.output import require_outputs, save
from ampcheck._cli.run import DEFAULT_BASELINE, update
from ampcheck._cli.stale import superseding
from ampcheck._errors import InputError, printable, shown_path
from ampcheck._gate.baseline import as_recorded, baseline_to_update, read_baseline
from ampcheck._gate.outcome import outcome_of
from ampcheck._gate.suite import review_suite
from ampcheck._pytest.calls import ENDINGS, RUNS
from ampcheck._reports.calls import for_pytest, summary_lines
from ampcheck._reports.html import to_html
from ampcheck._results import Result, Run
from ampcheck._results.calls import Ending
from ampcheck._results.file import from_json, to_json
from ampcheck._results.properties import with_lost_gradients
from ampcheck._results.review import Exit, Outcome, Review


class SessionPlugin:
    def __init__(self, config: pytest.Config) -> None:
        """Raises for a baseline or an output that would spoil the run at its end."""
        option, self._config = config.option, config
        self.updates: bool = option.ampcheck_update_baseline
        named = option.ampcheck_baseline or (self.updates and DEFAULT_BASELINE)
        self._path, self._json, self._html = (
            config.invocation_params.dir / Path(each).expanduser() if each else None
            for each in (named, option.ampcheck_json, option.ampcheck_html)
        )
        self.of_specs: list[Result] = []
        self._runs: dict[str, Run] = {}  # by test. Each of xdist's workers sets a fixture up
        self._endings: dict[str, Ending] = {}
        self._reported, self._is_complete = 0, False
        self._lines: list[tuple[str, str]] = []
        try:
            read = baseline_to_update if self.updates else read_baseline
            self.baseline = read(self._path) if self._path else None
            written = [self._json, self._html, self._path if self.updates else None]
            if self._writes:
                require_outputs(written, [None if self.updates else self._path, config.inipath])
        except InputError as error:
            raise pytest.UsageError(for_pytest(str(error))) from None
        if folder := next((x for x in written if x and x.is_dir()), None):
            raise pytest.UsageError(f"cannot write {folder}: it is a folder")

    @property
    def _writes(self) -> bool:
        is_dry = any(map(self._config.getoption, ("collectonly", "setuponly", "setupplan")))
        return not (is_dry or hasattr(self._config, "workerinput"))

    def pytest_sessionstart(self) -> None:
        stack = contextlib.ExitStack()
        self._config.add_cleanup(stack.close)
        try:
            stack.enter_context(superseding([self._json, self._html] * self._writes))
        except InputError as error:
            raise pytest.UsageError(str(error)) from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Reports reach xdist's controller too, where the tests themselves never run.
        if hasattr(self._config, "workerinput") or not hasattr(report, RUNS):
            return
        self._reported += 1
        self._endings |= {test: Ending(x) for test, x in vars(report).pop(ENDINGS).items()}
        for run in (from_json(text, report.nodeid) for text in vars(report).pop(RUNS)):
            self._runs |= dict.fromkeys(run.tests, run)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        done = yield
        # A test that has crashed its worker has no last report.
        self._is_complete = self._reported >= session.testscollected > 0
        return done

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._writes:
            return
        run, troubles = self._run(), list[Outcome | None]()
        troubles.append(save(self._json, to_json(run), rescue=True) if self._json else None)
        found = review_suite(run, self.baseline, self._config.option.ampcheck_strict)
        if self.updates and self._path:
            found, trouble = update(self._path, found, _fit_for_a_baseline)
            troubles.append(trouble)
            is_written = not trouble
        outcome = next(filter(None, troubles), None) or outcome_of(found)
        outcome = replace(outcome, message=outcome.message and for_pytest(outcome.message))
        if session.testsfailed and not outcome.code:
            outcome = Outcome(Exit.NOT_MEASURED, "No call is red, but some test has failed.")
        troubles.append(save(self._html, to_html(found, outcome)) if self._html else None)
        written = [self._json, self._html, self._path if self.updates and is_written else None]
        self._lines = [*summary_lines(found), *self._last_lines(outcome, troubles, written)]
        # A failure that a test has caught, or that a rerun has hidden, still counts for the gate.
        is_red = found.has_baseline and (found.red or found.lost)
        if not session.exitstatus and (is_red or any(troubles)):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _run(self) -> Run:
        runs = [self._runs[test] for test in sorted(self._runs)]  # whatever the order of the tests
        backends: dict[str, Any] = {}
        for name, places in (
            x for run in runs for x in run.environment.get("backends", {}).items()
        ):
            backends[name] = backends.get(name, {}) | places
        selection = as_recorded(Selection(seed=self._config.option.ampcheck_seed), self.baseline)
        return Run(
            environment_of(selection, backends),
            with_lost_gradients(self.of_specs) + [row for run in runs for row in run.results],
            complete=self._is_complete,
            calls={name: call for run in runs for name, call in run.calls.items()},
            tests=dict(sorted(self._endings.items())),
        )

    @staticmethod
    def _last_lines(
        outcome: Outcome, troubles: list[Outcome | None], written: list[Path | None]
    ) -> Iterator[tuple[str, str]]:
        messages = dict.fromkeys(for_pytest(x.message or "") for x in (outcome, *troubles) if x)
        yield from ((printable(each), "red" if outcome.code else "") for each in messages if each)
        if not any(each and each.code is Exit.BAD_USAGE for each in troubles):
            yield from ((printable(f"Wrote {shown_path(x)}."), "") for x in written if x)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("ampcheck")
        for line, colour in self._lines:
            terminalreporter.line(line, **{colour: True} if colour else {})


def _fit_for_a_baseline(accepted: Review) -> Outcome:
    """A run may have no call left, if its tests have lost them."""
    run = accepted.run
    return Outcome(Exit.OK) if run.complete and not run.results else outcome_of(accepted)
