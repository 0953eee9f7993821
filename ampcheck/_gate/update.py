"""Brings a baseline up to date."""

from collections.abc import Iterable

from ampcheck._errors import InputError
from ampcheck._gate.baseline import entry_for
from ampcheck._gate.coverage import absent, by_check, record_of
from ampcheck._gate.record import FORMAT, Baseline, Entry, Kernels, Measured
from ampcheck._gate.review import only_seed, require_seed, stale, varying_kernels
from ampcheck._machine import LIBRARY_DEFAULT
from ampcheck._results import Run, grouped
from ampcheck._results.review import kernel_of

Kernel = tuple[str, str]  # `op/backend/place/dtype`, and a direction


def updated(run: Run, old: Baseline | None) -> Baseline:
    """The run's findings, with the old notes and with all that the run did not look at."""
    old = old or Baseline(format=FORMAT, seed=only_seed(run.seeds))
    require_seed(run.seeds, old)
    results, checks = run.present, _checks(run, old)
    states: dict[Kernel, bool] = {}  # whether a 16-bit kernel was measured
    for result in results:
        key, ran = kernel_of(result.id), result.verdict.measured and not result.verdict.is_gap
        if ran or result.verdict.is_gap:
            # A few of a kernel's cases do not show that it is gone.
            elsewhere = not run.has_every_case and key[1] in old.measured.get(key[0], [])
            states[key] = states.get(key, elsewhere) or ran
    measured = {key for key, state in states.items() if state}
    unpooled = {
        kernel_of(r.id) for r in results if r.verdict.max_ulp is not None and not r.verdict.noise
    }
    gone = _kernels_in(old.checks) - _kernels_in(checks)
    return old.model_copy(
        update={
            "threads": _threads(run),
            "catalogue": run.catalogue or old.catalogue,
            "findings": _findings(run, old, states),
            "measured": _section(old.measured, {*states, *gone}, measured),
            "unsupported": _section(old.unsupported, states, set(states) - measured),
            "unpooled": _section(old.unpooled, states if run.has_every_case else (), unpooled),
            "outdated": _outdated(run, old),
            "checks": checks,
        }
    )


def _threads(run: Run) -> int | str:
    threads = run.environment.get("threads", LIBRARY_DEFAULT)
    if threads == "auto" or (type(threads) is int and threads >= 0):
        return threads  # type: ignore[no-any-return]
    raise InputError("the results are damaged at environment.threads: it is a number, or auto")


def _findings(run: Run, old: Baseline, states: dict[Kernel, bool]) -> dict[str, Entry]:
    results, gone = run.present, set(stale(run, old))
    findings = {key: entry for key, entry in old.findings.items() if key not in gone}
    # A lucky run does not show that a kernel has stopped varying, unless it passes everywhere.
    lucky = varying_kernels(old) & {kernel_of(r.id) for r in results if r.verdict.is_finding}
    for result in results:
        before, key = findings.pop(result.id, None), kernel_of(result.id)
        if result.verdict.is_finding or (result.verdict.is_gap and states[key]):
            findings[result.id] = entry_for(result, before.note if before else None)
        elif before and before.varies and key in lucky:
            findings[result.id] = before
    return findings


def _checks(run: Run, old: Baseline) -> dict[str, Measured]:
    gone = set(absent(run, old))
    checks = old.checks | {key: record_of(rows) for key, rows in by_check(run.present).items()}
    return {key: each for key, each in checks.items() if each.tensors and key not in gone}


def _kernels_in(checks: dict[str, Measured]) -> set[Kernel]:
    return {kernel_of(f"{key}/{name}") for key, each in checks.items() for name in each.tensors}


def _outdated(run: Run, old: Baseline) -> list[str]:
    """The kernels that have yet to run on all of today's bundled cases."""
    if run.catalogue is None:
        return old.outdated
    kernels = set(old.outdated)
    if run.catalogue != old.catalogue:
        kernels |= {*old.measured, *old.unsupported}
    bundled = _kernels_in({key: each for key, each in old.checks.items() if not each.spec})
    kernels -= dict(_kernels_in(old.checks)).keys() - dict(bundled).keys()
    done = {kernel_of(result.id)[0] for result in run.present if run.has_every_case}
    return sorted(kernels - done)


def _section(old: Kernels, dropped: Iterable[Kernel], added: set[Kernel]) -> dict[str, list[str]]:
    pairs = {(kernel, str(way)) for kernel, ways in old.items() for way in ways} - set(dropped)
    by_kernel = grouped(sorted(pairs | added), lambda pair: pair[0])
    return {kernel: [direction for _, direction in own] for kernel, own in by_kernel.items()}
