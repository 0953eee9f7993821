"""Runs a sweep's slabs, and states what it found as results."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from ampcheck._audit.executors import executor_for, map_unordered
from ampcheck._audit.selection import Selection
from ampcheck._imports import changed
from ampcheck._machine import cores, usual_threads
from ampcheck._results import Reason, Result, Run, Status, Verdict
from ampcheck._sweep.plan import changed_error
from ampcheck._sweep.record import Finding, Found, Sweep
from ampcheck._sweep.slab import Slab
from ampcheck._tensors import OUT
from ampcheck._usercode import CodeRef

_MOST_DEFAULT_JOBS = 16  # each loads the framework again


def run_sweep(
    sweep: Sweep, chosen: Selection, kernel: CodeRef | None, path: Path
) -> Iterator[Sweep]:
    """The sweep after each further slab. `path` is where its earlier slabs came from."""
    threads = usual_threads(is_users_kernel=False) if chosen.threads is None else chosen.threads
    jobs = chosen.jobs or max(1, min(cores() // (threads or cores()), _MOST_DEFAULT_JOBS))
    selection = dataclasses.replace(chosen, threads=threads, jobs=jobs)
    # With nothing to go, one slab runs again, to show that the library is still the same.
    numbers = [n for n in range(sweep.slabs) if n not in sweep.found.slabs] or [0]
    slabs = [Slab(selection, dataclasses.replace(sweep, found=Found()), kernel, n) for n in numbers]
    with executor_for(selection, [sweep.place]) as executor:
        for _, reply in map_unordered(executor, Slab.run, slabs):
            if isinstance(reply, Verdict):
                yield dataclasses.replace(sweep, stopped_by=Finding.of(reply))
                return
            found, library, modules = reply
            if sweep.library and sweep.library != library:
                raise changed_error(f"{sweep.backend}'s version, device or threads", path)
            if names := changed(sweep.modules, modules):
                raise changed_error(f"The module {names[0]}", path)
            if not sweep.is_complete:
                sweep = dataclasses.replace(sweep, library=library, modules=sweep.modules | modules)
                yield (sweep := sweep.plus(found))


def as_run(sweeps: Sequence[Sweep]) -> Run:
    """So that the gate judges sweeps as it does any other results."""
    results = []
    for sweep in sweeps:
        found = {"all": sweep.found.finding, "stopped": sweep.stopped_by}
        verdicts = {
            case: Verdict.of(Reason.of(each.reason or "", each.status), each.detail or "")
            for case, each in found.items()
            if each
        }
        if sweep.is_complete:
            verdicts.setdefault("all", Verdict())
        elif "all" in verdicts and verdicts["all"].status is Status.WARN:
            del verdicts["all"]  # a warning on some of the pairs is no measurement of all
        where = sweep.backend, sweep.place, sweep.dtype, OUT
        results += [Result(sweep.op, case, *where, each) for case, each in verdicts.items()]
    return Run({}, results)
