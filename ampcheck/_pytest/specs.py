"""Specs as pytest tests: one for each case, backend, place and dtype."""

import dataclasses
import json
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from ampcheck._api.types import AuditWarning
from ampcheck._audit.executors import InlineExecutor
from ampcheck._audit.plan import Check, plan
from ampcheck._audit.run import run
from ampcheck._audit.selection import Selection, names_of
from ampcheck._errors import InputError
from ampcheck._gate.baseline import as_recorded
from ampcheck._gate.coverage import unplanned
from ampcheck._gate.outcome import unavailable, unproven
from ampcheck._gate.record import Baseline
from ampcheck._gate.review import require_seed, review
from ampcheck._gate.suite import accept
from ampcheck._reports.faults import baseline_lists
from ampcheck._reports.findings import as_text
from ampcheck._results import Reason, Result, Run, Status
from ampcheck._results.file import as_row, dumps, results_from
from ampcheck._results.properties import property_names, with_lost_gradients
from ampcheck._results.review import Review
from ampcheck._spec.digest import catalogue_digest
from ampcheck._spec.document import Document
from ampcheck._worker import own_workers

_ROWS = "ampcheck_rows"  # an attribute of a test's report
_PLUGIN = pytest.StashKey["SpecPlugin"]()


class SpecPlugin:
    def __init__(
        self, config: pytest.Config, baseline: Baseline | None, updates: bool, results: list[Result]
    ) -> None:
        """It adds each test's rows to `results`."""
        option, config.stash[_PLUGIN] = config.option, self
        self.baseline, self._updates, self._results = baseline, updates, results
        self.strict = option.ampcheck_strict
        try:
            kinds = "dtype", "place", "backend"
            named: Any = {f"{k}s": names_of(k, getattr(option, f"ampcheck_{k}")) for k in kinds}
            required = property_names(option.ampcheck_require)
            self.selection = Selection(seed=option.ampcheck_seed, require=required, **named)
            if self.baseline:
                require_seed({self.selection.seed}, self.baseline)
            self.selection = as_recorded(self.selection, self.baseline)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> "SpecFile | None":
        if file_path.suffix.lower() not in (".yaml", ".yml"):
            return None
        try:
            data = Document(file_path).data
            is_spec = isinstance(data, dict) and ("op" in data or "cases" in data)
        except InputError:
            # A broken spec must fail. Other tools' YAML, with its tags and templates, must not.
            is_spec = b"cases:" in file_path.read_bytes()
        return SpecFile.from_parent(parent, path=file_path) if is_spec else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> None:
        """A spec that was deleted has no collector to miss its cases."""
        roots = [Path(each).resolve() for each in session.config.args]
        specs = {each.spec for each in self.baseline.checks.values()} if self.baseline else ()
        files = (Path(spec).resolve() for spec in specs if spec and not Path(spec).exists())
        # From another folder, the baseline's paths lead nowhere though the specs are there.
        collected = {item.path.name for item in items}
        gone = [f for f in files if f.name not in collected and any(map(f.is_relative_to, roots))]
        items += self.tests_for_lost(session, gone, []) if gone else []

    def tests_for_lost(
        self, parent: pytest.Collector, specs: Sequence[Path], checks: Sequence[Check]
    ) -> list["LostItem"]:
        """A test that fails, if the baseline has checks of these specs that are not planned."""
        scopes = dataclasses.replace(self.selection, names=list(map(str, specs))).scopes
        run = Run(self.environment, [], scopes=scopes)
        lost = unplanned(checks, run, self.baseline) if self.baseline else {}
        lists = baseline_lists(Review(run, lost=lost)).items()
        texts = ("\n".join([title, *lines]) for title, lines in lists)
        return [LostItem.from_parent(parent, name="baseline", text=text) for text in texts]

    @property
    def environment(self) -> dict[str, Any]:
        return {"seed": self.selection.seed, "catalogue": catalogue_digest()}

    def review(self, results: list[Result]) -> Review:
        found = review(Run(self.environment, results), self.baseline, self.strict)
        return accept(found, None)[1] if self._updates else found

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CaseItem) and report.when == "call":
            setattr(report, _ROWS, [dumps(as_row(result)) for result in item.results])
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Reports reach xdist's controller too, where the tests themselves never run.
        if rows := getattr(report, _ROWS, None):
            self._results += results_from(list(map(json.loads, rows)))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_worker = hasattr(session.config, "workerinput")
        if not is_worker and not session.exitstatus and self._troubles():
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for trouble in self._troubles():
            terminalreporter.write_line(f"ampcheck: {trouble}", red=True)

    def _troubles(self) -> list[str]:
        """What fails the run, though no single test can see it."""
        results = self._results
        if results and not any(result.verdict.measured for result in results):
            return ["nothing was measured, which fails the run."]
        lost = [r for r in with_lost_gradients(results) if r.verdict.reason == Reason.GRADIENT_LOST]
        found = self.review(lost)
        return list(filter(None, [as_text(found) if found.red else None, unproven(results)]))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        with own_workers():
            return (yield)


class SpecFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        plugin = self.config.stash[_PLUGIN]
        try:
            checks = plan(dataclasses.replace(plugin.selection, names=[str(self.path)]))
        except InputError as error:
            raise self.CollectError(str(error)) from None
        for check in checks:
            for backend, place in check.targets:
                name = f"{check.case.name}[{backend}-{place}-{check.format.name}]"
                narrowed = check.with_settings(backends=[backend], places=[place])
                yield CaseItem.from_parent(self, name=name, check=narrowed)
        yield from plugin.tests_for_lost(self, [self.path], checks)


class LostItem(pytest.Item):
    def __init__(self, *, text: str, **rest: Any) -> None:
        super().__init__(**rest)
        self.text = text

    def runtest(self) -> None:
        pytest.fail(self.text, pytrace=False)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.name


class CaseItem(pytest.Item):
    def __init__(self, *, check: Check, **rest: Any) -> None:
        super().__init__(**rest)
        self.check, self.plugin = check, self.config.stash[_PLUGIN]
        self.results: list[Result] = []

    def runtest(self) -> None:
        plugin = self.plugin
        try:
            self.results = results = next(run([self.check], InlineExecutor())).results
        except InputError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        found = plugin.review(results)
        measured = any(result.verdict.measured for result in results)
        text, first = as_text(found), results[0].verdict
        if found.red or found.lost or (first.status is Status.SKIPPED and self._was_asked_for()):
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
        targets = dataclasses.replace(self.check, selection=chosen).targets
        refusals = {(name, at): self.check.worker(name).refusal(at) for name, at in targets}
        missing = unavailable(refusals, chosen.backends, chosen.places)
        return any(each in missing for each in (backend, place, f"{backend} on {place}"))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.check.case.line - 1, self.name
