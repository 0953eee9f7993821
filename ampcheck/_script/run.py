"""Runs a script in this process as `python SCRIPT ARGS` would."""

import importlib.machinery
import importlib.util
import os
import signal
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ampcheck._results.review import Exit


class EndScript(BaseException):
    """Ends the script as a success. Its `except Exception` does not catch this."""


def run_script(path: Path, arguments: Sequence[str]) -> int:
    """Returns the exit status."""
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


def after_import(name: str, then: Callable[[], None]) -> None:
    """Waits for the script's own import, before which it may set OMP_NUM_THREADS and the like."""
    if name in sys.modules:
        then()
        return

    class Loader(importlib.machinery.SourceFileLoader):
        def exec_module(self, module: types.ModuleType) -> None:
            super().exec_module(module)
            sys.meta_path.remove(finder)
            then()

    class Finder:
        def find_spec(self, wanted: str, path: Any, target: Any = None) -> Any:
            if wanted == name and found and found.origin:
                loader = Loader(name, found.origin)
                return importlib.util.spec_from_file_location(name, found.origin, loader=loader)
            return None

    found, finder = importlib.util.find_spec(name), Finder()
    sys.meta_path.insert(0, finder)
