"""`ampcheck capture`."""

import sys
from pathlib import Path
from typing import Any

import click

from ampcheck._cli import options


@click.command()
@options.script_arguments
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The folder for the specs. Other files in it are left alone.",
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier capture in DIR, edits and all.")
@options.number(
    "--max-calls", (1, None), "Record N calls, wait for their gradients, and end the script."
)
@click.option("--keep-running", is_flag=True, help="After --max-calls, let the script finish.")
@options.number("--max-tensor-mb", (0, None), "Store statistics for a float tensor over N MiB.", 8)
@options.number(
    "--max-disk-mb", (0, None), "Store statistics once N MiB of tensors are stored.", 256
)
@click.option("--per-module", is_flag=True, help="Do not merge the calls of different modules.")
@options.max_elements
def capture(
    script: Path, arguments: tuple[str, ...], out: Path, overwrite: bool, **rest: Any
) -> None:
    """Write specs from the ops that a PyTorch script calls.

    The script runs as under `python SCRIPT ARGS`. The exit code is the script's own, or 3 if that
    is 0 and nothing was captured, or the script ran code that could not be watched.
    """
    from ampcheck._capture import session
    from ampcheck._capture.record import Options

    limits = {f"{kind}_bytes": rest.pop(f"max_{kind}_mb") << 20 for kind in ("tensor", "disk")}
    sys.exit(session.capture(script, arguments, out, overwrite, Options(**limits, **rest)))
