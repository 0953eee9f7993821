"""What a worker does about Triton kernels, on the backend that is for them and on the others."""

import contextlib
import re
import sys
import traceback
from dataclasses import replace

from ampcheck._results import Finding, Reason, Verdict
from ampcheck._triton import raised_in_launch, untested_triton, uses_tritons_interpreter
from ampcheck._triton.launches import Launcher, Launches
from ampcheck._worker.messages import Answer
from ampcheck.backend import Backend

_NO_GPU = re.compile(r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|0 active drivers")


def launching(backend: Backend, launches: Launches) -> contextlib.AbstractContextManager[object]:
    if isinstance(backend, Launcher):
        return backend.launching(launches)
    return contextlib.nullcontext()


def with_launches(
    reply: Answer | Verdict, launches: Launches, backend: Backend
) -> Answer | Verdict:
    if isinstance(reply, Verdict):
        if launches.fault:  # a stray access may well be why there is no answer
            reply = launches.fault.plus(
                Finding.of(Reason.ADVICE, f"No result came: {reply.detail}")
            )
        return replace(reply, interpreted=launches.interpreted)
    if not isinstance(backend, Launcher) and uses_tritons_interpreter():
        return reply.plus(Finding(Reason.TRITON_INTERPRET))
    reply = reply.plus(Finding.of(Reason.RACE, launches.race)) if launches.race else reply
    return replace(reply, interpreted=launches.interpreted, tunings=launches.tunings)


def wrong_backend(backend: Backend, error: BaseException) -> str | None:
    """What to do, if the error comes from launching a Triton kernel where none can run."""
    if not raised_in_launch(error) or isinstance(backend, Launcher) or backend.kind != "cpu":
        return None
    return _needs_triton()


def wants_a_gpu(backend: Backend, error: BaseException) -> str | None:
    """What to do, if the code around a Triton kernel asks for a GPU on the CPU."""
    line = traceback.extract_tb(error.__traceback__)[-1].line
    is_demand = isinstance(error, AssertionError) and "cuda" in (line or "").lower()
    if backend.kind != "cpu" or "triton" not in sys.modules:
        return None
    if not (is_demand or _NO_GPU.search(str(error))):
        return None
    if not isinstance(backend, Launcher):
        return _needs_triton()
    return "On the CPU there is no GPU to ask for. Take the device from an input, as x.device."


def _needs_triton() -> str:
    untested = untested_triton(sys.modules["triton"].__version__)
    return untested or "On the CPU, a Triton kernel needs --backend triton."
