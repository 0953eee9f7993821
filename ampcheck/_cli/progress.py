"""Progress on standard error: a bar in a terminal, a line now and then in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress

from ampcheck._errors import printable
from ampcheck._reports.text import make_console

_LOG_SECONDS = 15


@contextlib.contextmanager
def progress_of(total: int, noun: str) -> Iterator[Callable[[str], None]]:
    """Yields a function to call after each step, with a word on what that was."""
    console = make_console(stderr=True)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
    )
    task, logged = bar.add_task("", total=total), time.monotonic()

    def advance(what: str) -> None:
        nonlocal logged
        bar.update(task, advance=1, description=printable(what))
        if not console.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
            console.print(f"{bar.tasks[0].completed:.0f}/{total} {noun} done: {printable(what)}")
            logged = time.monotonic()

    with bar if console.is_terminal else contextlib.nullcontext():
        yield advance
