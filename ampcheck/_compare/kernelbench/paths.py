"""Which of its Python code a solution runs at some sizes. Those need no memory, so any will do."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

from ampcheck._compare.kernelbench.meta import OnMeta, TooLong
from ampcheck._compare.kernelbench.problem import cast_inputs, listed_by
from ampcheck._compare.kernelbench.solution import Solution
from ampcheck._compare.kernelbench.source import Source, seed_all
from ampcheck._emulation import all_emulated
from ampcheck._errors import facts_of
from ampcheck._formats import FORMATS
from ampcheck._triton import Launcher, skipped_launches
from ampcheck._worker.messages import Call
from ampcheck.backend import Backend

_MOST_INSTRUCTIONS = 10**6
_HARMLESS = {"", "torch", "numpy", "triton", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Path:
    steps: frozenset[tuple[int, int]]  # each instruction's line, and its offset in its function
    error: dict[str, str] | None  # that ended it, which may be for lack of values


def path_of(problem: Source, solution: Source, seed: int, backend: Backend, call: Call) -> Path:
    """For `Worker.run`."""
    tracer, mode, error = _Tracer(str(solution.path)), OnMeta(), None
    dtype = getattr(torch, FORMATS[call.dtype].numpy_name)
    is_cuda = call.place != "cpu" or isinstance(backend, Launcher)
    try:
        with all_emulated(), backend.without_compiling(), mode.entered():
            seed_all(seed)
            with solution.keeping_neighbours():
                found = problem.run()
            kind = solution.run(Solution.function, inherited=found)[Solution.function]
            inputs = cast_inputs(listed_by(found, "get_inputs"), dtype)
            arguments = listed_by(found, "get_init_inputs")
            with tracer.entered(), skipped_launches():
                model = kind(*arguments).to(dtype)
                with patch.object(torch.Tensor, "is_cuda", is_cuda):
                    mode.call(model, inputs)
    except TooLong:
        pass
    except (Exception, SystemExit) as raised:
        error = facts_of(raised)
    return Path(frozenset(tracer.steps), error)


class _Tracer:
    def __init__(self, file: str) -> None:
        self.steps: set[tuple[int, int]] = set()
        self._file, self._left = file, _MOST_INSTRUCTIONS

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        before = sys.gettrace(), sys.getprofile()
        sys._getframe().f_trace_opcodes = True  # or Python 3.12 reports none in any frame
        sys.settrace(self._trace)
        sys.setprofile(self._stop_at_extensions)
        try:
            yield
        finally:
            sys.settrace(before[0])
            sys.setprofile(before[1])

    def _trace(self, frame: FrameType, event: str, given: Any) -> Any:
        if frame.f_code.co_filename != self._file:
            return None
        frame.f_trace_opcodes = True
        self._left = 0 if event == "exception" and given[0] is TooLong else self._left - 1
        if self._left <= 0:
            raise TooLong  # which also ends the tracing
        if event == "opcode":
            self.steps.add((frame.f_lineno, frame.f_lasti))
        return self._trace

    def _stop_at_extensions(self, frame: FrameType, event: str, function: Any) -> None:
        """Compiled code would take the null pointer of a tensor that has no memory."""
        is_own = event == "c_call" and frame.f_code.co_filename == self._file
        if is_own and (function.__module__ or "").partition(".")[0] not in _HARMLESS:
            raise TooLong
