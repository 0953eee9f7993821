"""`ampcheck explain`."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ampcheck._cli import options
from ampcheck._errors import InputError, printable

if TYPE_CHECKING:
    from ampcheck._audit.plan import Check, Selection
    from ampcheck._results import Result


@click.command()
@options.selection_options("[RESULT_ID] [OP | SPEC.yaml | DIR]...")
@click.option(
    "--script",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.py",
    help="Write a standalone reproducer.",
)
def explain(script: Path | None, **chosen: Any) -> None:
    """Find the cause of a finding, and its smallest input.

    It explains the result with the id that you give, or the worst finding of the selection. Exit 0:
    it is explained, or there is none. 1: the script does not reproduce it. 2 and 3: as for `run`.
    """
    from ampcheck._audit.crew import staffed
    from ampcheck._audit.outcome import outcome_of
    from ampcheck._audit.plan import Selection
    from ampcheck._cli.audit import audit
    from ampcheck._explain import target
    from ampcheck._gate.review import review
    from ampcheck._reports.findings import print_diagnostics, totals
    from ampcheck._reports.text import make_console

    selection, checks, tensor = target.checks_for(Selection(**chosen))
    if script:
        _require_script(script, selection, checks)
    run, cut_short = audit(selection, checks)
    if cut_short:
        click.echo(printable(str(cut_short.message)), err=True)
        sys.exit(cut_short.code)
    results = target.chosen(run.results, tensor)
    if result := target.worst_finding(results):
        key = result.op, result.case, result.dtype
        check = next(each for each in checks if each.key == key)
        check = check.with_threads(staffed(selection, checks).threads)  # as it ran
        sys.exit(_explain(result, check, script))
    console = make_console()
    print_diagnostics(console, results)
    console.print(totals(results))
    found = review(dataclasses.replace(run, results=results), None, False)
    outcome = outcome_of(found, selection.backends, selection.places)
    console.print(outcome.message or "There is no finding to explain.")
    sys.exit(outcome.code)


def _require_script(path: Path, selection: "Selection", checks: "list[Check]") -> None:
    from ampcheck._explain.script import require_scriptable
    from ampcheck._files import require_writable

    code = [each for c in checks for each in (c.kernel, c.kernel_grad, c.spec.reference) if each]
    sources = {Path(each.module) for each in code} | {check.spec.path for check in checks}
    if path.resolve() in {each.resolve() for each in sources}:
        raise InputError(f"{path} is part of what is audited, and would be overwritten")
    for backend in selection.backends or ["builtin"]:
        require_scriptable(backend, "cpu", any(c.kernel or c.kernel_grad for c in checks))
    require_writable(path)


def _explain(result: "Result", check: "Check", script: Path | None) -> int:
    from ampcheck._explain.explanation import explained, recurrence
    from ampcheck._explain.script import failure_to_reproduce, script_for
    from ampcheck._files import write_whole
    from ampcheck._reports.explanation import print_explanation
    from ampcheck._reports.text import make_console, print_wrapped

    console = make_console()
    with recurrence(result, check) as finding:
        if finding is None:
            print_wrapped(
                console, f"{result.verdict.status} {result.id}: {result.verdict.detail}", ""
            )
            print_wrapped(console, "It did not come back in further runs, so no experiment ran.")
            return int(bool(script))
        click.echo(printable(f"Experimenting on {result.id}"), err=True)
        found = explained(finding)
        print_explanation(console, result, found)
        if not script:
            return 0
        write_whole(script, script_for(found.smallest, result.id, script, found.varies))
        failure = failure_to_reproduce(script, found.smallest)
    outcome = f"but it does not show the fault: {failure}" if failure else "and it shows the fault"
    console.print()
    print_wrapped(console, f"Wrote {script} and ran it, {outcome}.", "")
    return int(bool(failure))
