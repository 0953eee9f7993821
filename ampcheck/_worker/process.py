"""A child process that calls functions. A fork of this one would hang PyTorch and JAX."""

import contextlib
import itertools
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar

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


class Child(Protocol):
    """What is used of a `subprocess.Popen`."""

    pid: int
    stdin: IO[bytes] | None
    stdout: IO[bytes] | None

    def wait(self, timeout: float | None = None) -> int: ...


@dataclass(frozen=True)
class Limits:
    """What a child may take in any call, besides that call's own timeout."""

    memory: float  # in bytes. More could make the system swap, or kill another process
    seconds: float  # without a process of its own, such as a compiler


class Starter:
    """Spawns child processes."""

    def __init__(self, limits: Limits | None = None) -> None:
        self.limits = limits

    def started(
        self, environment: Mapping[str, str], folder: Path | None
    ) -> tuple[Child, contextlib.ExitStack]:
        """A new child, and a block with which it ends."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        child = python_module("ampcheck._worker", environment, cwd=folder, **pipes)
        return child, watched(child.pid)

    def close(self) -> None:
        pass


STARTER: ContextVar[Starter] = ContextVar("starter")  # of the processes that are given none


class Process:
    """It starts with the first call, and again with the first call after it is lost."""

    def __init__(
        self,
        environment: Mapping[str, str],
        folder: Path | None = None,
        bf16_as_bits: bool = False,
        starter: Starter | None = None,
    ) -> None:
        self._environment, self._folder, self._bf16_as_bits = environment, folder, bf16_as_bits
        self._starter = starter or STARTER.get(Starter())
        self._child: Child | None = None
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
        limits = self._starter.limits
        excesses = _excesses(child.pid, limits) if limits else itertools.repeat(None)
        # A signal that comes just as a wait begins does not end it, so no wait is long.
        while not exchange.done() and (left := end - time.monotonic()) > 0:
            if not wait([exchange], min(left, 0.1)).done and (excess := next(excesses)):
                self.kill()
                raise Lost(excess)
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

    def _started(self) -> Child:
        with self._lock:
            if self._closed:
                raise CancelledError
            if self._child is None:
                self._child, self._watch = self._starter.started(self._environment, self._folder)
            return self._child


def call_pickled(task: bytes) -> Any:
    """Unpickling a task may load users' code, which is part of the task and may fail."""
    function, args, kwargs = pickle.loads(task)
    return function(*args, **kwargs)


def python_module(
    name: str, environment: Mapping[str, str], **options: Any
) -> "subprocess.Popen[bytes]":
    """A process that runs one of our modules."""
    # The child imports what we import. -P keeps a stray numpy.py in the folder out of it.
    paths = os.pathsep.join(str(Path(each).absolute()) for each in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", name],
        env={**_DEFAULTS, **os.environ, **KEEP_FREED_MEMORY, **environment, "PYTHONPATH": paths},
        start_new_session=True,  # so that it and its own children end together
        **options,
    )


def _excesses(pid: int, limits: Limits) -> Iterator[Finding | None]:
    """Each time that it is asked, what the process has too much of by now."""
    import psutil  # most runs never need it

    waited = time.monotonic()  # for another process, when that was last seen
    with contextlib.suppress(psutil.Error):  # it has ended
        process = psutil.Process(pid)
        for turn in itertools.count(1):
            if turn % 10 == 0 and process.children():  # that reads all the processes
                waited = time.monotonic()
            if process.memory_info().rss > limits.memory:
                hint = f"It took over {limits.memory / 2**30:.3g} GiB, the limit of --max-memory."
                yield Finding.of(Reason.OUT_OF_MEMORY, who="kernel", hint=hint)
            is_late = time.monotonic() - waited > limits.seconds
            yield Finding.of(Reason.TIMEOUT, seconds=limits.seconds) if is_late else None
    yield from itertools.repeat(None)


def _cause(status: int) -> str:
    if status >= 0:
        return f"with exit status {status}"
    hint = ", perhaps out of memory" if -status == 9 else ""
    return f"of signal {-status} ({signal.strsignal(-status)}){hint}"
