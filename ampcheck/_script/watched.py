"""Runs a script with a watch on PyTorch, from the script's own `import torch` to its end."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

from rich.console import Console

from ampcheck._reports.text import make_console
from ampcheck._script.run import after_import, run_script
from ampcheck._torch import lack_of_pytorch


def has_pytorch(command: str) -> bool:
    """Whether a PyTorch that is new enough is installed. If not, it says so on standard error."""
    if lack := lack_of_pytorch(command):
        print(f'{lack}. Install the extra: pip install ".[torch]"', file=sys.stderr)
    return not lack


def run_watched(
    script: Path, arguments: Sequence[str], watching: Callable[[], AbstractContextManager[None]]
) -> int:
    """Returns the script's exit status. `watching` is called once PyTorch is imported."""
    process, path = os.getpid(), list(sys.path)
    with ExitStack() as running:

        def on_import() -> None:
            # A `yaml.py` beside the script is not ours to import.
            theirs, sys.path = sys.path, path
            try:
                running.enter_context(watching())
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
    """A console on the real standard error, which the script may have sent to a log."""
    with suppress(OSError, ValueError):  # the script may have closed it
        sys.stdout.flush()
    console = make_console(stderr=True)
    console.file = sys.__stderr__ or sys.stderr
    return console
