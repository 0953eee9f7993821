"""`ampcheck run` and `ampcheck report`."""

from typing import Any

import click

from ampcheck._cli.options import audit_options


@click.command()
@audit_options
def run(**options: Any) -> None:
    """Audit ops and print each case's errors.

    With no argument, every spec runs. Exit 0: something was measured and nothing failed. 1: a fail
    or an error. 2: bad usage or a bad spec. 3: nothing was measured, or a place or backend that you
    named is not available.
    """
    from ampcheck._cli.perform import audit_and_print

    audit_and_print(summarise=False, **options)


@click.command()
@audit_options
def report(**options: Any) -> None:
    """Audit everything and summarise it, for CI.

    The selection and the exit codes are those of `run`.
    """
    from ampcheck._cli.perform import audit_and_print

    audit_and_print(summarise=True, **options)
