"""A backend as the auditor sees it: a worker that is reused, and replaced when it is lost."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

from ampcheck._errors import InputError
from ampcheck._machine import LIBRARYS_OWN, limited_to
from ampcheck._results import Status, Verdict
from ampcheck._usercode import Code
from ampcheck._worker.messages import Answer, Call, Load, Open, Ping, Warm
from ampcheck._worker.process import Lost, Process

if TYPE_CHECKING:
    from ampcheck._worker.server import InProcess

# Importing a framework or building an extension is slow, and is no hang of a kernel.
STARTUP_SECONDS = 300
_SERVER = "ampcheck._worker.server:serving"


_started_early: dict[tuple[str, int], Process] = {}  # by backend and threads


@contextlib.contextmanager
def head_start(backends: Iterable[str], threads: int, dtype: str) -> Iterator[None]:
    """Starts workers on a guess of what the run needs, to import while this process does too."""
    for backend in backends:
        process = Process(_SERVER, backend, environment=limited_to(threads))
        _started_early[backend, threads] = process
        process.tell(Warm(dtype))
    try:
        yield
    finally:
        while _started_early:
            _started_early.popitem()[1].stop()


class Worker:
    def __init__(self, backend: str, timeout: float, isolated: bool = True) -> None:
        self.backend = backend
        self.timeout = timeout
        self.descriptions: dict[str, dict[str, Any]] = {}
        self._refusals: dict[Open | Load, Verdict] = {}
        self._prepared: set[Open | Load] = set()
        self._starting, self._closed = threading.Lock(), False
        self._isolated, self._threads = isolated, LIBRARYS_OWN
        self._process: Process | InProcess | None = None

    @property
    def environment(self) -> dict[str, str]:
        return limited_to(self._threads)

    def get_ready(self, threads: int, dtype: str) -> None:
        """Returns at once. Another number of threads takes a new process."""
        if threads != self._threads and self._isolated:
            self._stop()
            self._threads = threads
        if self._process is None:
            self._started().tell(Warm(dtype))

    def refusal(self, place: str, *code: Code | None) -> Verdict | None:
        """Opens the place and loads the code. Returns why nothing can run there, if that is so."""
        steps: list[Open | Load] = [Open(place), *map(Load, filter(None, code))]
        for step in steps:
            if step not in self._prepared and step not in self._refusals:
                self._prepare(step)
            if step in self._refusals:
                return self._refusals[step]
        return None

    def run(self, call: Call) -> Answer | Verdict:
        return self.ask(call)  # type: ignore[no-any-return]

    def ask(self, call: Call) -> Any:
        reply = self.refusal(call.place, call.kernel, call.kernel_grad)
        answer = reply or self._ask(call, self.timeout)
        # After a fault on a device, its context may fail every later kernel.
        failed = isinstance(answer, Verdict) and answer.status is Status.ERROR
        if failed and call.place != "cpu" and not reply and not self._healthy(call.place):
            self._stop()
        return answer

    def close(self) -> None:
        """Ends the worker for good, even while another thread waits for it."""
        with self._starting:
            self._closed = True
        self._stop()

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.stop()
        self._prepared.clear()

    def _healthy(self, place: str) -> bool:
        return self._process is not None and self._ask(Ping(place), self.timeout) is True

    def _prepare(self, step: Open | Load) -> None:
        reply = self._ask(step, max(self.timeout, STARTUP_SECONDS))
        if isinstance(reply, InputError):
            raise reply
        if isinstance(reply, Verdict):
            self._refusals[step] = reply
            return
        self._prepared.add(step)
        if isinstance(step, Open):
            self.descriptions[step.place] = reply

    def _started(self) -> "Process | InProcess":
        with self._starting:
            if self._closed:
                raise CancelledError
            self._process = self._process or (
                _started_early.pop((self.backend, self._threads), None)
                or Process(_SERVER, self.backend, environment=self.environment)
                if self._isolated
                else _in_process(self.backend)
            )
            return self._process

    def _ask(self, request: Any, timeout: float) -> Any:
        try:
            return self._started().ask(request, timeout)
        except Lost as lost:
            self._process = None
            self._prepared.clear()
            return lost.verdict


def _in_process(backend: str) -> "InProcess":
    from ampcheck._worker.server import InProcess  # late, or it would delay a head start

    return InProcess(backend)
