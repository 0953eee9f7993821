"""Runs checks on an executor, and gathers their results."""

import dataclasses
import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from ampcheck._audit.calls import tensors_of
from ampcheck._audit.check import Descriptions, Modules, Verdicts, audit_check
from ampcheck._audit.executors import map_unordered
from ampcheck._audit.plan import Check
from ampcheck._audit.selection import Selection
from ampcheck._backends.registry import traits_of
from ampcheck._machine import LIBRARY_DEFAULT, cores
from ampcheck._results import Finding, Reason, Result, Run, Verdict
from ampcheck._results.properties import requiring, with_lost_gradients
from ampcheck._spec.digest import catalogue_digest
from ampcheck._version import __version__

_CHECKS_PER_JOB = 300  # with fewer, another job's start costs more than it saves
_MOST_DEFAULT_JOBS = 8  # each loads the frameworks again


@dataclass(frozen=True)
class Checked:
    position: int  # among the run's checks
    results: list[Result]
    descriptions: Descriptions
    modules: Modules


def run(checks: Sequence[Check], executor: Executor) -> Iterator[Checked]:
    """Each check's results as soon as it has them. Any `concurrent.futures` executor will do."""
    for position, found in map_unordered(executor, audit_check, checks):
        check = checks[position]
        if isinstance(found, Verdict):
            found = dict.fromkeys(check.targets, dict.fromkeys(tensors_of(check), found)), {}, {}
        results = [requiring(each, check.required) for each in _results(check, found[0])]
        yield Checked(position, results, found[1], found[2])


def gather(selection: Selection, done: Iterable[Checked]) -> Run:
    """In the order of the plan, whatever the order in which they finished."""
    results: list[Result] = []
    descriptions: Descriptions = {name: {} for name in selection.backends_to_run}
    for checked in sorted(done, key=lambda each: each.position):
        results += checked.results
        for backend, places in checked.descriptions.items():
            descriptions[backend] = places | descriptions.get(backend, {})
    environment, results = environment_of(selection, descriptions), with_lost_gradients(results)
    results = list(_noting_no_launch(results))
    return Run(environment, results, all_cases=not selection.cases, scopes=selection.scopes)


def _noting_no_launch(results: list[Result]) -> Iterator[Result]:
    """Many functions fall back on PyTorch on the CPU, or in some cases.

    One that uses Triton only in backward, or only in forward, does not.
    """
    launched = [each for each in results if each.verdict.interpreted is not None]
    cases = {(x.op, x.backend, x.place, x.case, x.dtype) for x in launched}
    tensors = {(x.op, x.backend, x.place, x.tensor) for x in launched}
    kernels = {each[:3] for each in tensors}
    for result in results:
        kernel, said = (result.op, result.backend, result.place), None
        is_missed = result.verdict.measured and traits_of(result.backend).launches_triton
        if kernel in kernels:
            is_missed &= (*kernel, result.case, result.dtype) not in cases
            is_missed &= (*kernel, result.tensor) in tensors
            said = f"The case {result.case} launched no Triton kernel, so it judges PyTorch code."
        if is_missed:
            verdict = result.verdict.plus(Finding(Reason.NO_TRITON_KERNEL, said=said))
            result = dataclasses.replace(result, verdict=verdict)
        yield result


def choose_jobs(selection: Selection, checks: Sequence[Check]) -> tuple[Selection, list[Check]]:
    """Sets the number of jobs, and gives each no more threads than it has cores."""
    wanted, threads = {check.threads for check in checks}, selection.threads
    room = 1 if LIBRARY_DEFAULT in wanted else cores() // max(wanted, default=1)
    jobs = selection.jobs or max(1, min(room, _MOST_DEFAULT_JOBS, len(checks) // _CHECKS_PER_JOB))
    if (jobs > 1 or selection.scheduler) and threads is None and LIBRARY_DEFAULT in wanted:
        threads = 1
    checks = [check.with_settings(jobs=jobs, threads=threads) for check in checks]
    return dataclasses.replace(selection, jobs=jobs, threads=threads), checks


def _results(check: Check, verdicts: Verdicts) -> list[Result]:
    code, source = check.kernel or check.kernel_grad, check.source
    commands = {target: check.command(*target) for target in verdicts}
    setups = {target: check.setup(*target) for target in verdicts}
    return [
        Result(
            *(check.spec.op, check.case.name, *target, check.format.name),
            tensor=tensor,
            verdict=verdict,
            kernel=str(code) if code else None,
            coverage="exhaustive" if check.exhaustive else "sampled",
            length=check.case.length,
            source=source,
            command=commands[target],
            captured=check.case.origin,
            setup=setups[target],
            inputs=check.inputs if verdict.is_finding else (),
        )
        for target, tensors in verdicts.items()
        for tensor, verdict in tensors.items()
    ]


def environment_of(selection: Selection, descriptions: Descriptions) -> dict[str, Any]:
    return {
        "ampcheck": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
        "numpy": version("numpy"),
        "ml_dtypes": version("ml_dtypes"),
        "catalogue": catalogue_digest(),
        "seed": selection.seed,
        "threads": "auto" if selection.threads is None else selection.threads,
        "backends": descriptions,
    }
