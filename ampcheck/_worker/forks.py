"""Starts child processes as forks of a template, a process that has done the slow imports.

A template runs nothing else. So it has neither OpenMP's threads nor a CUDA context, which a fork
could not use, and each fork is as new as a spawned process.
"""

import contextlib
import gc
import math
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import psutil

from ampcheck._worker.process import Child, Limits, Starter, python_module
from ampcheck._worker.watchdog import kill_family

# Windows cannot fork, and the libraries of macOS do not survive it.
CAN_FORK = sys.platform == "linux"
_MOST_BYTES = 2**17  # of a request


def starter_for(
    environment: Mapping[str, str], warm_up: Callable[[], object], limits: Limits | None = None
) -> Starter:
    """The quickest for processes with these variables. A template calls `warm_up` at once."""
    return Template(environment, warm_up, limits) if CAN_FORK else Starter(limits)


class Template(Starter):
    """A fork of this process may use it too. It ends when no process holds it any more."""

    def __init__(
        self, environment: Mapping[str, str], warm_up: Callable[[], object], limits: Limits | None
    ) -> None:
        super().__init__(limits)
        self._environment, self._warm_up = environment, warm_up
        self._start()

    def started(
        self, environment: Mapping[str, str], folder: Path | None
    ) -> tuple[Child, contextlib.ExitStack]:
        if environment == self._environment:  # libraries read it as they are imported
            new = {name: x for name, x in os.environ.items() if self._variables.get(name) != x}
            try:
                fork = _Fork(self._requests, pickle.dumps((folder or Path.cwd(), new)))
            except (OSError, EOFError):  # it was killed. If an import fails, a spawn will say so
                self._requests.close()
                self._start()
            else:
                (stack := contextlib.ExitStack()).callback(fork.kill)
                return fork, stack
        return super().started(environment, folder)

    def close(self) -> None:
        self._requests.close()
        kill_family(self._process.pid)
        self._process.wait()

    def _start(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            given: Any = {"stdin": theirs, "stdout": subprocess.DEVNULL}
            self._process = python_module("ampcheck._worker.forks", self._environment, **given)
        self._variables = dict(os.environ)
        self._requests.send(pickle.dumps(self._warm_up))


class _Fork:
    """The template ends it once its line is closed, so also if the process that asked has died."""

    def __init__(self, template: socket.socket, request: bytes) -> None:
        (reads, stdin), (stdout, writes) = os.pipe(), os.pipe()
        self.stdin: IO[bytes] | None = os.fdopen(stdin, "wb")
        self.stdout: IO[bytes] | None = os.fdopen(stdout, "rb")
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, os.fdopen(reads), os.fdopen(writes, "w"):
            socket.send_fds(template, [request], [reads, writes, 2, theirs.fileno()])
        self.pid: int = pickle.loads(self._line.recv(_MOST_BYTES))
        self._status: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        with contextlib.suppress(psutil.Error):
            while self._status is None and psutil.Process(self.pid).status() != "zombie":
                if time.monotonic() > end:
                    raise subprocess.TimeoutExpired("fork", timeout or 0)
                time.sleep(0.005)
        return self.kill()

    def kill(self) -> int:
        """Ends it, with all that it has started, and returns its exit status."""
        if self._status is None:
            with self._line:
                self._line.shutdown(socket.SHUT_WR)
                if said := self._line.recv(_MOST_BYTES):
                    self._status = pickle.loads(said)
                else:  # the template is gone
                    kill_family(self.pid)
        self._status = -signal.SIGKILL if self._status is None else self._status
        return self._status


def _serve(requests: socket.socket) -> bytes:
    """The template's loop. It returns only in a fork, with the request for that."""
    lines, forks = selectors.DefaultSelector(), dict[Any, int]()
    lines.register(requests, selectors.EVENT_READ)
    while True:
        if (line := lines.select()[0][0].fileobj) in forks:
            lines.unregister(line)
            _end(line, forks.pop(line))
            continue
        request, descriptors, *_ = socket.recv_fds(requests, _MOST_BYTES, 4)
        if not request:
            for each in forks.items():
                _end(*each)
            os._exit(0)
        standard, line = descriptors[:-1], socket.socket(fileno=descriptors[-1])
        with warnings.catch_warnings(action="ignore"):  # of OpenBLAS's threads, which it restarts
            pid = os.fork()
        if not pid:
            os.setsid()  # so that it and its own children end together
            for number, descriptor in enumerate(standard):
                os.dup2(descriptor, number)
        for descriptor in standard:
            os.close(descriptor)
        if not pid:
            lines.close()
            for unneeded in (requests, line, *forks):
                unneeded.close()
            return request
        forks[line] = pid
        lines.register(line, selectors.EVENT_READ)
        _tell(line, pid)


def _end(line: Any, pid: int) -> None:
    kill_family(pid)
    with line:
        _tell(line, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _tell(line: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):  # nobody listens any more
        line.send(pickle.dumps(number))


def _main() -> None:
    from ampcheck._worker.__main__ import main

    requests = socket.socket(fileno=os.dup(0))
    pickle.loads(requests.recv(_MOST_BYTES))()
    gc.freeze()  # or a fork's collector would touch, and so copy, all the memory
    folder, variables = pickle.loads(_serve(requests))
    os.chdir(folder)
    os.environ.update(variables)
    main()


if __name__ == "__main__":
    _main()
