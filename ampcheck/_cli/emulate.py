"""`ampcheck emulate`."""

import os
import sys

import click

from ampcheck._results.review import Exit


@click.command(
    context_settings={
        "ignore_unknown_options": True,
        "allow_interspersed_args": False,
        "help_option_names": ["--help"],  # a short one would be found inside `-mtorch.utils`
    },
    options_metavar="",
)
@click.argument(
    "arguments",
    nargs=-1,
    required=True,
    type=click.UNPROCESSED,
    metavar="SCRIPT.py | -m MODULE [ARGS]...",
)
def emulate(arguments: tuple[str, ...]) -> None:
    """Run a program with a virtual CUDA device.

    It takes its arguments as `python` does, and exits as the program does. Triton's kernels are
    interpreted, and a fault in one raises at its line. For example:

    \b
        ampcheck emulate -m pytest tests/ -k softmax
    """
    from ampcheck._emulate import environment
    from ampcheck._script.watched import has_pytorch

    if not has_pytorch("emulate"):
        sys.exit(Exit.NOT_MEASURED)
    os.execve(sys.executable, [sys.executable, *arguments], environment(os.environ))
