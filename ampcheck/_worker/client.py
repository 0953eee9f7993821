"""A backend as the auditor sees it: a worker that is reused, and replaced when it is lost."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from ampcheck._errors import InputError
from ampcheck._results import Status, Verdict
from ampcheck._usercode import Code
from ampcheck._worker.messages import Answer, Call, Load, Open, Ping
from ampcheck._worker.process import Lost, Process
from ampcheck._worker.server import InProcess

# Importing a framework or building an extension is slow, and is no hang of a kernel.
STARTUP_SECONDS = 300


class Worker:
    def __init__(self, backend: str, timeout: float, isolated: bool = True) -> None:
        self.backend = backend
        self.timeout = timeout
        self.descriptions: dict[str, dict[str, Any]] = {}
        self._refusals: dict[Open | Load, Verdict] = {}
        self._prepared: set[Open | Load] = set()
        self._starting, self._closed = threading.Lock(), False
        self._start: Callable[[str], Process | InProcess] = Process if isolated else InProcess
        self._process: Process | InProcess | None = self._start(backend)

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
        reply = self.refusal(call.place, call.kernel, call.kernel_grad)
        answer: Answer | Verdict = reply or self._ask(call, self.timeout)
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

    def _ask(self, request: Any, timeout: float) -> Any:
        with self._starting:
            if self._closed:
                raise CancelledError
            process = self._process = self._process or self._start(self.backend)
        try:
            return process.ask(request, timeout)
        except Lost as lost:
            self._process = None
            self._prepared.clear()
            return lost.verdict
