"""A backend in a process of its own, which is reused from check to check."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar, cast

from ampcheck._backends.registry import traits_of
from ampcheck._machine import limited_to
from ampcheck._results import Status, Verdict
from ampcheck._usercode import Code
from ampcheck._worker import AROUND_KERNELS, WORKERS, server
from ampcheck._worker.messages import Call
from ampcheck._worker.process import Lost, Process
from ampcheck.backend import Backend

Value = TypeVar("Value")
AnyCall = TypeVar("AnyCall", bound=Call)

# Importing a framework or building an extension is slow, and is no hang of a kernel.
STARTUP_SECONDS = 300


@dataclass
class Worker:
    backend: str
    threads: int
    timeout: float
    isolated: bool = True  # False for a function that cannot be sent to another process
    # By place: versions, the device and precision flags.
    descriptions: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)
    # The digests of the modules that users' code has imported there.
    modules: dict[str, str] = field(default_factory=dict, compare=False)
    # For each place that is open and each function that is loaded, None. Or why that failed.
    _setup: dict[str | Code, Verdict | None] = field(default_factory=dict, compare=False)

    @cached_property
    def _process(self) -> Process:
        as_bits = traits_of(self.backend).takes_bf16_bits
        return Process(limited_to(self.threads), bf16_as_bits=as_bits)

    @property
    def is_starting(self) -> bool:
        return not self._setup

    def start(self, dtype: str) -> None:
        """Returns at once, while the process imports its library."""
        if self.isolated and self.is_starting:
            self._process.send(server.import_library, self.backend, dtype)

    def refusal(self, place: str, *code: Code | None) -> Verdict | None:
        """Opens the place and loads the code. Returns why nothing can run there, if that is so."""
        steps: list[str | Code] = [place, *filter(None, code)]
        for step in steps:
            if step not in self._setup:
                self._setup[step] = self._set_up(step, place)
            if self._setup[step]:
                return self._setup[step]
        return None

    def run(self, function: Callable[[Backend, AnyCall], Value], call: AnyCall) -> Value | Verdict:
        """`function(backend, call)`, in the worker."""
        where = self.backend, call.place
        reply: Value | Verdict
        with AROUND_KERNELS.get()():
            if refusal := self.refusal(call.place, call.kernel, call.kernel_grad):
                return refusal
            reply = self._call(self.timeout, server.on_backend, *where, function, call)
        # After a fault on a device, its context may fail every later kernel.
        failed = isinstance(reply, Verdict) and reply.status is Status.ERROR
        is_suspect = failed and call.place != "cpu" and call.place in self._setup
        if is_suspect and self._call(self.timeout, server.is_healthy, *where) is not True:
            self._restart()
        return reply

    def describe_again(self) -> None:
        """Users' code may have set the library's flags and imported modules, also as it ran."""
        for place in filter(self._setup.__contains__, self.descriptions):
            found = self._call(STARTUP_SECONDS, server.describe, self.backend, place)
            if isinstance(found, tuple):
                self.descriptions[place], self.modules = found

    def close(self) -> None:
        self._process.close()

    def _set_up(self, step: str | Code, place: str) -> Verdict | None:
        timeout, where = max(self.timeout, STARTUP_SECONDS), (self.backend, place)
        if not isinstance(step, str):
            return self._call(timeout, server.on_backend, *where, server.load_code, step)
        reply = self._call(timeout, server.open_place, *where)
        if isinstance(reply, Verdict):
            return reply
        self.descriptions[step] = reply
        return None

    def _call(self, timeout: float, function: Callable[..., Value], *args: Any) -> Value | Verdict:
        if not self.isolated:
            return function(*args)
        try:
            return self._process.call(function, *args, timeout=timeout)
        except Lost as lost:
            self._restart()
            return lost.verdict

    def _restart(self) -> None:
        """The next process has nothing open. What was refused stays refused."""
        self._process.kill()
        self._setup = {step: refusal for step, refusal in self._setup.items() if refusal}


def worker_for(backend: str, threads: int, timeout: float, isolated: bool = True) -> Worker:
    """This thread's worker for the backend. One that has other settings is replaced."""
    WORKERS.set(workers := WORKERS.get({}))
    wanted = Worker(backend, threads, timeout, isolated)
    if workers.setdefault(backend, wanted) != wanted:
        workers[backend].close()
        workers[backend] = wanted
    return cast(Worker, workers[backend])
