"""Specs as pytest tests: one for each case, backend, place and dtype."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from ampcheck._api import AuditWarning
from ampcheck._audit.embedded import account, selection_of
from ampcheck._audit.plan import Check, as_recorded, plan
from ampcheck._audit.runner import Auditor
from ampcheck._errors import InputError
from ampcheck._gate.baseline import read_baseline
from ampcheck._gate.review import require_seed, review
from ampcheck._results import Run, Status
from ampcheck._spec.document import Document

_MEASURED = "ampcheck_measured"


class SpecPlugin:
    def __init__(self, config: pytest.Config) -> None:
        option = config.option
        self._measured: list[object] = []
        self.strict = option.ampcheck_strict
        named = option.ampcheck_backend, option.ampcheck_dtype, option.ampcheck_place
        backends, dtypes, places = ([w for each in kind for w in each.split(",")] for kind in named)
        try:
            self.selection = selection_of([], backends, dtypes, places, [], option.ampcheck_seed)
            path = option.ampcheck_baseline
            self.baseline = read_baseline(Path(path)) if path else None
            if self.baseline:
                require_seed({self.selection.seed}, self.baseline)
            self.selection = as_recorded(self.selection, self.baseline)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None

    @cached_property
    def auditor(self) -> Auditor:
        """Started by the first test, so that collection and xdist's controller start no worker."""
        return Auditor(self.selection)

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> "SpecFile | None":
        if file_path.suffix.lower() not in (".yaml", ".yml"):
            return None
        try:
            data = Document(file_path).data
            is_spec = isinstance(data, dict) and ("op" in data or "cases" in data)
        except InputError:
            # A broken spec must fail. Other tools' YAML, with its tags and templates, must not.
            is_spec = b"cases:" in file_path.read_bytes()
        return SpecFile.from_parent(parent, path=file_path, plugin=self) if is_spec else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Reports reach xdist's controller too, where the tests themselves never run.
        self._measured += [value for name, value in report.user_properties if name == _MEASURED]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_worker = hasattr(session.config, "workerinput")
        if self._nothing_measured and not is_worker and not session.exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._nothing_measured:
            terminalreporter.write_line(
                "ampcheck: nothing was measured, which fails the run.", red=True
            )

    @property
    def _nothing_measured(self) -> bool:
        return bool(self._measured) and not any(self._measured)

    def pytest_unconfigure(self) -> None:
        if "auditor" in vars(self):
            self.auditor.close()


class SpecFile(pytest.File):
    def __init__(self, *, plugin: SpecPlugin, **rest: Any) -> None:
        super().__init__(**rest)
        self.plugin = plugin

    def collect(self) -> Iterator["CaseItem"]:
        try:
            checks = plan(dataclasses.replace(self.plugin.selection, names=[str(self.path)]))
        except InputError as error:
            raise self.CollectError(str(error)) from None
        for check in checks:
            for backend, place in check.targets:
                one = dataclasses.replace(check.selection, backends=[backend], places=[place])
                name = f"{check.case.name}[{backend}-{place}-{check.format.name}]"
                narrowed = dataclasses.replace(check, selection=one)
                yield CaseItem.from_parent(self, name=name, check=narrowed, plugin=self.plugin)


class CaseItem(pytest.Item):
    def __init__(self, *, check: Check, plugin: SpecPlugin, **rest: Any) -> None:
        super().__init__(**rest)
        self.check, self.plugin = check, plugin

    def runtest(self) -> None:
        plugin = self.plugin
        try:
            results = list(plugin.auditor.results(self.check))
        except InputError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        found = review(
            Run({"seed": plugin.selection.seed}, results), plugin.baseline, plugin.strict
        )
        measured = any(result.verdict.measured for result in results)
        self.user_properties.append((_MEASURED, measured))
        text, first = account(found), results[0].verdict
        if found.red or (first.status is Status.SKIPPED and self._was_asked_for()):
            pytest.fail(text, pytrace=False)
        if found.known:
            pytest.xfail(f"known finding. {' '.join(set(found.known.values()))}".strip())
        if not measured:
            pytest.skip(f"{first.reason}: {first.detail}")
        if any(result.verdict.is_finding for result in results):
            self.warn(AuditWarning(text))

    def _was_asked_for(self) -> bool:
        """A place from the command line must be there, and a named backend somewhere."""
        chosen, ((backend, place),) = self.plugin.selection, self.check.targets
        refusal = self.plugin.auditor.workers[backend].refusal
        if place in chosen.places:
            names = self.plugin.auditor.workers
            reasons = {
                name: getattr(each.refusal(place), "reason", None) for name, each in names.items()
            }
            return reasons[backend] != "other_place" or all(reasons.values())
        return backend in chosen.backends and all(map(refusal, self.check.spec.places))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.check.case.line - 1, self.name
