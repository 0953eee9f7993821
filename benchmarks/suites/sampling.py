"""A pytest plugin that runs a seeded sample of a suite, within limits of time and memory."""

import collections
import gc
import hashlib
import importlib
import json
import os
import resource
import signal
import time

import psutil
import pytest

SECONDS = 3  # of the CPU, for each test
BYTES = 1 << 30  # that a test may allocate
OVER_A_LIMIT = (
    "over the time limit",
    "can't allocate memory",
    "Unable to allocate",
    "MemoryError",
    "std::bad_alloc",
)

settings = json.loads(os.environ["AMPCHECK_SUITE"])


class TooSlow(pytest.fail.Exception):
    """A test's `except Exception` does not catch this."""


def _note(**fields):
    with open(settings["results"], "a", encoding="utf-8") as file:  # noqa: PTH123
        print(json.dumps(fields), file=file)


def _drawn(name):
    return hashlib.sha256(f"{settings['seed']} {name}".encode()).digest()


def pytest_collectreport(report):
    if report.failed and not report.nodeid.startswith(tuple(settings["left_out"])):
        _note(test=report.nodeid, outcome="failed", said=str(report.longrepr)[-300:])


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Takes one case of each test function, then a second of each, until the sample is full."""
    ours = [each for each in items if not each.nodeid.startswith(tuple(settings["left_out"]))]
    taken, ranks = collections.Counter(), {}
    for item in sorted(ours, key=lambda each: _drawn(each.nodeid)):
        function = item.nodeid.partition("[")[0]
        ranks[item] = taken[function], _drawn(function)
        taken[function] += 1
    sample = set(sorted(ours, key=ranks.get)[: settings["sample"]])
    _note(collected=len(items), left_out=len(items) - len(ours), sampled=len(sample))
    items[:] = [each for each in items if each in sample]
    importlib.import_module("torch._dynamo")  # or some test would pay for it
    gc.freeze()


def _too_slow(*_):
    raise TooSlow("over the time limit", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    usual = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + BYTES, usual[1]))
    signal.signal(signal.SIGPROF, _too_slow)
    signal.setitimer(signal.ITIMER_PROF, SECONDS, 1)
    start = time.process_time()
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, usual)
        item.user_properties.append(("seconds", round(time.process_time() - start, 2)))


def pytest_runtest_logreport(report):
    if report.when != "call" and report.passed:
        return
    outcome, said = report.outcome, ""
    if report.skipped:
        said = report.longrepr[2] if isinstance(report.longrepr, tuple) else "an expected failure"
        outcome = "not emulated" if said.startswith("ampcheck cannot emulate") else "skipped"
    elif report.failed:
        said = getattr(getattr(report.longrepr, "reprcrash", None), "message", str(report.longrepr))
        if any(each in report.longreprtext for each in OVER_A_LIMIT):
            outcome = "too large"
        gc.collect()  # the traceback holds the test's tensors
    _note(test=report.nodeid, outcome=outcome, said=said[:600], **dict(report.user_properties))
