"""`ampcheck capture`."""

import sys
from pathlib import Path
from typing import Any

import click

from ampcheck._cli import options

_MEBIBYTES = click.IntRange(0)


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
@click.option(
    "--max-calls",
    type=click.IntRange(1),
    metavar="N",
    help="Record N calls, wait for their gradients, and end the script.",
)
@click.option("--keep-running", is_flag=True, help="After --max-calls, let the script finish.")
@click.option(
    "--max-tensor-mb",
    type=_MEBIBYTES,
    default=8,
    metavar="N",
    help="Store statistics for a float tensor over N MiB. Default: 8",
)
@click.option(
    "--max-disk-mb",
    type=_MEBIBYTES,
    default=256,
    metavar="N",
    help="Store statistics once N MiB of tensors are stored. Default: 256",
)
@click.option("--per-module", is_flag=True, help="Do not merge the calls of different modules.")
@options.max_elements
def capture(
    script: Path,
    arguments: tuple[str, ...],
    out: Path,
    overwrite: bool,
    max_tensor_mb: int,
    max_disk_mb: int,
    **rest: Any,
) -> None:
    """Write specs from the ops that a PyTorch script calls.

    The script runs as under `python SCRIPT ARGS`. The exit code is the script's own, or 3 if that
    is 0 and nothing was captured.
    """
    from ampcheck._capture import session
    from ampcheck._capture.record import Options

    chosen = Options(tensor_bytes=max_tensor_mb << 20, disk_bytes=max_disk_mb << 20, **rest)
    sys.exit(session.capture(script, arguments, out, overwrite, chosen))
