"""`ampcheck sweep`."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

import click

from ampcheck._cli import options
from ampcheck._errors import InputError, printable
from ampcheck._files import is_stream
from ampcheck._results.review import Exit
from ampcheck._usercode import CodeRef


@click.command()
@click.argument("op")
@options.targets
@options.execution
@options.strict
@click.option(
    "--json",
    "path",
    type=options.FILE,
    help="Where progress and results are kept. Default: sweep-OP.json",
)
@click.option("--restart", is_flag=True, help="Drop the saved progress.")
def sweep(op: str, path: Path | None, restart: bool, strict: bool, **chosen: Any) -> None:
    """Check a binary op on all 2³² pairs of 16-bit inputs.

    It runs forward only, on the CPU and on every core unless you say otherwise. After an interrupt,
    the same command goes on where it stopped. The exit codes are those of `run`.
    """
    from ampcheck._audit.selection import Selection
    from ampcheck._cli.collect import interruptibly
    from ampcheck._cli.output import STDOUT, autosave, require_outputs, unsaved
    from ampcheck._cli.progress import progress_of
    from ampcheck._gate.outcome import outcome_of
    from ampcheck._gate.review import review
    from ampcheck._reports.text import make_console
    from ampcheck._sweep.file import merge_into, read_sweeps, to_json
    from ampcheck._sweep.plan import resumed, sweeps_for
    from ampcheck._sweep.report import print_sweep
    from ampcheck._sweep.run import as_run, run_sweep

    selection, file = Selection(**chosen), path or Path(f"sweep-{op}.json")
    kernel = CodeRef.parse(chosen["kernel"], Path.cwd()) if chosen["kernel"] else None
    sweeps = sweeps_for(op, selection, kernel)
    if file == STDOUT:
        raise InputError("a sweep keeps its progress in --json, which must name a file")
    require_outputs([file])
    saved = read_sweeps(file)
    sweeps = sweeps if restart else [resumed(each, saved, file) for each in sweeps]

    # From the first moment, an earlier result must not pass for this command's.
    if not is_stream(file):
        merge_into(file, sweeps)
    save_progress = autosave(file, lambda path: merge_into(path, sweeps), seconds=1)

    def work() -> None:
        for position, begun in enumerate(sweeps):
            if (left := begun.slabs - len(begun.found.slabs)) < begun.slabs:
                message = f"Resuming {begun.dtype} with {left} of {begun.slabs} parts to go."
                click.echo(message, err=True)
            with progress_of(left, "parts") as advance:
                for sweeps[position] in run_sweep(begun, selection, kernel, file):
                    advance(f"{op} {begun.dtype}")
                    save_progress()

    if not (cut_short := interruptibly(work)):
        sweeps = [dataclasses.replace(each, in_progress=not each.is_complete) for each in sweeps]
    elif cut_short.code is Exit.INTERRUPTED:
        message = f"Interrupted. The same command goes on from {file}."
        cut_short = dataclasses.replace(cut_short, message=message)
    try:
        merge_into(file, sweeps)
        trouble = None
    except InputError as error:
        trouble = unsaved(error, to_json(sweeps))
    for each in () if cut_short and cut_short.code is Exit.BAD_USAGE else sweeps:
        print_sweep(make_console(), each)
    found = review(as_run(sweeps), None, strict)
    outcome = trouble or cut_short or outcome_of(found, selection.backends, selection.places)
    click.echo(printable(outcome.message or f"Wrote {file}."), err=outcome.is_error)
    sys.exit(outcome.code)
