"""`ampcheck emulate`."""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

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
    from ampcheck._script.watched import has_pytorch

    if not has_pytorch("emulate"):
        sys.exit(Exit.NOT_MEASURED)
    _become_python(arguments, os.environ)


def start_again_emulated(words: Sequence[str], folder: Path, variables: Mapping[str, str]) -> None:
    """Starts a command anew, since libraries look for a GPU as they are imported."""
    os.chdir(folder)
    _become_python([str(Path(__file__).parents[1] / "__main__.py"), *words], variables)


def _become_python(arguments: Sequence[str], variables: Mapping[str, str]) -> None:
    from ampcheck._emulate import environment

    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        with contextlib.suppress(OSError, ValueError):  # a script may have closed it
            stream.flush()
    os.execve(sys.executable, [sys.executable, *arguments], environment(variables))
