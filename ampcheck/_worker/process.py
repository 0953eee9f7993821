"""A child process that calls functions. It is spawned: forking would hang PyTorch and JAX."""

import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

from ampcheck._errors import InputError
from ampcheck._machine import KEEP_FREED_MEMORY
from ampcheck._results import Finding, Reason, Verdict
from ampcheck._worker.watchdog import watched
from ampcheck._worker.wire import send

Value = TypeVar("Value")

_DEFAULTS = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX takes most of a GPU from the other backends
    "GLOG_minloglevel": "2",  # Paddle's warnings
}


class Lost(Exception):
    """The process crashed or hung, and is gone."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)  # so that it can be pickled
        self.verdict = Verdict((finding,))


class Process:
    """It starts with the first call, and again with the first call after it is lost."""

    def __init__(
        self, environment: Mapping[str, str], folder: Path | None = None, bf16_as_bits: bool = False
    ) -> None:
        self._environment, self._folder, self._bf16_as_bits = environment, folder, bf16_as_bits
        self._child: subprocess.Popen[bytes] | None = None
        self._watch = contextlib.ExitStack()
        self._thread = ThreadPoolExecutor(1)  # a pipe has no portable timeout
        self._lock, self._closed = threading.Lock(), False

    def send(self, function: Callable[..., Any], *args: Any) -> None:
        """Calls without waiting. If that kills the process, the next `call` says so."""
        self._thread.submit(self._exchange, self._started(), function, *args)

    def call(
        self, function: Callable[..., Value], *args: Any, timeout: float | None = None
    ) -> Value:
        """Raises Lost, or the InputError that the function raised."""
        child = self._started()
        exchange = self._thread.submit(self._exchange, child, function, *args)
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        # A signal that comes just as a wait begins does not end it, so no wait is long.
        while not exchange.done() and (left := end - time.monotonic()) > 0:
            wait([exchange], min(left, 1))
        try:
            reply: Value = exchange.result(0)
        except TimeoutError:
            self.kill()
            raise Lost(Finding.of(Reason.TIMEOUT, seconds=timeout)) from None
        except MemoryError:
            self.kill()  # it is in the middle of a message
            raise Lost(Finding.of(Reason.OUT_OF_MEMORY, who="transfer of the result")) from None
        except (EOFError, OSError, pickle.UnpicklingError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(5)
            self.kill()
            raise Lost(Finding.of(Reason.CRASH, how=_cause(child.wait()))) from None
        if isinstance(reply, InputError):
            raise reply
        return reply

    def close(self) -> None:
        """Ends it for good, even while another thread waits for it."""
        with self._lock:
            self._closed = True
        self.kill()

    def kill(self) -> None:
        with self._lock:
            child, watch, self._child = self._child, self._watch, None
        if child is None:
            return
        watch.close()
        child.wait()
        # A process that escaped the kill may hold the pipe open, and with it this thread.
        self._thread.shutdown(wait=False)
        self._thread = ThreadPoolExecutor(1)
        for pipe in filter(None, (child.stdin, child.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()

    def _exchange(self, child: Any, *request: Any) -> Any:
        send(request, child.stdin, self._bf16_as_bits)
        return pickle.load(child.stdout)

    def _started(self) -> "subprocess.Popen[bytes]":
        with self._lock:
            if self._closed:
                raise CancelledError
            if self._child is None:
                self._child = _spawn(self._environment, self._folder)
                self._watch = watched(self._child.pid)
            return self._child


def call_pickled(task: bytes) -> Any:
    """Unpickling a task may load users' code, which is part of the task and may fail."""
    function, args, kwargs = pickle.loads(task)
    return function(*args, **kwargs)


def _spawn(environment: Mapping[str, str], folder: Path | None) -> "subprocess.Popen[bytes]":
    # The child imports what we import. -P keeps a stray numpy.py in the folder out of it.
    paths = os.pathsep.join(str(Path(each).absolute()) for each in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "ampcheck._worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=folder,
        env={**_DEFAULTS, **os.environ, **KEEP_FREED_MEMORY, **environment, "PYTHONPATH": paths},
        start_new_session=True,  # so that it and its own children end together
    )


def _cause(status: int) -> str:
    if status >= 0:
        return f"with exit status {status}"
    hint = ", perhaps out of memory" if -status == 9 else ""
    return f"of signal {-status} ({signal.strsignal(-status)}){hint}"
