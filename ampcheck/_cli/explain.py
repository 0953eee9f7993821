"""`ampcheck explain`."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ampcheck._cli import options
from ampcheck._cli.compare import OF_A_BATCH, compare
from ampcheck._errors import printable
from ampcheck._files import require_apart, require_reproducer

_script = click.option(
    "--script", type=options.FILE, metavar="FILE.py", help="Write a standalone reproducer."
)


@click.command(params=[x for x in compare.params if x.name not in ("json_path", *OF_A_BATCH)])
@_script
def explain_files(script: Path | None, **chosen: Any) -> None:
    """Find the cause of the worst finding of `ampcheck compare`, and its smallest input."""

    def then(run: Any, plans: Any) -> None:
        from ampcheck._explain.comparison.report import explained

        with contextlib.redirect_stdout(sys.stderr):  # the problem may print
            found = explained(run, plans, script, chosen["strict"])
        if run.environment["sizes"]["judged"] and run.environment["notes"]:
            click.echo(printable(run.environment["notes"][0]), err=True)
        click.echo(found.text)
        sys.exit(found.code)

    if script:
        require_reproducer(script, [chosen["problem"], chosen["solution"]])
    assert compare.callback
    compare.callback(then=then, **chosen)


def names_files(words: Sequence[str]) -> bool:
    """Whether these arguments of `explain` are a problem's files, and so for `explain_files`."""
    pairs, takes_code = itertools.pairwise(["", *words]), ("--script", "--kernel", "--kernel-grad")
    return any(
        x.endswith(".py") and x[0] != "-" and before not in takes_code for before, x in pairs
    )


@click.command()
@click.argument("names", nargs=-1, metavar="[RESULT_ID] [OP | SPEC.yaml | DIR]...")
@options.selection
@_script
def explain(script: Path | None, **chosen: Any) -> None:
    """Find the cause of a finding, and its smallest input.

    It explains the result with the id that you give, or the worst finding of the selection. Exit 0:
    it is explained, or there is none. 1: the script does not reproduce it. 2 and 3: as for `run`.

    `ampcheck explain PROBLEM.py SOLUTION.py` explains a comparison, with the options of `compare`.
    """
    from ampcheck._audit.plan import files_read
    from ampcheck._audit.run import choose_jobs
    from ampcheck._audit.selection import Selection
    from ampcheck._cli.collect import collect
    from ampcheck._explain import target
    from ampcheck._explain.report import explain_result
    from ampcheck._explain.script import require_script
    from ampcheck._gate.outcome import outcome_of
    from ampcheck._gate.review import review
    from ampcheck._reports.findings import print_diagnostics, totals
    from ampcheck._reports.text import make_console

    selection, checks, tensor = target.checks_for(Selection(**chosen))
    if script:
        require_apart([script], files_read(selection, checks))
        require_script(script, checks)
    selection, checks = choose_jobs(selection, checks)  # so that experiments get the same threads
    run, cut_short = collect(selection, checks)
    if cut_short:
        click.echo(printable(str(cut_short.message)), err=True)
        sys.exit(cut_short.code)
    results = target.chosen(run.results, tensor)
    if result := target.worst_finding(results):
        check = next(x for x in checks if x.key == (result.op, result.case, result.dtype))
        sys.exit(explain_result(result, check, script))
    console = make_console()
    print_diagnostics(console, results)
    console.print(totals(results))
    found = review(dataclasses.replace(run, results=results), None, False)
    outcome = outcome_of(found, selection.backends, selection.places)
    console.print(outcome.message or "There is no finding to explain.")
    sys.exit(outcome.code)
