"""Runs a script with a watch on PyTorch, from the script's own `import torch` to its end."""

import importlib.machinery
import importlib.util
import os
import signal
import sys
import types
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from ampcheck._reports.text import make_console
from ampcheck._results.review import Exit
from ampcheck._torch import lack_of_pytorch


def has_pytorch(command: str) -> bool:
    """Whether a PyTorch that is new enough is installed. If not, it says so on standard error."""
    if lack := lack_of_pytorch(command):
        print(f'{lack}. Install the extra: pip install ".[torch]"', file=sys.stderr)
    return not lack


def run_watched(script: Path, arguments: Sequence[str], watch: str, *given: Any) -> int:
    """Returns the script's exit status. It runs under `watching(*given)` of the module `watch`.

    That module imports PyTorch, so it is loaded only once the script has done so.
    """
    process, path = os.getpid(), list(sys.path)
    with ExitStack() as running:

        def on_import() -> None:
            # A `yaml.py` beside the script is not ours to import.
            theirs, sys.path = sys.path, path
            try:
                running.enter_context(importlib.import_module(watch).watching(*given))
            finally:
                sys.path = theirs

        _after_import("torch", on_import)
        status = _run_script(script, arguments)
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


class EndScript(BaseException):
    """Ends the script as a success. Its `except Exception` does not catch this."""


def _run_script(path: Path, arguments: Sequence[str]) -> int:
    """Runs it in this process as `python SCRIPT ARGS` would, and returns the exit status."""
    file = str(path.absolute())
    main = types.ModuleType("__main__")
    main.__file__ = file
    sys.modules["__main__"] = main
    sys.argv = [str(path), *arguments]
    # Python has put ampcheck's own folder, or the working one, where the script's belongs.
    if not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent)
    # SIGTERM must not lose what was seen. Forked workers get the default handler back.
    signal.signal(signal.SIGTERM, _terminated)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_restore_sigterm)
    try:
        exec(compile(path.read_bytes(), file, "exec", dont_inherit=True), vars(main))
    except EndScript:
        pass
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        trace = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return Exit.INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    finally:
        _restore_sigterm()
    return 0


def _terminated(number: int, _: Any) -> None:
    sys.exit(128 + number)


def _restore_sigterm() -> None:
    if signal.getsignal(signal.SIGTERM) is _terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _after_import(name: str, then: Callable[[], None]) -> None:
    """Waits for the script's own import, before which it may set OMP_NUM_THREADS and the like."""
    if name in sys.modules:
        then()
        return

    class Hook(importlib.machinery.SourceFileLoader):
        def find_spec(self, wanted: str, path: Any, target: Any = None) -> Any:
            if wanted == name:
                return importlib.util.spec_from_file_location(name, self.path, loader=self)
            return None

        def exec_module(self, module: types.ModuleType) -> None:
            super().exec_module(module)
            sys.meta_path.remove(self)
            then()

    if (found := importlib.util.find_spec(name)) and found.origin:
        sys.meta_path.insert(0, Hook(name, found.origin))
