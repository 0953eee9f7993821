"""`ampcheck sweep`."""

from pathlib import Path
from typing import Any

import click

from ampcheck._cli import options


@click.command()
@click.argument("op")
@options.dtypes
@options.places
@options.backends
@options.kernel
@options.jobs
@options.threads
@options.scheduler
@options.timeout
@options.strict
@click.option(
    "--json",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where progress and results are kept. Default: sweep-OP.json",
)
@click.option("--restart", is_flag=True, help="Drop the saved progress.")
def sweep(op: str, path: Path | None, restart: bool, strict: bool, **chosen: Any) -> None:
    """Check a binary op on all 2³² pairs of 16-bit inputs.

    It runs forward only, on the CPU and on every core unless you say otherwise. After an interrupt,
    the same command goes on where it stopped. The exit codes are those of `run`.
    """
    from ampcheck._audit.plan import Selection
    from ampcheck._cli.sweeping import perform_sweeps

    perform_sweeps(op, Selection(**chosen), path or Path(f"sweep-{op}.json"), restart, strict)
