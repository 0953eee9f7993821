"""Puts our launchers in the place of Triton's, while the user's function runs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from triton.runtime import Autotuner, JITFunction
from triton.runtime.interpreter import InterpretedFunction

from ampcheck._triton import Function
from ampcheck._triton.autotuning import Autotuning
from ampcheck._triton.launches import Launches
from ampcheck._triton.tensors import passing_for_cuda


@contextlib.contextmanager
def replaced_launchers(
    launches: Launches, tuned: dict[Any, set[Any]], lowering: Any
) -> Iterator[None]:
    """A context in which kernels are interpreted through `lowering`, or compiled if it is None."""
    with contextlib.ExitStack() as stack:
        if lowering:
            from ampcheck._triton.on_cpu import OnCpu  # a GPU may have any version of Triton

            on_cpu = OnCpu(lowering, launches)
            stack.enter_context(passing_for_cuda())
            stack.enter_context(_launched_by(on_cpu.launch, JITFunction))
            stack.enter_context(_launched_by(on_cpu.launch, InterpretedFunction))
        else:
            noting = functools.partial(_compiled, JITFunction.run, launches)
            stack.enter_context(_launched_by(noting, JITFunction))
        tuning = Autotuning(Autotuner.run, launches, tuned, on_cpu.unmetered if lowering else None)
        stack.enter_context(_launched_by(tuning.launch, Autotuner))
        yield
    if launches.refusal:
        raise launches.refusal


def _launched_by(launch: Function, kind: type) -> Any:
    return patch.object(kind, "run", lambda *args, **kwargs: launch(*args, **kwargs))


def _compiled(run: Function, launches: Launches, /, *args: Any, **kwargs: Any) -> Any:
    launches.interpreted = False
    return run(*args, **kwargs)
