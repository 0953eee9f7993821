"""Runs the sweeps of a command, saves them as they go, and concludes."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import click

from ampcheck._audit.crew import crew_for
from ampcheck._audit.outcome import FINDINGS, INTERRUPTED, NOT_MEASURED, OK, Outcome
from ampcheck._audit.plan import Selection
from ampcheck._cli.audit import interruptible
from ampcheck._cli.progress import progress_of
from ampcheck._cli.saving import STDOUT, saving
from ampcheck._errors import InputError, printable
from ampcheck._files import require_writable, write_whole
from ampcheck._machine import cores, usual_threads
from ampcheck._reports.sweep import print_sweep
from ampcheck._reports.text import make_console
from ampcheck._results import Status, Verdict
from ampcheck._sweep.file import read_sweeps, to_json, updated
from ampcheck._sweep.plan import changed, resumed, sweeps_for
from ampcheck._sweep.record import SLABS, Finding, Found, Sweep
from ampcheck._sweep.slab import Slab
from ampcheck._usercode import CodeRef

_SAVE_SECONDS = 1
_MOST_DEFAULT_JOBS = 16  # each loads the framework again


def perform_sweeps(op: str, chosen: Selection, path: Path, restart: bool, strict: bool) -> NoReturn:
    kernel = CodeRef.parse(str(chosen.kernel), Path.cwd()) if chosen.kernel else None
    sweeps = sweeps_for(op, chosen, kernel)
    if path == STDOUT:
        raise InputError("a sweep keeps its progress in --json, which must name a file")
    require_writable(path)
    saved = read_sweeps(path)
    sweeps = sweeps if restart else [resumed(each, saved, path) for each in sweeps]
    threads = usual_threads(is_users_kernel=False) if chosen.threads is None else chosen.threads
    jobs = chosen.jobs or max(1, min(cores() // (threads or cores()), _MOST_DEFAULT_JOBS))
    selection = dataclasses.replace(chosen, threads=threads, jobs=jobs)

    def text() -> str:
        return to_json(updated(read_sweeps(path), sweeps))  # another command may share the file

    with interruptible() as ending:
        last_save = time.monotonic()
        for position, sweep in enumerate(sweeps):
            for sweeps[position] in _progress(sweep, selection, kernel, path):
                if time.monotonic() - last_save > _SAVE_SECONDS:
                    with contextlib.suppress(InputError):  # the last save will say so
                        write_whole(path, text())
                    last_save = time.monotonic()
    if not ending.cut_short:
        sweeps = [dataclasses.replace(each, in_progress=not each.is_complete) for each in sweeps]
    trouble = saving(path, text(), rescue=True)
    console = make_console()
    for sweep in sweeps if not ending.cut_short or ending.cut_short.code == INTERRUPTED else ():
        print_sweep(console, sweep)
    outcome = trouble or ending.cut_short or _outcome(sweeps, strict)
    if outcome.code == INTERRUPTED:
        outcome = Outcome(INTERRUPTED, f"Interrupted. The same command goes on from {path}.")
    click.echo(
        printable(outcome.message or f"Wrote {path}."), err=bool(trouble or ending.cut_short)
    )
    sys.exit(outcome.code)


def _progress(
    sweep: Sweep, selection: Selection, kernel: CodeRef | None, path: Path
) -> Iterator[Sweep]:
    """The sweep after each further slab."""
    blank = dataclasses.replace(sweep, found=Found())
    own = dataclasses.replace(selection, backends=[sweep.backend])
    slabs = [Slab(own, blank, kernel, n) for n in range(SLABS) if n not in sweep.found.slabs]
    if sweep.found.slabs:
        click.echo(f"Resuming {sweep.dtype} with {len(slabs)} of {SLABS} parts to go.", err=True)
    # With nothing to go, one part runs again, to show that the library is still the same.
    slabs = slabs or [Slab(own, blank, kernel, 0)]
    with crew_for(own, [sweep.place]) as crew, progress_of(len(slabs), "parts") as advance:
        for _, found in crew.done(slabs):
            if isinstance(found, Verdict):
                yield dataclasses.replace(sweep, stopped_by=Finding.of(found))
                return
            library = crew.descriptions[sweep.backend][sweep.place]
            if sweep.library and sweep.library != library:
                raise changed(f"{sweep.backend}'s version, device or threads", path)
            if not sweep.is_complete:
                yield (sweep := dataclasses.replace(sweep, library=library).plus(found))
            advance(f"{sweep.op} {sweep.dtype}")


def _outcome(sweeps: Sequence[Sweep], strict: bool) -> Outcome:
    findings = (
        each for sweep in sweeps for each in (sweep.found.finding, sweep.stopped_by) if each
    )
    statuses = {each.status for each in findings if each.reason != "other_place"}
    if statuses & {Status.FAIL, Status.ERROR}:
        return Outcome(FINDINGS)
    if Status.SKIPPED in statuses:
        return Outcome(NOT_MEASURED, "A place or backend that was asked for is not available.")
    if strict and statuses:
        return Outcome(FINDINGS, "With --strict, warn and unsupported count as failures.")
    if not any(sweep.is_complete for sweep in sweeps):
        return Outcome(NOT_MEASURED, "Nothing was measured.")
    return Outcome(OK)
