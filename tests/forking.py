"""Starts a worker as a fork of a template, a process that has done the slow imports.

The tests start hundreds of workers, and the imports take longer than most of their work. A fork is
still a new process that has run nothing. The first worker of each kind is spawned as usual, and so
are the workers of a job, and of a command that a test runs as a subprocess.
"""

import contextlib
import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from ampcheck._worker import process

_LIBRARY = "AMPCHECK_TEST_PRELOAD"  # marks the processes to fork, and names what they need
# Variables that no import in a template reads.
_PER_TEST = {"PYTEST_CURRENT_TEST", "COLUMNS", "TORCHINDUCTOR_CACHE_DIR"}
_PER_TEST |= {"JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS"}
# PyTorch's workers must do without ml_dtypes. Their first backward imports SymPy.
_TORCH = "ampcheck._backends.pytorch torch.fx.experimental.symbolic_shapes"
_OTHERS = "ampcheck._backends.builtin ml_dtypes"
_JOBS = "ampcheck._audit.run ml_dtypes"


@contextlib.contextmanager
def forked_workers():
    def worker(environment, bf16_as_bits):
        marked = environment | {_LIBRARY: _TORCH if bf16_as_bits else _OTHERS}
        return process.Process(marked, bf16_as_bits=bf16_as_bits)

    def job(environment):
        return process.Process(environment | {_LIBRARY: _JOBS})

    templates = _Templates()
    stand_in = SimpleNamespace(**vars(subprocess) | {"Popen": templates.popen})
    with (
        templates,
        mock.patch("ampcheck._worker.client.Process", worker),
        mock.patch("ampcheck._audit.executors.Process", job),
        mock.patch.object(process, "subprocess", stand_in),
    ):
        yield


class _Templates(contextlib.ExitStack):
    """One for each environment, since libraries read that as they are imported."""

    def __init__(self):
        super().__init__()
        self._by_kind, self._lock = {}, threading.Lock()

    def popen(self, command, *, env, cwd=None, **options):
        # Folders that come after the installed packages cannot hide one.
        folders = env["PYTHONPATH"].partition(sysconfig.get_path("purelib"))[0]
        settings = env | {"PYTHONPATH": folders} | dict.fromkeys(_PER_TEST)
        kind = frozenset(settings.items())
        with self._lock:
            if _LIBRARY not in env or kind not in self._by_kind:
                self._by_kind.setdefault(kind)
                return subprocess.Popen(command, cwd=cwd, env=env, **options)
            self._by_kind[kind] = self._by_kind[kind] or self._started(env)
        return _Fork(self._by_kind[kind], cwd or Path.cwd(), env)

    def _started(self, env):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-P", __file__]
            self.enter_context(subprocess.Popen(command, stdin=theirs, env=env))
        return self.enter_context(ours)


class _Fork:
    """What `Process` needs of a `Popen`. The template tells the pid, and then the exit status."""

    def __init__(self, template, folder, env):
        (reads, stdin), (stdout, writes), (news, tells) = os.pipe(), os.pipe(), os.pipe()
        socket.send_fds(template, [pickle.dumps((folder, env))], [reads, writes, 2, tells])
        for theirs in (reads, writes, tells):
            os.close(theirs)
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        self._news = os.fdopen(news, "rb", buffering=0)
        self.pid, self._status, self._lock = int(self._news.readline()), None, threading.Lock()

    def wait(self, timeout=None):
        with self._lock:
            if self._status is None:
                if not select.select([self._news], [], [], timeout)[0]:
                    raise subprocess.TimeoutExpired("worker", timeout)
                with self._news:
                    self._status = int(self._news.readline())
        return self._status

    def kill(self):
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _serve():
    """The template's loop. It returns only in a fork, with that worker's request."""
    requests, forks = socket.socket(fileno=os.dup(0)), {}
    while True:
        for ready in select.select([requests, *forks], [], [])[0]:
            if ready in forks:
                pid, tells = forks.pop(ready)
                with contextlib.suppress(BrokenPipeError):
                    os.write(tells, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                os.close(ready)
                os.close(tells)
                continue
            request, descriptors, *_ = socket.recv_fds(requests, 2**18, 4)
            if not request:
                os._exit(0)
            *standard, tells = descriptors
            if not (pid := os.fork()):
                os.setsid()
                for number, descriptor in enumerate(standard):
                    os.dup2(descriptor, number)
                os.write(tells, b"%d\n" % os.getpid())
                for unneeded in (requests.detach(), *descriptors):
                    os.close(unneeded)
                return pickle.loads(request)
            forks[os.pidfd_open(pid)] = pid, tells
            for descriptor in standard:
                os.close(descriptor)


def _become_worker(folder, env):
    os.chdir(folder)
    for name in _PER_TEST:
        os.environ.pop(name, None)
    os.environ.update(env)
    sys.path[:] = env["PYTHONPATH"].split(os.pathsep)
    importlib.invalidate_caches()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()  # or all forks would draw the same numbers
    runpy.run_module("ampcheck._worker", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    needed = f"ampcheck._worker.execute ampcheck._worker.server {os.environ[_LIBRARY]}"
    with contextlib.suppress(ImportError):  # the worker meets it again, and reports it
        for module in needed.split():
            importlib.import_module(module)
    gc.freeze()  # or a fork's collector would touch, and so copy, all the memory
    _become_worker(*_serve())
