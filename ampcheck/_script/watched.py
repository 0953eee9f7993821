"""Runs a script with a watch on PyTorch, from the script's own `import torch` to its end."""

import atexit
import importlib
import multiprocessing
import os
import sys
import threading
import traceback
import types
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from rich.console import Console

from ampcheck._emulation import CANNOT, LEFT_OUT, NeedsCuda, lacks_cuda
from ampcheck._errors import described
from ampcheck._hooks import after_import, with_path, wrapping
from ampcheck._reports.text import make_console
from ampcheck._results.review import Exit
from ampcheck._script.children import noticing_children
from ampcheck._script.signals import Signals
from ampcheck._torch import lack_of_pytorch

_EARLY_THREAD = (
    "A thread was running before `import torch` ended, and not all threads were watched. "
    "Import PyTorch first."
)
_REPLACED = "The script called os.exec, which would have ended the watch. That program was not run."


def has_pytorch(command: str) -> bool:
    """Whether a PyTorch that is new enough is installed. If not, it says so on standard error."""
    if lack := lack_of_pytorch(command):
        print(f'{lack}. Install the extra: pip install ".[torch]"', file=sys.stderr)
    return not lack


class Watch(NamedTuple):
    """The context `watching(*given)` of a module that is loaded only once PyTorch is."""

    module: str
    given: tuple[Any, ...]
    gaps: set[str]  # gets a sentence on each thing that ran and was not seen


def run_watched(
    script: Path, arguments: Sequence[str], watch: Watch, conclude: Callable[[int], int]
) -> int:
    """Runs the script, and then `conclude` on its exit status, which returns the exit code."""
    run = _Run(watch, conclude)
    with (
        run.signals,
        wrapping("os:_exit", run.exit),
        wrapping("os:execv", run.replace),
        wrapping("os:execve", run.replace),
    ):
        run.start()
        status = _run_script(script, arguments, run)
        if run.is_forked:  # a child that the script forked has nothing to report
            sys.exit(status)
        run.signals.take_over()  # the script may have set handlers of its own
        return run.end(status)


class _Run:
    """One script's run, which ends once: at its last line, or where it leaves Python abruptly."""

    def __init__(self, watch: Watch, conclude: Callable[[int], int]) -> None:
        self._watch, self._conclude, self.signals = watch, conclude, Signals()
        self._process, self._path = os.getpid(), list(sys.path)
        self._others = {*threading.enumerate(), *multiprocessing.active_children()}
        self._watching, self._ending = ExitStack(), threading.Lock()
        self._code: int | None = None

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def start(self) -> None:
        self._watching.enter_context(noticing_children(self._watch.gaps))
        # The script may set OMP_NUM_THREADS and the like before its own import.
        self._watching.enter_context(after_import("torch", self._start_watch))

    def _start_watch(self) -> Any:
        if self.is_forked:
            return ExitStack()
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or self._awaited(threading.enumerate()):
            self._watch.gaps.add(_EARLY_THREAD)
        with with_path(self._path):
            return importlib.import_module(self._watch.module).watching(*self._watch.given)

    def _awaited(self, workers: Sequence[Any]) -> bool:
        """Whether Python would wait at its exit for one of these threads or processes."""
        return any(not (each.daemon or each in self._others) for each in workers)

    def wait(self) -> None:
        """Lets what the script has left running finish under the watch, as Python's exit would."""
        left = [*threading.enumerate(), *multiprocessing.active_children()]
        if not self.is_forked and self._awaited(left):
            # A plain join would wait for ever on the idle workers of a pool.
            vars(threading)["_shutdown"]()
            vars(atexit)["_run_exitfuncs"]()

    def abandon(self) -> None:
        """Ends the watch with no report, and the processes that would outlast this one."""
        self._watching.close()
        for child in {*multiprocessing.active_children()} - self._others:
            child.terminate()

    def end(self, status: int) -> int:
        self.signals.are_held = True
        with self._ending:
            if self._code is None:
                status = self.signals.status or status
                sys.path = [*self._path, *sys.path]
                self._watching.close()
                self._watch.gaps.update(f"{CANNOT}{cause}." for cause in LEFT_OUT.causes)
                self._code = self._conclude(status)
        return self.signals.status or self._code

    def exit(self, exit_: Callable[[int], NoReturn], /, status: int) -> NoReturn:
        """Stands for `os._exit`, which would skip the report and choose the exit code."""
        if self.is_forked:
            exit_(status)
        code: int = Exit.NOT_MEASURED
        try:
            code = self.end(status)
        except BaseException:
            traceback.print_exc()
        finally:
            exit_(code)

    def replace(self, execute: Callable[..., Any], /, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands for `os.exec`. Those of its forms that search the PATH try files in turn."""
        if self.is_forked or not os.access(path, os.X_OK):
            return execute(path, *args, **kwargs)
        self._watch.gaps.add(_REPLACED)
        os._exit(0)


def report_console() -> Console:
    """A console on the real standard error, which the script may have sent to a log."""
    with suppress(OSError, ValueError):  # the script may have closed it
        sys.stdout.flush()
    console = make_console(stderr=True)
    console.file = sys.__stderr__ or sys.stderr
    return console


class EndScript(BaseException):
    """Ends the script as a success. Its `except Exception` does not catch this."""


def _run_script(path: Path, arguments: Sequence[str], run: _Run) -> int:
    """Runs it in this process as `python SCRIPT ARGS` would, and returns the exit status."""
    file = str(path.absolute())
    main = types.ModuleType("__main__")
    main.__file__ = file
    sys.modules["__main__"] = main
    sys.argv = [str(path), *arguments]
    # Python has put ampcheck's own folder, or the working one, where the script's belongs.
    if not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent)
    try:
        try:
            exec(compile(path.read_bytes(), file, "exec", dont_inherit=True), vars(main))
        except SystemExit as stop:
            if stop.code:
                raise
        run.wait()
        run.signals.are_held = True
    except BaseException as error:
        run.signals.are_held = True
        if lacks_cuda(error) and not run.is_forked:
            run.abandon()
            raise NeedsCuda(described(error)) from None
        return _status_of(error)
    return 0


def _status_of(error: BaseException) -> int:
    """The exit status of a script that raised this. It prints what Python would."""
    if isinstance(error, EndScript):
        return 0
    if isinstance(error, SystemExit):
        if isinstance(error.code, int | None):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    trace = error.__traceback__ and error.__traceback__.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
    return Exit.INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
