"""The pytest plugin under `ampcheck emulate`. A test that needs a real GPU is a counted skip."""

import collections
import re
from collections.abc import Generator
from typing import Any

import pytest

from ampcheck._api.types import AuditError
from ampcheck._emulation import CANNOT, EAGERLY, LEFT_OUT, CannotEmulate, causes_of

_BEFORE = pytest.StashKey[int]()  # how many refusals there were when the test began
_CAUGHT = "a fault ended a launch, and the error was caught"
# How libraries say that they went to CUDA's driver themselves, and found none.
_NO_DRIVER = re.compile(
    r"(cudaError|CUDA_ERROR_)(InsufficientDriver|NoDevice|NO_DEVICE)|libcuda\.so|no NVIDIA driver"
    r"|CUDA driver version is insufficient|have NCCL built in|NCCL is only supported with GPUs"
)


def pytest_report_header() -> str:
    return "ampcheck: the CUDA device is emulated"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
    report = yield
    cause = _cause_of(call.excinfo.value) if call.excinfo else None
    # A test that caught the refusal has not run what it tests. Its other failures still count.
    is_wrong = report.failed and not (call.excinfo and _found_nothing(call.excinfo.value))
    caught = [] if is_wrong else LEFT_OUT.causes[item.stash.get(_BEFORE, 0) :]
    if (cause or caught) and (call.when == "call" or cause):
        _skip(report, item.path, item.location[1], cause or caught[0])
        del LEFT_OUT.causes[item.stash.get(_BEFORE, 0) :]
    if call.when == "call":
        counts = {EAGERLY: LEFT_OUT.eager_calls, _CAUGHT: LEFT_OUT.faults}
        report.ampcheck_doubts = [doubt for doubt, count in counts.items() if count]
        LEFT_OUT.eager_calls = LEFT_OUT.faults = 0
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    item.stash[_BEFORE] = len(LEFT_OUT.causes)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    before = len(LEFT_OUT.causes)
    report = yield
    error = report.call.excinfo if report.failed else None
    cause = _cause_of(error.value) if error else next(iter(LEFT_OUT.causes[before:]), None)
    if cause and isinstance(collector, pytest.Module):
        _skip(report, collector.path, 0, cause)
        report.result = []
        del LEFT_OUT.causes[before:]
    return report


def pytest_terminal_summary(terminalreporter: Any) -> None:
    stats = terminalreporter.stats
    reasons = (each.longrepr[2] for each in stats.get("skipped", ()))
    causes = collections.Counter(x.removeprefix(CANNOT) for x in reasons if x.startswith(CANNOT))
    passed = stats.get("passed", ())
    doubts = collections.Counter(x for each in passed for x in getattr(each, "ampcheck_doubts", ()))
    if causes or doubts:
        terminalreporter.section("not emulated", yellow=True)
    for cause, count in causes.most_common():
        terminalreporter.line(f"{count} skipped: {cause}")
    for doubt, count in doubts.most_common():
        terminalreporter.line(f"{count} passed, in which {doubt}")


def _cause_of(raised: BaseException) -> str | None:
    """What could not be emulated, if that is why this was raised."""
    for error in causes_of(raised):
        if isinstance(error, CannotEmulate):
            return error.cause
        if not isinstance(error, AssertionError) and (found := _NO_DRIVER.search(str(error))):
            return f"a library that calls CUDA itself ({type(error).__name__}: {found[0]})"
    return None


def _found_nothing(error: BaseException) -> bool:
    """Whether it is from one of our audits, and says only that too little could be measured."""
    rows = error.results if isinstance(error, AuditError) else ()
    return bool(rows) and all(row["status"] not in ("fail", "error", "warn") for row in rows)


def _skip(report: Any, file: object, line: int | None, cause: str) -> None:
    report.outcome, report.longrepr = "skipped", (str(file), (line or 0) + 1, CANNOT + cause)
    vars(report).pop("wasxfail", None)
