"""Runs a script with a watch on PyTorch, from the script's own `import torch` to its end."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from rich.console import Console

from ampcheck._reports.text import make_console
from ampcheck._script.run import after_import, run_script
from ampcheck._torch import lack_of_pytorch


def has_pytorch(command: str) -> bool:
    """Says on standard error what is missing."""
    if lack := lack_of_pytorch(command):
        print(f'{lack}. Install the extra: pip install ".[torch]"', file=sys.stderr)
    return not lack


def run_watched(
    script: Path, arguments: Sequence[str], start: Callable[[], Callable[[], None]]
) -> int:
    """Returns the script's exit status. `start` begins to watch, and returns what ends that."""
    process, path = os.getpid(), list(sys.path)
    with ExitStack() as running:

        def on_import() -> None:
            # A `yaml.py` beside the script is not ours to import.
            theirs, sys.path = sys.path, path
            try:
                running.callback(start())
            finally:
                sys.path = theirs

        after_import("torch", on_import)
        status = run_script(script, arguments)
        if os.getpid() != process:  # a child that the script forked has nothing to report
            running.pop_all()
            sys.exit(status)
        sys.path = [*path, *sys.path]
    return status


def report_console() -> Console:
    """Standard output is the script's, and it may have sent sys.stderr to a log."""
    with suppress(OSError, ValueError):  # the script may have closed it
        sys.stdout.flush()
    console = make_console(stderr=True)
    console.file = sys.__stderr__ or sys.stderr
    return console
