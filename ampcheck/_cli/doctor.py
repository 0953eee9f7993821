"""`ampcheck doctor`."""

from typing import Any

import click

from ampcheck._cli import options
from ampcheck._results.review import Exit


@click.command()
@click.argument("ops", nargs=-1, metavar="[OP]...")
@options.backends
@options.places
@options.dtypes
@options.timeout
@click.option(
    "--self-test",
    is_flag=True,
    help="Audit sound and faulty kernels, to see whether the verdicts can be trusted here.",
)
@click.option("--strict", is_flag=True, help="Exit 1 on an error cell or a broken installation.")
def doctor(ops: tuple[str, ...], self_test: bool, strict: bool, **chosen: Any) -> None:
    """Show versions, devices and why a place is unavailable.

    With --backend, also run one small case of each op, to find which dtypes, places and directions
    have a kernel. Exit 3 if a backend or place that you name is not available.

    With --self-test, exit 1 if a verdict is wrong, and 3 if a backend could not be tested.
    """
    from ampcheck._audit.selection import Selection
    from ampcheck._audit.self_test import checks_for, trials_of
    from ampcheck._audit.survey import probes, survey
    from ampcheck._cli.collect import collect
    from ampcheck._gate.outcome import health_of
    from ampcheck._reports.support import print_machine, print_support, print_trials
    from ampcheck._reports.text import make_console, print_wrapped

    selection, console = Selection(ops, **chosen), make_console()
    if self_test and (ops or selection.dtypes):
        raise click.UsageError("--self-test has its own op and dtypes. --backend narrows it.")
    if ops and not selection.backends:
        raise click.UsageError("name a library with --backend to see which ops it supports")
    checks = probes(selection) if selection.backends and not self_test else []
    environment, refusals = survey(selection)
    print_machine(console, environment, refusals)
    ready = [target for target, refusal in refusals.items() if refusal is None]
    run, cut_short = collect(
        selection, checks_for(ready, selection.timeout) if self_test else checks
    )
    if not self_test:
        print_support(console, run.results)
    if cut_short:
        click.echo(cut_short.message, err=True)
        raise SystemExit(cut_short.code)
    trials = {target: trials_of(target, run.results) for target in ready} if self_test else None
    if trials:
        print_trials(console, trials)
    probed = [] if self_test else run.results
    outcome = health_of(refusals, probed, trials, selection.backends, selection.places, strict)
    if outcome.message:
        print_wrapped(console, outcome.message, indent="")
    if outcome.code is not Exit.OK:
        raise SystemExit(outcome.code)
