"""One spawned process that serves requests. Forking would hang PyTorch and JAX."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ampcheck._machine import KEEP_FREED_MEMORY
from ampcheck._results import Status, Verdict
from ampcheck._worker.wire import send

_DEFAULTS = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX takes most of a GPU from the other backends
    "GLOG_minloglevel": "2",  # Paddle's warnings
}


class Lost(Exception):
    """The worker crashed or hung, and is gone."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.verdict = Verdict(Status.ERROR, reason, detail)


class Process:
    def __init__(self, *argv: str, environment: Mapping[str, str]) -> None:
        """`argv` names the server, as `__main__` takes it."""
        # The worker imports what we import. -P keeps a stray numpy.py in the folder out of it.
        paths = os.pathsep.join(str(Path(each).absolute()) for each in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ampcheck._worker", *argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={
                **_DEFAULTS,
                **os.environ,
                **KEEP_FREED_MEMORY,
                **environment,
                "PYTHONPATH": paths,
            },
            start_new_session=True,  # so that it and its own children end together
        )
        self._thread = ThreadPoolExecutor(1)  # a pipe has no portable timeout

    def tell(self, request: Any) -> None:
        """Does not wait. If it kills the process, the next `ask` says so."""
        self._thread.submit(self._exchange, request)

    def ask(self, request: Any, timeout: float | None) -> Any:
        try:
            return self._thread.submit(self._exchange, request).result(timeout)
        except TimeoutError:
            self.stop()
            detail = f"No answer within {timeout:g} s. If it is merely slow, raise --timeout."
            raise Lost("timeout", detail) from None
        except MemoryError:
            self.stop()  # in the middle of a message
            raise Lost("out_of_memory", "The kernel's result does not fit in memory.") from None
        except (EOFError, OSError, pickle.UnpicklingError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            self.stop()
            raise Lost("crash", f"The process died {_cause(self._process.returncode)}.") from None

    def _exchange(self, request: Any) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        send(request, self._process.stdin)
        return pickle.load(self._process.stdout)

    def dismiss(self) -> None:
        """As `stop`, but gives it a moment to end its own children."""
        with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
            assert self._process.stdin
            self._process.stdin.close()
            self._process.wait(2)
        self.stop()

    def stop(self) -> None:
        if hasattr(os, "killpg"):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        self._thread.shutdown(wait=False)
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                assert pipe
                pipe.close()


def _cause(status: int) -> str:
    if status >= 0:
        return f"with exit status {status}"
    hint = ", perhaps out of memory" if -status == 9 else ""
    return f"of signal {-status} ({signal.strsignal(-status)}){hint}"
