"""One audit from the command line: plan, run, save, print, exit."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ampcheck._audit.crew import Crew, default_jobs
from ampcheck._audit.outcome import BAD_USAGE, INTERRUPTED, Outcome, outcome_of
from ampcheck._audit.plan import Check, Selection, plan
from ampcheck._cli.progress import progress_of
from ampcheck._errors import InputError, printable
from ampcheck._files import require_writable, write_whole
from ampcheck._reports.findings import print_diagnostics, print_findings, print_totals
from ampcheck._reports.summary import print_summary
from ampcheck._reports.tables import print_tables
from ampcheck._reports.text import make_console
from ampcheck._results import Result, Run, to_json


def audit_and_print(summarise: bool, strict: bool, json_path: Path | None, **chosen: Any) -> None:
    selection = Selection(**chosen)
    checks = plan(selection)
    to_stdout = json_path == Path("-")
    if json_path and not to_stdout:
        require_writable(json_path)
    run, cut_short = audit(selection, checks)
    if to_stdout:
        sys.stdout.write(to_json(run))
    elif json_path and (run.results or run.complete):
        # Saved before anything is printed, because the reader of a pipe may leave early.
        try:
            write_whole(json_path, to_json(run))
        except InputError as error:
            cut_short = Outcome(BAD_USAGE, str(error))

    console = make_console(stderr=to_stdout)
    if run.results:
        (print_summary if summarise else print_tables)(console, run.results)
        print_findings(console, run.results, brief=summarise)
        print_diagnostics(console, run.results)
        print_totals(console, run.results)
    outcome = cut_short or outcome_of(run.results, selection.backends, selection.places, strict)
    if outcome.message:
        said = make_console(stderr=True) if cut_short else console
        said.print(printable(outcome.message), soft_wrap=True)
    sys.exit(outcome.code)


def audit(selection: Selection, checks: Sequence[Check]) -> tuple[Run, Outcome | None]:
    """The results, and what cut the run short if anything did. Results so far are never lost."""
    results: list[Result] = []
    cut_short = None
    # A CI job is cancelled with SIGTERM, which deserves what Ctrl-C gets.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Crew(selection, selection.jobs or default_jobs(len(checks))) as crew:
        try:
            with progress_of(len(checks)) as advance:
                for found in crew.results(checks):
                    results += found
                    advance(f"{found[0].op} {found[0].dtype}")
        except KeyboardInterrupt:
            cut_short = Outcome(INTERRUPTED, "Interrupted: these are the results so far.")
        except InputError as error:
            cut_short = Outcome(BAD_USAGE, str(error))
        finally:
            signal.signal(signal.SIGTERM, previous)
    return Run(crew.environment(), results, complete=cut_short is None), cut_short
