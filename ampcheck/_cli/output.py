"""A command's output files and last words. An output that fails must not cost the others."""

import contextlib
import io
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

from rich.console import Console

from ampcheck._errors import InputError, printable
from ampcheck._files import is_stream, require_apart, require_writable, rescue_copy, write_whole
from ampcheck._reports.findings import print_baseline, print_diagnostics, print_findings, totals
from ampcheck._reports.github import annotating
from ampcheck._reports.properties import interpreted_lines, property_lines
from ampcheck._reports.summary import print_summary
from ampcheck._reports.tables import print_ranking, print_tables
from ampcheck._reports.text import make_console, print_wrapped
from ampcheck._results import Run
from ampcheck._results.file import to_json
from ampcheck._results.review import Exit, Outcome, Review

STDOUT = Path("-")


def require_outputs(written: Iterable[Path | None], read: Iterable[Path | None] = ()) -> None:
    """Refuses before the run what would go wrong after it."""
    paths = list(filter(None, written))
    require_apart(paths, read)
    for path in paths:
        if path != STDOUT:
            require_writable(path)


def save(path: Path, text: str, rescue: bool = False) -> Outcome | None:
    """Writes a file, and returns what went wrong. With `rescue`, a copy then goes elsewhere."""
    try:
        _to_stdout(text) if path == STDOUT else write_whole(path, text)
    except InputError as error:
        return unsaved(error, text if rescue else None)
    return None


def unsaved(error: InputError, results: str | None = None) -> Outcome:
    """The outcome of a file that was not written. The results then go elsewhere."""
    copy = rescue_copy(results, ".json") if results else None
    message = f"{str(error).removesuffix('.')}. The results are in {copy}." if copy else str(error)
    return Outcome(Exit.BAD_USAGE, message, is_error=True)


def save_results(path: Path | None, run: Run) -> Outcome | None:
    """Writes the JSON. Call it before printing, because the reader of a pipe may leave early."""
    return save(path, to_json(run), True) if path and (run.results or run.complete) else None


def autosave(
    path: Path | None, write: Callable[[Path], None], seconds: float
) -> Callable[[], None]:
    """A function to call after each step. It saves now and then, in case the process is killed."""
    last = time.monotonic()

    def save_if_due() -> None:
        nonlocal last
        is_due = time.monotonic() - last > seconds
        if path and path != STDOUT and is_due and not is_stream(path):
            with contextlib.suppress(InputError):  # the final save will say so
                write(path)
            last = time.monotonic()

    return save_if_due


def finish(
    review: Review,
    outcome: Outcome,
    json_path: Path | None,
    brief: bool,
    wrote: Path | None = None,
    notes: Iterable[str] = (),
) -> NoReturn:
    console = make_console(stderr=json_path == STDOUT)
    with annotating(console, review):
        _print_review(console, review, brief)
        for note in notes:
            print_wrapped(console, note, "")
        if wrote and not outcome.code:
            console.print(printable(f"Wrote {wrote}."), soft_wrap=True)
        if outcome.message:
            said = make_console(stderr=True) if outcome.is_error else console
            said.print(printable(outcome.message), soft_wrap=True)
    sys.exit(outcome.code)


def _to_stdout(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # the reader has all that it wants
    except OSError as error:
        sys.stdout = io.StringIO()  # or Python would try again as it exits
        raise InputError(f"cannot write the output: {error.strerror}") from None


def _print_review(console: Console, review: Review, brief: bool) -> None:
    if results := review.run.results:
        (print_summary if brief else print_tables)(console, results)
        print_findings(console, review, brief)
        print_diagnostics(console, results)
        print_ranking(console, results)
        for line in interpreted_lines(results) + property_lines(results):
            print_wrapped(console, line, "")
        console.print(totals(results))
    if review.has_baseline:
        print_baseline(console, review)
